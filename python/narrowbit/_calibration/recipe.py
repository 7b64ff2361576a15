"""What calibration decides. The model is untouched until a recipe is applied."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.float_layers import bias_of, dense_weight_of, weight_of

Progress = Callable[[str, int, int], None]  # stage, done, total


@dataclass(frozen=True)
class Rounded:
    """A weight in int4, on the CPU. Its input factors are applied, but no output factors."""

    packed: Tensor  # int32 [outputs, inputs / 8]
    scales: Tensor  # fp32 [outputs, groups]


@dataclass
class LayerRecipe:
    scheme: Scheme
    input_scale: float | None = None
    input_factors: Tensor | None = None  # what the layer's input has been divided by
    output_factors: Tensor | None = None  # what its output is to be divided by
    alpha: float | None = None
    rounded: Rounded | None = None  # without it, each weight takes its nearest code

    def build(self, layer: nn.Module) -> QuantizedLinear:
        if self.rounded is not None:
            return self._from_rounded(layer, self.rounded)._in_mode_of(layer)
        weight, bias = smoothed_tensors(layer, self.input_factors, self.output_factors)
        quantized = QuantizedLinear._from_tensors(weight, bias, self.scheme, self.input_scale)
        return quantized._in_mode_of(layer)

    def _from_rounded(self, layer: nn.Module, rounded: Rounded) -> QuantizedLinear:
        weight, scales = weight_of(layer), rounded.scales
        if self.output_factors is not None:
            scales = scales / self.output_factors[:, None]
        limits = torch.finfo(weight.dtype)
        scales = scales.clamp_min(limits.smallest_normal * limits.eps).to(weight.dtype)
        outputs, inputs = weight.shape
        quantized = QuantizedLinear(inputs, outputs, False, scheme=self.scheme, device="meta")
        tensors = {"weight_packed": rounded.packed, "weight_scale": scales}
        tensors |= quantized._storage.constants("cpu")
        quantized._hold({name: one.to(weight.device, copy=True) for name, one in tensors.items()})
        bias = _divided_bias(layer, self.output_factors)
        quantized.bias = None if bias is None else nn.Parameter(bias.clone())
        return quantized


@dataclass
class Recipe:
    layers: dict[str, LayerRecipe]
    # New values of the parameters that stay float, by their names in the model.
    float_values: dict[str, Tensor] = field(default_factory=dict)
    inputs: int = 0
    unreached: list[str] = field(default_factory=list)
    compensated: list[str] = field(default_factory=list)


def smoothed_tensors(
    layer: nn.Module, input_factors: Tensor | None, output_factors: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias. A changed weight is fp32, so that it is rounded only once."""
    weight = dense_weight_of(layer)
    if input_factors is not None:
        weight = weight * input_factors.to(weight.device)
    if output_factors is not None:
        weight = weight / output_factors.to(weight.device)[:, None]
    return weight, _divided_bias(layer, output_factors)


def _divided_bias(layer: nn.Module, factors: Tensor | None) -> Tensor | None:
    bias = bias_of(layer)
    if bias is None or factors is None:
        return bias
    return (bias / factors.to(bias.device)).to(bias.dtype)
