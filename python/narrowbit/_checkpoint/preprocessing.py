"""The files beside a model that prepare its inputs."""

import shutil
from pathlib import Path
from typing import Any

from narrowbit._checkpoint.files import Source

# What prepares pictures and sound. Copied, since loading them needs packages that we do not.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


def add_preprocessing(source: Source, tokenizer: Any | None, folder: Path) -> None:
    if tokenizer is not None:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as plain Exception
            raise OSError(f"could not write the tokenizer: {error}") from error
    for name in _PROCESSOR_FILES:
        if file := source.find(name):
            shutil.copyfile(file, folder / name)
