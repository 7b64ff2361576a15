"""Loads what the commands work on: a model and its tokenizer."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from narrowbit._checkpoint.files import Source, read_json_object
from narrowbit._checkpoint.loading import load, load_empty
from narrowbit._checkpoint.preprocessing import check_edited_files

_VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
)


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """We report faults ourselves, in one line. Downloads keep their progress bars."""
    verbosity = transformers.logging.get_verbosity()
    previous_hook = transformers.logging.set_tqdm_hook(_without_bar)
    if not logging.getLogger("narrowbit").isEnabledFor(logging.DEBUG):
        transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(previous_hook)


def _without_bar(factory: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return factory(*arguments, **{**options, "disable": True})


def load_model(source: Source, device: torch.device, **options: Any) -> PreTrainedModel:
    """On the meta device, the model gets its names and dtypes, and no weight is read."""
    try:
        if device.type == "meta":
            return load_empty(source.name)
        return load(source.name, device_map={"": device}, **options)
    except torch.OutOfMemoryError:
        raise ValueError(f"{source.name} does not fit on {device}; try --device cpu") from None
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError) as error:
        # A model's constructor trips over a bad config value in any of these ways.
        raise ValueError(f"{source.name} does not load: {error!r}") from error


def load_tokenizer(source: Source) -> Any | None:
    """The model's tokenizer, or None if it comes without one."""
    if not any(map(source.find, _VOCABULARY_FILES)):
        return None  # transformers would make up one with an empty vocabulary
    if os.path.isdir(source.name):
        check_edited_files(Path(source.name))
    try:
        return transformers.AutoTokenizer.from_pretrained(source.name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception, naming no file
        for file in filter(None, map(source.find, ("tokenizer.json", "vocab.json"))):
            read_json_object(file)
        raise ValueError(f"the tokenizer of {source.name} does not load: {error}") from error


def writes_text(model: PreTrainedModel) -> bool:
    return model.can_generate() and model.main_input_name == "input_ids"
