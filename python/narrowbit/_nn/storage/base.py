"""What `QuantizedLinear` asks of a way to store its weight."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from narrowbit._nn.schemes import Scheme

# A layer's parameters by name. One that its scheme lacks is None.
Tensors = dict[str, Any]


class Storage(ABC):
    """Holds no tensor itself, since offloading replaces the layer's between calls."""

    codes = "weight"  # the name of the codes
    scales_are_fp32 = True  # otherwise they keep the float dtype in which they come

    def __init__(self, scheme: Scheme, shape: tuple[int, int]) -> None:
        self.scheme = scheme
        self.shape = shape

    @abstractmethod
    def zeros(self, dtype: torch.dtype | None, device: Any) -> Tensors:
        """The tensors of a weight of zeros, in a model of this `dtype`."""

    @abstractmethod
    def quantize(self, weight: Tensor, dtype: torch.dtype) -> Tensors:
        """The tensors that stand for `weight`, in a model of this `dtype`."""

    @abstractmethod
    def dequantize(self, tensors: Tensors, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def linear(self, input: Tensor, tensors: Tensors) -> Tensor: ...

    @abstractmethod
    def kernel(self, input: Tensor, tensors: Tensors) -> str:
        """Names what `linear` would run, without reading a value."""

    def derived(self, codes: Tensor) -> dict[str, Tensor]:
        """The tensors that follow from the codes, and that no checkpoint holds."""
        return {}

    def constants(self, device: Any) -> dict[str, Tensor]:
        """The tensors that only say what the codes mean. No kernel reads them."""
        return {}

    def wrong_constant(self, name: str, given: Tensor) -> str | None:
        """How `given`, of the right shape, differs from the constant `name`, if there is one."""
        needed = self.constants("cpu").get(name)
        if needed is None or given.is_meta:
            return None
        # A table that was computed on a GPU may differ in its last bit.
        differs = ~given.cpu().double().isclose(needed.double(), rtol=2e-7, atol=0)
        if not differs.any():
            return None
        index = int(differs.nonzero()[0])
        return f"has {given[index].item():g} at index {index}, but needs {needed[index].item():g}"

    def _cannot_quantize(self) -> ValueError:
        return ValueError(
            f"narrowbit runs scheme {self.scheme.name}, but cannot quantize a weight to it"
        )
