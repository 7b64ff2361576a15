"""Builds every quantized layer beside the float model, then swaps them all in or none."""

import logging
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from narrowbit._attention import models as attention_models
from narrowbit._calibration import LayerRecipe, Progress, Recipe, Study, calibrate, study_model
from narrowbit._nn import Scheme
from narrowbit._nn.census import quantized_count
from narrowbit._nn.diffusers_models import check_plain, diffusers_models
from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.float_experts import Projections, projections_of
from narrowbit._nn.float_layers import is_float_linear
from narrowbit._nn.schemes import eight_bit_scheme
from narrowbit._plan.plan import Plan, SchemeOrPlan, scheme_or_plan
from narrowbit._plan.remembered import remember_plan
from narrowbit._quantize.assignment import Assignment, assign, check_not_empty
from narrowbit._quantize.calibration_data import Calibration, data_for, record_of_use, static_scheme
from narrowbit._quantize.report import QuantizationReport
from narrowbit._quantize.reporting import report_of
from narrowbit._quantize.swap import swap_in
from narrowbit._selection.layers import EXPECTED_REASONS

_log = logging.getLogger("narrowbit")


def log_report(report: QuantizationReport) -> None:
    limits = [line for why, line in report.float_lines().items() if why not in EXPECTED_REASONS]
    for line in report.summary():
        _log.log(logging.WARNING if line in limits else logging.INFO, "%s", line)


def quantize_with_report(
    model: nn.Module,
    scheme: SchemeOrPlan,
    *,
    calibration: Calibration = None,
    skip: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    attention: str | None = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
    is_loaded: bool = True,
    smooths: bool = True,
    study: Study | None = None,
    by_name: Collection[str] = (),
) -> QuantizationReport:
    """Does the work of `quantize`. With a `tokenizer`, calibration inputs may be strings.

    `progress(stage, done, total)` gets a total of 0 while the total is unknown. Unless it
    `is_loaded`, the model is on the meta device, and gets layers that hold no data either.
    Calibration `smooths` no diffusion model: LoRAs made for the float one would no longer fit.
    A `study` of this model spares a plan its calibration. `by_name` is as for `assign`.
    """
    scheme = scheme_or_plan(scheme, skip=skip, include=include, attention=attention)
    _check_model(model)
    data = _checked_data(model, scheme, calibration, tokenizer) if study is None else None
    if attention is not None:
        attention_models.check_choice("quantize", model, attention)
    assignment = assign(
        model, scheme, skip=skip, include=include, by_name=by_name, is_loaded=is_loaded
    )
    selection, was_float = assignment.selection, not quantized_count([model])
    subject = "quantize: `model`" if was_float else "quantize: `model` is quantized already, and"
    check_not_empty(subject, selection)
    for warning in assignment.warnings:
        warnings.warn(warning, stacklevel=3)
    progress = progress or (lambda stage, done, total: None)
    smooths = smooths and next(diffusers_models(model), None) is None
    schemes = {name: assignment.schemes[name] for name in selection.layers}
    # Tensors made in inference mode could never be loaded into or trained through.
    with torch.inference_mode(False), torch.no_grad():
        if schemes and data is not None and isinstance(scheme, Plan):
            layers, wanted = assignment.candidates, {name: [own] for name, own in schemes.items()}
            study = study_model(model, layers, wanted, data, tokenizer, progress, smooths=smooths)
        if schemes and study is not None:
            recipe = study.recipe(schemes)
        elif schemes and data is not None and isinstance(scheme, Scheme):
            layers = selection.layers
            recipe = calibrate(model, layers, scheme, data, tokenizer, progress, smooths=smooths)
        else:
            recipe, study = Recipe({name: LayerRecipe(own) for name, own in schemes.items()}), None
        if isinstance(scheme, Plan):
            record = record_of_use(scheme, calibration, study.fingerprint) if study else None
            scheme = replace(scheme, calibration=record, inputs=None, report=None)
        built = {}
        for name, quantized in _build(model, assignment, recipe):
            built[name] = _with_device_hook(quantized, model.get_submodule(name))
            progress("Quantizing", len(built), len(selection.aliases))
        report = report_of(model, scheme, assignment, recipe, built, attention)
        swap_in(model, selection, recipe, built)
    if report.attention is not None:
        attention_models.switch(model, assignment.blocks or None)
    if report.plan and was_float:
        remember_plan(model, report.plan, [model])
    return report


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"quantize: `model` is a {type(model).__name__}, but needs to be a torch.nn.Module"
        )
    for part in diffusers_models(model):
        check_plain("quantize", part)
    if is_float_linear(model):
        raise ValueError(
            f"quantize: `model` is a bare {type(model).__name__}, which cannot be replaced in "
            "place; wrap it in nn.Sequential or use QuantizedLinear.from_float"
        )


def _checked_data(
    model: nn.Module, scheme: Scheme | Plan, given: Calibration, tokenizer: Any
) -> Calibration:
    data = data_for(scheme, given)
    if data is None and (static := static_scheme(scheme)):
        raise ValueError(
            f"quantize: `calibration` is None, but scheme {static.name} needs sample inputs, "
            'or "self" for a language model'
        )
    if isinstance(data, os.PathLike):
        from narrowbit._quantize.request import file_inputs  # which loads transformers

        return file_inputs(model, tokenizer, data)
    return data


def _build(
    model: nn.Module, assignment: Assignment, recipe: Recipe
) -> Iterator[tuple[str, nn.Module]]:
    selection = assignment.selection
    for name, layer in selection.layers.items():
        yield name, recipe.layers[name].build(layer)
    if selection.experts:
        projections = projections_of(model)  # which walks the whole model
        for name, experts in selection.experts.items():
            yield name, quantized_experts(experts, assignment.schemes[name], projections)


def quantized_experts(
    experts: nn.Module, scheme: Scheme, projections: Projections
) -> QuantizedExperts:
    if scheme.activations == "static":  # calibration gives an expert few tokens, or none
        scheme = eight_bit_scheme(scheme.dtype, scheme.granularity, "token")
    return QuantizedExperts.from_float(experts, scheme, projections)


def _with_device_hook(quantized: nn.Module, layer: nn.Module) -> nn.Module:
    """In a model spread over devices, accelerate's hook brings each layer its input."""
    if hasattr(layer, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(quantized, layer._hf_hook)
    return quantized
