"""Keys and values at fixed addresses, so that a CUDA graph can write and read them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from narrowbit import ops

_GRANULE = 256  # tokens


def capacity_for(length: int, most: int | None) -> int:
    """Room for `length` tokens and half as many again, but not for many more than `most`."""
    wanted = length + max(length // 2, _GRANULE)
    if most is not None:
        wanted = max(min(wanted, most), length)
    return -(-wanted // _GRANULE) * _GRANULE


def unused_slot(cache: Any, index: int) -> Any:
    """A layer of transformers' plain cache that holds nothing, so `update` would only copy."""
    if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers):
        return None
    slot = cache.layers[index]
    return slot if type(slot) is DynamicLayer and not slot.is_initialized else None


class LayerCache(NamedTuple):
    keys: Tensor  # [batch, heads, capacity, head size]
    values: Tensor
    scales: tuple[Tensor, Tensor] | None  # of FP8 keys and values, [batch, heads, capacity]

    def tensors(self) -> tuple[Tensor, ...]:
        return self.keys, self.values, *(self.scales or ())

    def read(self, length: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        keys, values = self.keys[:, :, :length], self.values[:, :, :length]
        if self.scales is None:
            return keys, values
        key_scales, value_scales = (scales[:, :, :length, None] for scales in self.scales)
        return (keys.float() * key_scales).to(dtype), (values.float() * value_scales).to(dtype)


class StaticCache:
    """`heads` gives each layer's number of key heads, and their size."""

    def __init__(
        self,
        heads: Sequence[tuple[int, int]],
        batch: int,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.capacity = capacity
        self.layers = [_zeros((batch, n, capacity, size), dtype, device) for n, size in heads]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors())

    def update(self, keys: Tensor, values: Tensor, index: int, **_: Any) -> tuple[Tensor, Tensor]:
        """Stores a prompt, which attends to its keys unrounded. transformers' caches have this."""
        layer = self.layers[index]
        # There is no rotation, so the query only has to be something that may be written.
        spare = torch.empty_like(keys)
        out = spare, layer.keys, layer.values
        ops.rotate_heads(
            keys, keys, values, None, None, out=out, pairing="halves", cache_scales=layer.scales
        )
        return keys, values

    def grow(self, capacity: int) -> None:
        """One layer at a time, so that the old cache and the new are never both whole."""
        for index, old in enumerate(self.layers):
            batch, heads, _, size = old.keys.shape
            new = _zeros((batch, heads, capacity, size), old.keys.dtype, old.keys.device)
            for target, source in zip(new.tensors(), old.tensors(), strict=True):
                target[:, :, : self.capacity].copy_(source)
            self.layers[index] = new
        self.capacity = capacity


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> LayerCache:
    keys, values = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))
    if dtype != torch.float8_e4m3fn:
        return LayerCache(keys, values, None)
    scales = [torch.zeros(shape[:3], dtype=torch.float32, device=device) for _ in range(2)]
    return LayerCache(keys, values, (scales[0], scales[1]))
