"""The calls on whole models, which hand each kind of model to the package that knows it."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch

from narrowbit import _diffusion
from narrowbit._diffusion.components import models_of
from narrowbit._file_names import CALIBRATION_FILE, PLAN_FILE
from narrowbit._nn.census import quantized_count
from narrowbit._nn.compiled import uncompiled
from narrowbit._nn.diffusers_models import is_diffusers_model
from narrowbit._optimize import optimize_with_report, unfused
from narrowbit._plan import Plan
from narrowbit._plan.remembered import remember_files
from narrowbit._quantize import log_report, quantize_with_report

Model = TypeVar("Model")


def quantize(
    model: Model,
    scheme: str | Plan | Mapping[str, Any] | os.PathLike[str],
    *,
    calibration: str | os.PathLike[str] | Iterable[Any] | None = None,
    skip: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    attention: str | None = None,
) -> Model:
    """Replaces the linear layers of `model` by `QuantizedLinear`, in place, and returns it.

    `model` is a `torch.nn.Module`, or a diffusers pipeline, whose denoisers are quantized.
    The experts of a transformers mixture-of-experts model are quantized too, without calibration.
    `scheme` is a scheme's name, or a plan: a `Plan`, its dict, or the path of its .json file.
    A plan takes the place of `skip`, `include` and `attention`.
    `calibration` is None (a plan's own data; otherwise the model is never run), "self" (a language
    model samples its own text), the `Path` of a text file, or an iterable of inputs: tensors,
    tuples of arguments or dicts of keyword arguments. A pipeline takes prompts, dicts of its call's
    keywords, or the `Path` of a file of them.
    `skip` names modules that stay float, by their names, the ends of their names, or globs.
    `include` names, in the same way, what would stay float by default: a pipeline's other
    components, or sensitive layers of a diffusion model.
    `attention="int8"` also switches a transformers or diffusers model to `narrowbit.attention`.
    If this raises, the model is as it was. What was done is logged to the "narrowbit" logger.
    """
    work: Any = quantize_with_report
    if _diffusion.is_pipeline(model):
        work = _diffusion.quantize_pipeline
    with unfused(model):
        report = work(
            model, scheme, calibration=calibration, skip=skip, include=include, attention=attention
        )
    log_report(report)
    return model


def optimize(model: Model, *, cache_dtype: torch.dtype | None = None) -> Model:
    """Fuses the blocks of `model`, in place, and returns it. Nothing is compiled.

    `model` is a `torch.nn.Module`, quantized or not, or a diffusers pipeline, whose denoisers are
    optimized. It is called, moved and saved as before. Each block is checked against the original
    on a probe input; one that is unknown or disagrees is left as it was.
    `cache_dtype=torch.float8_e4m3fn` halves the cache of a language model's `generate`.
    What was done is logged to the "narrowbit" logger, and what was left is logged as a warning.
    """
    optimize_with_report(model, cache_dtype=cache_dtype).log()
    return model


def save(
    model: Any, folder: str | os.PathLike[str], *, format: str | None = None, force: bool = False
) -> None:
    """Writes a quantized transformers model, diffusers model or pipeline to `folder`.

    `format` is "compressed-tensors", "bitsandbytes" or "quark". By default a loaded model keeps its
    checkpoint's, and any other takes the first of these that holds its schemes.
    A model that was quantized by a plan, or loaded with one, gets it as narrowbit-plan.json.

    The folder appears complete or not at all. `force` replaces a quantized checkpoint that is
    already there, but never another kind of folder, nor the one that the model was loaded from.
    """
    # These are imported late, as transformers takes seconds and `quantize` does not need it.
    if _diffusion.is_pipeline(model) or is_diffusers_model(uncompiled(model)):
        from narrowbit._diffusion.checkpoint import save
    else:
        from narrowbit._checkpoint import save
    save(model, folder, format=format, force=force)


def load(source: str | os.PathLike[str], **from_pretrained_options: Any) -> Any:
    """Loads a transformers model, a diffusers model or a pipeline from a folder or a hub id.

    Quantized layers go straight into `QuantizedLinear`; a float checkpoint gives a float model,
    unless `quantization_config` is a `NarrowbitConfig`.
    Options such as `dtype` and `device_map` are those of `from_pretrained`. A checkpoint that is
    damaged, or needs something that narrowbit lacks, raises `ValueError`.
    """
    if _diffusion.source_kind(source, **from_pretrained_options) is not None:
        _diffusion.require_diffusers()
        from narrowbit._diffusion.checkpoint import load
    else:
        from narrowbit._checkpoint import load
    model = load(source, **from_pretrained_options)
    _keep_plan(model, source, from_pretrained_options)
    return model


def _keep_plan(model: Any, source: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """So that `save` writes it again, with the calls that calibrated a pipeline."""
    from narrowbit._checkpoint.configs import NarrowbitConfig
    from narrowbit._checkpoint.files import Source

    models = [*models_of(model).values()] if _diffusion.is_pipeline(model) else [model]
    is_as_stored = not isinstance(options.get("quantization_config"), NarrowbitConfig)
    if not (quantized_count(models) and is_as_stored):
        return
    files = {}
    with contextlib.suppress(OSError):  # offline, the hub cannot say that there is none
        for name in (PLAN_FILE, CALIBRATION_FILE):
            if (file := Source(source, **options).find(name)) is None:
                break
            files[name] = file.read_bytes()
    remember_files(model, files, models)
