"""One layer in one scheme, as a plan would have it, to be tried alone in the float model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from narrowbit._calibration import Study
from narrowbit._nn import Scheme
from narrowbit._nn.float_experts import Projections, projections_of
from narrowbit._quantize.convert import quantized_experts


class Variants:
    def __init__(
        self, model: nn.Module, study: Study, wanted: Mapping[str, Sequence[Scheme]]
    ) -> None:
        """`wanted` has the schemes that each layer, and each module of experts, can take."""
        self.model, self.wanted = model, wanted
        self._recipes = {
            scheme: study.recipe(
                {name: scheme for name in study.layers if scheme in wanted[name]}
            ).layers
            for scheme in {scheme for own in wanted.values() for scheme in own}
        }

    @functools.cached_property
    def _projections(self) -> Projections:
        return projections_of(self.model)

    def built(self, name: str, scheme: Scheme) -> nn.Module:
        """Made anew each time: all the variants together would be larger than the model."""
        module = self.model.get_submodule(name)
        if (recipe := self._recipes[scheme].get(name)) is None:
            return quantized_experts(module, scheme, self._projections)
        return dataclasses.replace(recipe, output_factors=None).build(module)

    def stand_in(self, name: str, scheme: Scheme) -> Callable[..., Tensor]:
        """It takes the float layer's inputs, and so does the smoothing itself."""
        quantized, recipe = self.built(name, scheme), self._recipes[scheme].get(name)
        if recipe is None or (factors := recipe.input_factors) is None:
            return quantized
        return lambda input: quantized((input / factors.to(input.device)).to(input.dtype))
