"""Counts what `quantize` has built, while the float model is still whole."""

from collections import Counter

from torch import nn

from narrowbit._calibration import Recipe
from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._plan.plan import Plan
from narrowbit._quantize.assignment import Assignment
from narrowbit._quantize.report import QuantizationReport


def _scheme_names(module: nn.Module) -> str:
    """int4 may give the projections of an expert groups of different sizes."""
    schemes = (getattr(inner, "scheme", None) for inner in module.modules())
    return " and ".join(dict.fromkeys(scheme.name for scheme in schemes if scheme))


def report_of(
    model: nn.Module,
    scheme: Scheme | Plan,
    assignment: Assignment,
    recipe: Recipe,
    built: dict[str, nn.Module],
    attention: str | None,
) -> QuantizationReport:
    selection, asked = assignment.selection, assignment.schemes
    layers = {name: layer for name, layer in built.items() if isinstance(layer, QuantizedLinear)}
    weight_only = [
        name
        for name, layer in layers.items()
        if layer.scheme.activations != asked[name].activations
    ]
    sizes = {name: layer.in_features * layer.out_features for name, layer in layers.items()}
    for name, experts in selection.experts.items():
        sizes[name] = sum(weight.numel() for weight in experts.parameters())
    sized = (tensor for tensor in model.parameters() if not nn.parameter.is_lazy(tensor))
    quantized = {name: _scheme_names(module) for name, module in built.items()}
    scheme_weights: Counter[str] = Counter()
    for name, size in sizes.items():
        scheme_weights[quantized[name]] += size
    return QuantizationReport(
        scheme="plan" if isinstance(scheme, Plan) else scheme.name,
        quantized=quantized,
        quantized_weights=sum(sizes.values()),
        scheme_weights=dict(scheme_weights),
        total_weights=sum(tensor.numel() for tensor in sized),
        kept_float=selection.kept_float,
        calibration_inputs=recipe.inputs,
        weight_only=weight_only,
        weight_only_weights=sum(sizes[name] for name in weight_only),
        smoothed={name: own.alpha for name, own in recipe.layers.items() if own.alpha is not None},
        compensated=recipe.compensated,
        unreached=recipe.unreached,
        attention="int8" if assignment.blocks else attention,
        attention_blocks=assignment.blocks,
        plan=scheme if isinstance(scheme, Plan) else None,
    )
