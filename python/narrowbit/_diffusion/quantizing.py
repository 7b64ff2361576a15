"""Quantizes the chosen components of a pipeline as one model, so that all change or none."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from narrowbit._calibration import Progress
from narrowbit._diffusion.components import Choice, choose, models_of
from narrowbit._diffusion.report import PipelineReport, Share
from narrowbit._nn import QuantizedLinear, Scheme, get_scheme
from narrowbit._nn.diffusers_models import check_plain
from narrowbit._quantize import quantize_with_report
from narrowbit._quantize.selection import Selection, select_layers


class Parts(nn.Module):
    """Holds components under their names. Calling it calls their pipeline, if they have one."""

    def __init__(self, models: Mapping[str, nn.Module], pipeline: Any = None) -> None:
        super().__init__()
        self._pipeline = pipeline
        for name, model in models.items():
            self.add_module(name, model)

    def forward(self, **options: Any) -> None:
        self._pipeline(**options)

    def select(self, scheme: Scheme, choice: Choice) -> Selection:
        """What `quantize` will take, found without reading a weight."""
        selection = select_layers(
            self, scheme, choice.skip, include=choice.include, is_loaded=False
        )
        for name, model in self.named_children():
            check_plain("quantize", model)
            if not any(path.startswith(f"{name}.") for path in selection.aliases):
                raise ValueError(
                    f"quantize: component `{name}` needs a layer to quantize, but it has no float "
                    "linear layer, or all of them stay float; is it quantized already?"
                )
        return selection


def quantize_pipeline(
    pipeline: Any,
    scheme: str | Scheme,
    *,
    calibration: str | Iterable[Any] | None = None,
    skip: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    attention: str | None = None,
    progress: Progress | None = None,
) -> PipelineReport:
    """Does the work of `quantize` for a pipeline."""
    scheme, models = get_scheme(scheme), models_of(pipeline)
    parts, choice = chosen_parts(pipeline, scheme, skip, include)
    if calibration is None and scheme.activations == "static":
        raise ValueError(f"quantize: `calibration` is None, but scheme {scheme.name} needs prompts")
    return quantize_parts(
        parts,
        scheme,
        choice,
        {name: weights_of(model) for name, model in models.items()},
        calibration=None if calibration is None else checked_calls(pipeline, calibration, choice),
        attention=attention,
        progress=progress,
    )


def chosen_parts(
    pipeline: Any, scheme: Scheme, skip: Iterable[str] | None, include: Iterable[str] | None
) -> tuple[Parts, Choice]:
    """Checks the names, and changes nothing."""
    models = models_of(pipeline)
    choice = choose({name: type(model).__name__ for name, model in models.items()}, skip, include)
    parts = Parts({name: models[name] for name in choice.components}, pipeline)
    parts.select(scheme, choice)
    return parts, choice


def quantize_parts(
    parts: Parts, scheme: Scheme, choice: Choice, totals: dict[str, int], **options: Any
) -> PipelineReport:
    """`totals` counts the weights of each model of the pipeline."""
    report = quantize_with_report(
        parts, scheme, skip=choice.skip, include=choice.include, smooths=False, **options
    )
    quantized = dict.fromkeys(totals, 0)
    for path in report.quantized:
        quantized[path.partition(".")[0]] += weights_of(parts.get_submodule(path), biases=False)
    shares = {name: Share(quantized[name], total) for name, total in totals.items()}
    fields: dict[str, Any] = vars(report) | {"total_weights": sum(totals.values())}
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
