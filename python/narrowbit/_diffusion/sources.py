"""Tells diffusers' folders and hub ids from transformers', without importing diffusers."""

import importlib
import os
from typing import Any, Literal

INDEX = "model_index.json"


def source_kind(
    source: str | os.PathLike[str], /, **options: Any
) -> Literal["pipeline", "model"] | None:
    """None for anything else, and for a source whose fault the loader will explain."""
    from narrowbit._checkpoint.files import Source, read_json_object  # loads transformers

    files = Source(source, **options)
    if not files.is_folder_or_id():
        return None
    try:
        file = files.find("config.json")
        config = read_json_object(file) if file else {}
        if "model_type" in config and "_class_name" not in config:
            return None
        if files.find(INDEX):
            return "pipeline"
    except (OSError, ValueError):
        return None
    return "model" if "_class_name" in config else None


def require_diffusers() -> None:
    try:
        importlib.import_module("diffusers")
    except ImportError as error:
        raise ImportError(
            f"diffusion models need diffusers ({error}); pip install 'narrowbit[diffusion]'"
        ) from error
