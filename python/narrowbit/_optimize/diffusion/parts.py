"""Norms and feed-forward networks, matched by their exact classes."""

from typing import Any, Literal

from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.normalization import FP32LayerNorm, RMSNorm
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._optimize.matching import require
from narrowbit._optimize.projection import Input, Projection

_NORMS: dict[type, Literal["rms", "layer"]] = {
    nn.LayerNorm: "layer",
    FP32LayerNorm: "layer",
    nn.RMSNorm: "rms",
    RMSNorm: "rms",
}


def require_class(part: object, *kinds: type) -> None:
    """8-bit attention gives a module a subclass that changes nothing else."""
    kind = vars(type(part)).get("_float_class", type(part))
    require(kind in kinds, f"it has {kind.__name__} in place of {kinds[0].__name__}")


def require_sequence(parts: Any, *kinds: type | None) -> None:
    """None stands for a linear layer, which its `Projection` checks."""
    require_class(parts, nn.ModuleList, nn.Sequential)
    require(len(parts) == len(kinds), "it has more or fewer layers than the original")
    for part, kind in zip(parts, kinds, strict=True):
        if kind is not None:
            require_class(part, kind)


class Norm:
    def __init__(self, module: Any) -> None:
        require_class(module, *_NORMS)
        require(module.eps is not None, "one of its norms has no epsilon")
        self.kind, self.eps = _NORMS[type(module)], module.eps
        self.tensors = module._parameters

    def __call__(self, input: Tensor, **options: Any) -> tuple[Tensor, Input]:
        weight, bias = self.tensors.get("weight"), self.tensors.get("bias")
        return ops.normalize(input, self.kind, self.eps, weight=weight, bias=bias, **options)

    def floats(self, input: Tensor) -> Tensor:
        return self(input)[1][0]

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.tensors.get("weight")
        require(weight is not None, "one of its norms has no weight")
        return weight


class GeluNetwork:
    """diffusers' `FeedForward`, with the tanh form of GELU."""

    def __init__(self, module: Any) -> None:
        require_class(module, FeedForward)
        require_sequence(module.net, GELU, nn.Dropout, None)
        require_tanh(module.net[0])
        self._up, self._down = Projection(module.net[0].proj), Projection(module.net[2])
        self.quantize = self._up.quantize

    def added_to(self, residual: Tensor, input: Input, gate: Tensor) -> Tensor:
        (inner,) = self._up(input, residual.dtype)
        tokens = ops.activate(inner, "gelu_tanh", quantize=self._down.quantize)
        del inner
        return self._down.added_to(residual, tokens, gate)


def require_tanh(gelu: Any) -> None:
    require(gelu.approximate == "tanh", "its GELU is not the tanh form")
