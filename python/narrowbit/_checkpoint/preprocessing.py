"""The files beside a model that prepare its inputs."""

import shutil
from pathlib import Path
from typing import Any

from narrowbit._checkpoint.config_file import read_config_file
from narrowbit._checkpoint.files import Source, read_json_object
from narrowbit._text_file import read_model_text

# What prepares pictures and sound. Copied, since loading them needs packages that we do not.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "scheduler_config.json",
)


def check_edited_files(folder: Path) -> None:
    """transformers names no file that it cannot parse, and would prompt with a byte-order mark."""
    if (folder / "config.json").is_file():
        read_config_file(folder / "config.json")
    for name in (*_SETTINGS_FILES, *_PROCESSOR_FILES):
        if (folder / name).is_file():
            read_json_object(folder / name)
    if (template := folder / "chat_template.jinja").is_file():
        read_model_text(template)


def add_preprocessing(source: Source, tokenizer: Any | None, folder: Path) -> None:
    if tokenizer is not None:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as plain Exception
            raise OSError(f"could not write the tokenizer: {error}") from error
    for name in _PROCESSOR_FILES:
        if file := source.find(name):
            shutil.copyfile(file, folder / name)
