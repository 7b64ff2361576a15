"""Quantizes the chosen components of a pipeline as one model, so that all change or none."""

import inspect
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from narrowbit._calibration import Progress, Study
from narrowbit._diffusion.calibration_file import as_jsonl, calls_in
from narrowbit._diffusion.components import Choice, choose, models_of
from narrowbit._diffusion.report import PipelineReport, Share
from narrowbit._file_names import CALIBRATION_FILE
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.census import quantized_count
from narrowbit._nn.diffusers_models import check_plain
from narrowbit._plan import Plan
from narrowbit._plan.plan import SchemeOrPlan, scheme_or_plan
from narrowbit._plan.remembered import remember_plan
from narrowbit._quantize import quantize_with_report
from narrowbit._quantize.assignment import assign
from narrowbit._quantize.calibration_data import (
    Calibration,
    data_for,
    file_text,
    static_scheme,
    with_source,
)
from narrowbit._selection.layers import Selection


class Parts(nn.Module):
    """Holds components under their names. Calling it calls their pipeline, if they have one."""

    def __init__(self, models: Mapping[str, nn.Module], pipeline: Any = None) -> None:
        super().__init__()
        self._pipeline = pipeline
        for name, model in models.items():
            self.add_module(name, model)

    def forward(self, **options: Any) -> None:
        self._pipeline(**options)

    def select(self, scheme: Scheme | Plan, choice: Choice) -> Selection:
        """What `quantize` will take, found without reading a weight."""
        for model in self.children():
            check_plain("quantize", model)
        selection = assign(self, is_loaded=False, **choice.options(scheme)).selection
        for name, _ in self.named_children() if isinstance(scheme, Scheme) else ():
            if not any(path.startswith(f"{name}.") for path in selection.aliases):
                raise ValueError(
                    f"quantize: component `{name}` needs a layer to quantize, but it has no float "
                    "linear layer, or all of them stay float; is it quantized already?"
                )
        return selection


def quantize_pipeline(
    pipeline: Any,
    scheme: SchemeOrPlan,
    *,
    calibration: Calibration = None,
    skip: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    attention: str | None = None,
    progress: Progress | None = None,
    study: Study | None = None,
) -> PipelineReport:
    """Does the work of `quantize` for a pipeline. A `study` is of its `chosen_parts`."""
    scheme = scheme_or_plan(scheme, skip=skip, include=include, attention=attention)
    models = models_of(pipeline)
    parts, choice = chosen_parts(pipeline, scheme, skip, include)
    data = None if study else _calibration_data(scheme, calibration)
    calls = None if data is None else checked_calls(pipeline, data, choice)
    # The plan is to name the file, and not only the calls that were read from it.
    if isinstance(scheme, Plan) and (calibration is None or isinstance(calibration, os.PathLike)):
        scheme, calls = replace(with_source(scheme, calibration), inputs=calls), None
    was_float = not quantized_count(models.values())
    report = quantize_parts(
        parts,
        scheme,
        choice,
        {name: weights_of(model) for name, model in models.items()},
        calibration=calls,
        attention=attention,
        progress=progress,
        study=study,
    )
    if report.plan and was_float:
        remember_plan(pipeline, report.plan, models.values(), _named_files(report.plan, data))
    return report


def _calibration_data(scheme: Scheme | Plan, given: Calibration) -> Any:
    data = data_for(scheme, given)
    if data is None and (static := static_scheme(scheme)):
        raise ValueError(f"quantize: `calibration` is None, but scheme {static.name} needs prompts")
    return calls_in(os.fspath(data), file_text(data)) if isinstance(data, os.PathLike) else data


def _named_files(plan: Plan, data: Any) -> dict[str, bytes]:
    """A plan from `tune` looks for its calls in its own folder."""
    is_named = plan.calibration and plan.calibration.source == CALIBRATION_FILE
    text = as_jsonl(data) if is_named and isinstance(data, list) else None
    return {CALIBRATION_FILE: text.encode()} if text else {}


def chosen_parts(
    pipeline: Any, scheme: Scheme | Plan, skip: Iterable[str] | None, include: Iterable[str] | None
) -> tuple[Parts, Choice]:
    """Checks the names, and changes nothing."""
    models = models_of(pipeline)
    classes = {name: type(model).__name__ for name, model in models.items()}
    choice = choose(classes, scheme, skip, include)
    parts = Parts({name: models[name] for name in choice.components}, pipeline)
    parts.select(scheme, choice)
    return parts, choice


def quantize_parts(
    parts: Parts, scheme: Scheme | Plan, choice: Choice, totals: dict[str, int], **options: Any
) -> PipelineReport:
    """`totals` counts the weights of each model of the pipeline."""
    report = quantize_with_report(parts, smooths=False, **choice.options(scheme), **options)
    quantized = dict.fromkeys(totals, 0)
    for path in report.quantized:
        quantized[path.partition(".")[0]] += weights_of(parts.get_submodule(path), biases=False)
    shares = {name: Share(quantized[name], total) for name, total in totals.items()}
    fields: dict[str, Any] = vars(report) | {"total_weights": sum(totals.values())}
    if report.plan and isinstance(scheme, Plan):  # whole again, with its other components
        fields["plan"] = replace(report.plan, rules=scheme.rules, skip=scheme.skip)
    return PipelineReport(**fields, components=shares)


def weights_of(model: nn.Module, *, biases: bool = True) -> int:
    """The float model's number of parameters, whether or not it is quantized by now."""
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    coded = {
        id(tensor)
        for layer in layers
        for tensor in layer.parameters()
        if not (biases and tensor is layer.bias)
    }
    rest = sum(tensor.numel() for tensor in model.parameters() if id(tensor) not in coded)
    return rest + sum(layer.in_features * layer.out_features for layer in layers)


def checked_calls(pipeline: Any, calibration: object, choice: Choice) -> list[dict[str, Any]]:
    """Each call gets noise of its own, the same on every device, unless it brings a generator."""
    if isinstance(calibration, str | Mapping) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"quantize: `calibration` is a {type(calibration).__name__}, but a pipeline needs a "
            "list of prompts, or of dicts of its call's keywords"
        )
    known = inspect.signature(pipeline.__call__).parameters
    calls = []
    for index, item in enumerate(calibration):
        given = {"prompt": item} if isinstance(item, str) else item
        if not isinstance(given, Mapping):
            raise TypeError(
                f"quantize: `calibration` item {index} is a {type(item).__name__}, "
                "but needs to be a prompt or a dict of the pipeline's keywords"
            )
        if unknown := sorted(given.keys() - known.keys()):  # some pipelines would ignore them
            raise ValueError(
                f"quantize: `calibration` item {index} has {unknown[0]!r}, "
                f"which {type(pipeline).__name__} does not take"
            )
        defaults: dict[str, Any] = {"generator": torch.Generator().manual_seed(index)}
        if "vae" not in choice.components:
            defaults["output_type"] = "latent"
        calls.append({key: defaults[key] for key in defaults if key in known} | dict(given))
    return calls
