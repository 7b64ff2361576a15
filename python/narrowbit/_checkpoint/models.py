"""Loads what the commands work on: a device, a model and its tokenizer."""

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
from narrowbit._library import native

_VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
)


def choose_device(name: str | None) -> torch.device:
    """The named device, or by default a GPU if both PyTorch and our kernels can use one."""
    if name is None:
        return torch.device("cpu" if _cuda_problem() else "cuda")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"--device is {name!r}, but must be cpu, cuda or cuda:N")
    if device.type == "cuda":
        if problem := _cuda_problem():
            raise ValueError(f"--device is {name!r}, but {problem}; see `narrowbit doctor`")
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ValueError(f"--device is {name!r}, but the last GPU is cuda:{count - 1}")
    return device


def _cuda_problem() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    info = native.cuda_info()
    if not info["built"]:
        return "narrowbit was built without CUDA"
    return None if info["devices"] else info["problem"] or "narrowbit finds no GPU"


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
