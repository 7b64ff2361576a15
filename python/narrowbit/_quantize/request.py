"""What `--scheme`, `--plan` and `--calibration` ask for, in `narrowbit quantize` and `gate`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from narrowbit._calibration import text_windows
from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source
from narrowbit._nn import SCHEMES, Scheme
from narrowbit._plan.plan import Plan
from narrowbit._quantize.calibration_data import (
    file_text,
    recorded_data,
    source_name,
    static_scheme,
    why_useless,
    with_source,
)


def checked_scheme(name: str, calibration: str | None) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"--scheme is {name!r}, but needs to be one of {', '.join(SCHEMES)}")
    _check_calibration(SCHEMES[name], calibration)
    return SCHEMES[name]


def checked_plan(plan: Plan, calibration: str | None) -> tuple[Plan, str]:
    """The plan, naming the data that it will get, and that data as `--calibration` spells it."""
    _check_calibration(plan, calibration)
    if calibration == "none":
        return replace(plan, calibration=None, inputs=None), calibration
    if calibration is not None:
        source = calibration if calibration == "self" else Path(calibration)
        return with_source(plan, source), calibration
    if data := recorded_data(plan, "give --calibration FILE, self or none"):
        return plan, source_name(data)
    if static := static_scheme(plan):
        raise ValueError(f"{plan.origin} records no calibration, but {static.name} needs some")
    return plan, "none"


def _check_calibration(scheme: Scheme | Plan, calibration: str | None) -> None:
    if calibration == "none" and (static := static_scheme(scheme)):
        raise ValueError(f"--calibration is none, but {static.name} needs a FILE or self")
    if calibration not in (None, "none") and (why := why_useless(scheme)):
        raise ValueError(f"--calibration has no use with {why}")


def with_inputs(scheme: Scheme | Plan, inputs: Any) -> dict[str, Any]:
    """Keywords for `quantize`. A plan gets the inputs as its own, so that they keep their name."""
    if isinstance(scheme, Plan):
        return {"scheme": replace(scheme, inputs=inputs)}
    return {"scheme": scheme, "calibration": inputs}


def calibration_text(calibration: str | None) -> str | None:
    if calibration is None or calibration in ("self", "none"):
        return None
    return file_text(calibration)


def default_calibration(model: PreTrainedModel, scheme: Scheme | Plan) -> str:
    if isinstance(scheme, Plan):  # `checked_plan` names any data that it records
        return "none"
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


def file_inputs(model: Any, tokenizer: Any, file: os.PathLike[str]) -> list[Any]:
    """Without a `tokenizer`, the one beside the model's checkpoint is taken."""
    text, origin = file_text(file), str(getattr(model, "name_or_path", ""))
    if tokenizer is None and origin and Source(origin).is_folder_or_id():
        tokenizer = models.load_tokenizer(Source(origin))
    if tokenizer is None:
        raise ValueError(
            f"quantize: calibration file {os.fspath(file)} needs a tokenizer, but the model was "
            "not loaded from a checkpoint that has one; pass its inputs as `calibration`"
        )
    inputs: list[Any] = calibration_inputs(model, tokenizer, source_name(file), text)
    return inputs


@contextlib.contextmanager
def explaining_failed_inputs() -> Iterator[None]:
    """Calibration adds a note to whatever the float model raises on one of its inputs."""
    try:
        yield
    except Exception as error:
        if notes := getattr(error, "__notes__", None):
            raise ValueError(f"{notes[-1]}: {error!r}") from error
        raise
