"""Runs the linear layers that read one input, in as few products as is exact."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from narrowbit import ops
from narrowbit._nn import QuantizedLinear
from narrowbit._nn.storage import Storage, storage_for
from narrowbit._nn.storage.base import Tensors
from narrowbit._nn.storage.eight_bit import EightBitStorage
from narrowbit._nn.storage.four_bit import FourBitStorage
from narrowbit._optimize.matching import require, require_linear
from narrowbit._optimize.merging import merge, mergeable_runs, separate
from narrowbit._optimize.snapshot import fingerprint

# Floats and None, or the codes and scales that `Projection.quantize` asks for.
Input = tuple[Tensor, Tensor | None]

# With more rows, some GPUs dequantize a 4-bit weight for the call. A large merged one then runs in
# its parts, so that only one of them is in floats at a time.
_FEW_ROWS = 96
_LARGE_WEIGHT = 2**26


class Projection:
    """Merges `layers` as it is built, so build it outside the capture of a CUDA graph.

    It holds no tensor. If the layers' tensors move, it runs them apart until it is built again.
    """

    def __init__(self, *layers: Any) -> None:
        for layer in layers:
            require_linear(layer)
        self.in_features: int = layers[0].in_features
        self.sizes: list[int] = [layer.out_features for layer in layers]
        same_input = all(layer.in_features == self.in_features for layer in layers)
        require(same_input, "its projections differ in the size of their input")
        wishes = {_codes_for(layer) for layer in layers}
        self.quantize = wishes.pop() if len(wishes) == 1 else None
        self._products = [_Product(run) for run in mergeable_runs(layers)]

    def __call__(self, input: Input, dtype: torch.dtype) -> Sequence[Tensor]:
        """Each layer's output in `dtype`, which floats have already. They may be column slices."""
        return [output for product in self._products for output in product(input, dtype)]

    def of_floats(self, input: Tensor) -> Sequence[Tensor]:
        return self(self.prepared(input), input.dtype)

    def prepared(self, floats: Tensor) -> Input:
        """For an input that no fused operation has made."""
        if self.quantize is None:
            return floats, None
        return ops.quantize_per_token(floats, self.quantize)

    def added_to(self, residual: Tensor, input: Input, gate: Tensor | None = None) -> Tensor:
        """`ops.add_gated` of a single layer's output, which a product of codes does as it ends."""
        (codes, scales), (product,) = input, self._products
        if scales is None:
            return ops.add_gated(residual, self(input, residual.dtype)[0], gate)
        (own,) = product.tensors
        operands = codes, scales, *_coded(own)
        return ops.scaled_matmul(*operands, out_dtype=residual.dtype, residual=residual, gate=gate)

    def gated(
        self, input: Input, dtype: torch.dtype, kind: Any, quantize: torch.dtype | None
    ) -> Input:
        """`ops.activate` of two layers' outputs, which one product of codes does as it ends."""
        codes, scales = input
        are_halves = self.sizes[0] == self.sizes[1]
        if scales is None or not are_halves or not (whole := self._products[0].whole()):
            gates, factors = self(input, dtype)
            return ops.activate(gates, kind, times=factors, quantize=quantize)
        operands = codes, scales, *_coded(whole)
        return ops.gated_matmul(*operands, kind=kind, out_dtype=dtype, quantize=quantize)


class _Product:
    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self.tensors: list[Tensors] = [layer._parameters for layer in layers]
        self._storages: list[Storage | None] = [vars(layer).get("_storage") for layer in layers]
        self._sizes = [layer.out_features for layer in layers]
        self._whole = weakref.ref(merge(layers)) if len(layers) > 1 else None
        if self._whole is None:
            separate(layers[0])
        self._fingerprint = fingerprint(self.tensors)
        first = self._storages[0]
        self._storage = first and storage_for(first.scheme, sum(self._sizes), first.shape[1])
        is_large = sum(self._sizes) * layers[0].in_features > _LARGE_WEIGHT
        runs_in_parts = is_large and isinstance(first, FourBitStorage)
        self._most_values = _FEW_ROWS * layers[0].in_features if runs_in_parts else math.inf

    def whole(self) -> Tensors | None:
        """The merged layers' tensors, while they are in place."""
        whole = self._whole and self._whole()
        return whole if whole and fingerprint(self.tensors) == self._fingerprint else None

    def __call__(self, input: Input, dtype: torch.dtype) -> Sequence[Tensor]:
        if input[0].numel() <= self._most_values and (whole := self.whole()):
            return _multiply(input, self._storage, whole, dtype).split_with_sizes(self._sizes, -1)
        layers = zip(self._storages, self.tensors, strict=True)
        return [_multiply(input, storage, tensors, dtype) for storage, tensors in layers]


def _multiply(input: Input, storage: Storage | None, own: Tensors, dtype: torch.dtype) -> Tensor:
    values, scales = input
    if scales is not None:
        return ops.scaled_matmul(values, scales, *_coded(own), out_dtype=dtype)
    if storage is not None:
        return storage.linear(values, own)
    return nn.functional.linear(values, own["weight"], own["bias"])


def _coded(own: Tensors) -> tuple[Tensor, Tensor, Tensor | None]:
    return own["weight"], own["weight_scale"], own["bias"]


def _codes_for(layer: nn.Module) -> torch.dtype | None:
    """The dtype to which the layer quantizes each token, if a fused operation can do that."""
    if not isinstance(layer, QuantizedLinear) or type(layer._storage) is not EightBitStorage:
        return None
    scheme = layer.scheme
    is_by_token = scheme.activations == "token" and scheme.granularity in ("channel", "tensor")
    return scheme.dtype if is_by_token and scheme.dtype != torch.float8_e4m3fnuz else None
