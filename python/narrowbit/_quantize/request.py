"""What `--scheme` and `--calibration` ask for, in `narrowbit quantize` and `narrowbit gate`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from narrowbit._calibration import text_windows
from narrowbit._checkpoint import models
from narrowbit._nn import SCHEMES, Scheme
from narrowbit._text_file import read_text


def checked_scheme(name: str, calibration: str | None) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"--scheme is {name!r}, but must be one of {', '.join(SCHEMES)}")
    scheme = SCHEMES[name]
    if scheme.activations == "static" and calibration == "none":
        raise ValueError(f"--calibration is none, but {name} needs a FILE or self")
    if scheme.activations == "float" and calibration not in (None, "none"):
        raise ValueError(f"--calibration has no use with {name}, which leaves activations float")
    return scheme


def calibration_text(calibration: str | None) -> str | None:
    if calibration is None or calibration in ("self", "none"):
        return None
    path = os.path.expanduser(calibration)
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"calibration file {calibration!r} does not exist; give a text file, self or none"
        )
    return read_text(Path(path))


def default_calibration(model: PreTrainedModel, scheme: Scheme) -> str:
    is_static = scheme.activations == "static"
    if models.writes_text(model) and not model.config.is_encoder_decoder:
        return "self" if is_static or scheme.activations == "token" else "none"
    if is_static:
        raise ValueError(
            f"{scheme.name} needs --calibration FILE, as a {type(model).__name__} "
            "cannot sample its own text"
        )
    return "none"


def calibration_inputs(
    model: PreTrainedModel, tokenizer: Any, calibration: str, text: str | None
) -> Any:
    """What `quantize` takes as `calibration`."""
    if text is None:
        return "self" if calibration == "self" else None
    windows = text_windows(tokenizer, text, model=model)
    if model.config.is_encoder_decoder:  # it makes the decoder's input from the labels
        return [{"input_ids": ids, "labels": ids} for ids in windows]
    return windows


@contextlib.contextmanager
def explaining_failed_inputs() -> Iterator[None]:
    """Calibration adds a note to whatever the float model raises on one of its inputs."""
    try:
        yield
    except Exception as error:
        if notes := getattr(error, "__notes__", None):
            raise ValueError(f"{notes[-1]}: {error!r}") from error
        raise
