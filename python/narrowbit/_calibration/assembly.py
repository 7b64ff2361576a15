"""Puts a recipe together from each layer's scheme and each fold's factors."""

from collections.abc import Mapping

from torch import Tensor, nn

from narrowbit._calibration.folds import Fold
from narrowbit._calibration.layer_error import static_scale
from narrowbit._calibration.observation import Observation
from narrowbit._calibration.outliers import fused_groups
from narrowbit._calibration.recipe import LayerRecipe, Recipe, smoothed_tensors
from narrowbit._calibration.smoothing import Smoothing
from narrowbit._nn import Scheme
from narrowbit._nn.float_layers import weight_of


def check_ranges(schemes: Mapping[str, Scheme], observation: Observation) -> None:
    records = observation.records
    static = [name for name, scheme in schemes.items() if scheme.activations == "static"]
    if blind := [name for name in static if name not in records or not records[name].amax.any()]:
        others = f" and {len(blind) - 1} more" if len(blind) > 1 else ""
        raise ValueError(
            f"quantize: `calibration` gives no nonzero input to `{blind[0]}`{others}, but scheme "
            f"{schemes[blind[0]].name} needs the range of each layer's input; "
            "add inputs or use `skip`"
        )


def assemble(
    layers: Mapping[str, nn.Module],
    schemes: Mapping[str, Scheme],
    smoothings: Mapping[Fold, Smoothing],
    observation: Observation,
) -> Recipe:
    """Those of `layers` that have no scheme take their factors in float."""
    recipe = Recipe({}, inputs=observation.inputs)
    recipe.unreached = [name for name in schemes if name not in observation.records]
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    alphas: dict[str, float] = {}
    for fold, smoothing in smoothings.items():
        if smoothing.alpha is None:
            continue
        if fold.norm is None:
            outputs[fold.source] = smoothing.factors
        else:
            values = fold.norm.divided(smoothing.factors)[0]
            recipe.float_values |= {f"{fold.source}.{key}": values[key] for key in values}
        exact = fold.exact(smoothing.factors)
        inputs |= {name: exact[columns] for name, columns in fold.consumers.items()}
        alphas |= dict.fromkeys(fold.consumers, smoothing.alpha)
    for name, layer in layers.items():
        factors = inputs.get(name), outputs.get(name)
        if name in schemes:
            recipe.layers[name] = LayerRecipe(schemes[name], None, *factors, alphas.get(name))
        elif name in inputs or name in outputs:
            values = _float_values(layer, *smoothed_tensors(layer, *factors))
            recipe.float_values |= {f"{name}.{key}": values[key] for key in values}
    _add_static_scales(recipe, observation)
    return recipe


def _float_values(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    weight = weight.to(weight_of(layer).dtype)
    values = {"weight": weight if isinstance(layer, nn.Linear) else weight.T.contiguous()}
    return values if bias is None else values | {"bias": bias.clone()}


def _add_static_scales(recipe: Recipe, observation: Observation) -> None:
    static = {
        name: own for name, own in recipe.layers.items() if own.scheme.activations == "static"
    }
    for group in fused_groups(static):
        scale = max(
            static_scale(observation.records[name].amax, own.input_factors, own.scheme)
            for name, own in zip(group, map(static.__getitem__, group), strict=True)
        )
        for name in group:
            static[name].input_scale = scale
