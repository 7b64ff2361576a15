"""Builds every quantized layer beside the float model, then swaps them all in or none."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from narrowbit._attention import models as attention_models
from narrowbit._calibration import LayerRecipe, Progress, Recipe, calibrate
from narrowbit._nn import QuantizedLinear, Scheme, get_scheme
from narrowbit._nn.diffusers_models import check_plain, diffusers_models
from narrowbit._nn.experts import QuantizedExperts
from narrowbit._nn.float_experts import projections_of
from narrowbit._nn.float_layers import is_float_linear
from narrowbit._nn.schemes import eight_bit_scheme
from narrowbit._quantize.report import Report, abridged, by_reason
from narrowbit._quantize.selection import EXPECTED_REASONS, Selection, select_layers
from narrowbit._quantize.swap import swap_in

_log = logging.getLogger("narrowbit")


def log_report(report: Report) -> None:
    limits = [line for why, line in report.float_lines().items() if why not in EXPECTED_REASONS]
    for line in report.summary():
        _log.log(logging.WARNING if line in limits else logging.INFO, "%s", line)


def quantize_with_report(
    model: nn.Module,
    scheme: str | Scheme,
    *,
    calibration: str | Iterable[Any] | None = None,
    skip: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    attention: str | None = None,
    tokenizer: Any = None,
    progress: Progress | None = None,
    is_loaded: bool = True,
    smooths: bool = True,
) -> Report:
    """Does the work of `quantize`. With a `tokenizer`, calibration inputs may be strings.

    `progress(stage, done, total)` gets a total of 0 while the total is unknown. Unless it
    `is_loaded`, the model is on the meta device, and gets layers that hold no data either.
    Calibration `smooths` no diffusion model: LoRAs made for the float one would no longer fit.
    """
    scheme = get_scheme(scheme)
    _check_arguments(model, scheme, calibration)
    if attention is not None:
        attention_models.check_choice("quantize", model, attention)
    selection = select_layers(model, scheme, skip, include=include, is_loaded=is_loaded)
    if not selection.layers and not selection.experts:
        raise ValueError(f"quantize: `model` needs a layer to quantize, but {_why_none(selection)}")
    progress = progress or (lambda stage, done, total: None)
    # Tensors made in inference mode could never be loaded into or trained through.
    with torch.inference_mode(False), torch.no_grad():
        if calibration is None or not selection.layers:
            recipe = Recipe({name: LayerRecipe(scheme) for name in selection.layers})
        else:
            smooths = smooths and next(diffusers_models(model), None) is None
            recipe = calibrate(
                model, selection.layers, scheme, calibration, tokenizer, progress, smooths=smooths
            )
        built = {}
        for name, quantized in _build(model, scheme, selection, recipe):
            built[name] = _with_device_hook(quantized, model.get_submodule(name))
            progress("Quantizing", len(built), len(selection.aliases))
        report = _report(model, scheme, selection, recipe, built, attention)
        swap_in(model, selection, recipe, built)
    if attention is not None:
        attention_models.switch(model)
    return report


def _check_arguments(model: object, scheme: Scheme, calibration: object) -> None:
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
    if calibration is None and scheme.activations == "static":
        raise ValueError(
            f"quantize: `calibration` is None, but scheme {scheme.name} needs sample inputs, "
            'or "self" for a language model'
        )
    if calibration is not None and scheme.activations == "float":
        raise ValueError(
            f"quantize: `calibration` was given, but needs to be None for scheme {scheme.name}, "
            "which leaves activations float"
        )


def _why_none(selection: Selection) -> str:
    if not selection.kept_float:
        return "has no float nn.Linear or Conv1D; is it quantized already?"
    reasons = (
        f"{abridged(names)} ({why})" for why, names in by_reason(selection.kept_float).items()
    )
    return f"all of them stay float: {'; '.join(reasons)}"


def _build(
    model: nn.Module, scheme: Scheme, selection: Selection, recipe: Recipe
) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in selection.layers.items():
        yield name, recipe.layers[name].build(layer)
    if not selection.experts:
        return
    if scheme.activations == "static":  # calibration gives an expert few tokens, or none
        scheme = eight_bit_scheme(scheme.dtype, scheme.granularity, "token")
    projections = projections_of(model)
    for name, experts in selection.experts.items():
        yield name, QuantizedExperts.from_float(experts, scheme, projections)


def _with_device_hook(quantized: nn.Module, layer: nn.Module) -> nn.Module:
    """In a model spread over devices, accelerate's hook brings each layer its input."""
    if hasattr(layer, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(quantized, layer._hf_hook)
    return quantized


def _scheme_names(module: nn.Module) -> str:
    """int4 may give the projections of an expert groups of different sizes."""
    schemes = (getattr(inner, "scheme", None) for inner in module.modules())
    return " and ".join(dict.fromkeys(scheme.name for scheme in schemes if scheme))


def _report(
    model: nn.Module,
    scheme: Scheme,
    selection: Selection,
    recipe: Recipe,
    built: dict[str, nn.Module],
    attention: str | None,
) -> Report:
    layers = {name: layer for name, layer in built.items() if isinstance(layer, QuantizedLinear)}
    weight_only = [
        name for name, layer in layers.items() if layer.scheme.activations != scheme.activations
    ]
    sizes = {name: layer.in_features * layer.out_features for name, layer in layers.items()}
    for name, experts in selection.experts.items():
        sizes[name] = sum(weight.numel() for weight in experts.parameters())
    sized = (tensor for tensor in model.parameters() if not nn.parameter.is_lazy(tensor))
    return Report(
        scheme=scheme.name,
        quantized={name: _scheme_names(module) for name, module in built.items()},
        quantized_weights=sum(sizes.values()),
        total_weights=sum(tensor.numel() for tensor in sized),
        kept_float=selection.kept_float,
        calibration_inputs=recipe.inputs,
        weight_only=weight_only,
        weight_only_weights=sum(sizes[name] for name in weight_only),
        smoothed={name: own.alpha for name, own in recipe.layers.items() if own.alpha is not None},
        unreached=recipe.unreached,
        attention=attention,
    )
