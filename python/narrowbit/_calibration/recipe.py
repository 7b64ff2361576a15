"""What calibration decides. The model is untouched until a recipe is applied."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from narrowbit._nn import QuantizedLinear, Scheme
from narrowbit._nn.float_layers import bias_of, dense_weight_of

Progress = Callable[[str, int, int], None]  # stage, done, total


@dataclass
class LayerRecipe:
    scheme: Scheme
    input_scale: float | None = None
    input_factors: Tensor | None = None  # what the layer's input has been divided by
    output_factors: Tensor | None = None  # what its output is to be divided by
    alpha: float | None = None

    def float_tensors(self, layer: nn.Module) -> tuple[Tensor, Tensor | None]:
        """The smoothed weight and bias. The weight is fp32, so that it is rounded only once."""
        weight, bias = dense_weight_of(layer), bias_of(layer)
        if self.input_factors is not None:
            weight = weight * self.input_factors.to(weight.device)
        if self.output_factors is not None:
            factors = self.output_factors.to(weight.device)
            weight = weight / factors[:, None]
            bias = None if bias is None else (bias / factors).to(bias.dtype)
        return weight, bias

    def build(self, layer: nn.Module) -> QuantizedLinear:
        weight, bias = self.float_tensors(layer)
        quantized = QuantizedLinear._from_tensors(weight, bias, self.scheme, self.input_scale)
        return quantized._in_mode_of(layer)


@dataclass
class Recipe:
    layers: dict[str, LayerRecipe]
    norm_values: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # parameter, new value
    inputs: int = 0
    unreached: list[str] = field(default_factory=list)
