"""The layers' work for one token of each sequence, on tensors that stay where they are."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from narrowbit._optimize.llama.cache import StaticCache, capacity_for
from narrowbit._optimize.llama.graph import Replayer
from narrowbit._optimize.llama.layer import FusedLayer, Position, Residual


class Setup(NamedTuple):
    """What a graph depends on, besides the layers and the capacity."""

    windows: tuple[int | None, ...]
    batch: int
    is_padded: bool
    cache_dtype: torch.dtype
    is_inference: bool  # tensors made in inference mode cannot be written outside it
    stream: object


class Step:
    """Serves one call of `generate` at a time, and keeps its graph for a like one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache: StaticCache | None = None
        self._replayer: Replayer[Residual] = Replayer(device)
        self._setup: Setup | None = None
        # A layer that changes gets a new object. Between calls, the old one's weights may go.
        self._layers: list[weakref.ref[FusedLayer]] = []

    def begin(
        self, layers: Sequence[FusedLayer], setup: Setup, mask: Tensor, most: int | None
    ) -> StaticCache:
        """Returns the cache for a prompt with this mask. It will never need over `most` tokens."""
        self._length, self._most = mask.shape[1], most
        capacity = capacity_for(self._length, most)
        is_same = setup == self._setup and [layer() for layer in self._layers] == list(layers)
        if self.cache is None or not is_same or capacity != self.cache.capacity:
            self.release()
            self.use(layers)
            self.cache = self._allocate(layers, setup, capacity)
            self._setup = setup
        self._counters[0], self._counters[1] = self._length - 1, self._length
        if self._mask is not None:
            self._mask[:, : self._length] = mask
            self._mask[:, self._length :] = True
        return self.cache

    def use(self, layers: Sequence[FusedLayer]) -> None:
        """They have to fit the cache, and the caller keeps them alive."""
        self._layers = [weakref.ref(layer) for layer in layers]
        self._replayer.forget()

    def release(self) -> None:
        self._replayer.forget()
        self.cache = self._setup = None

    def __call__(self, embeddings: Tensor, rotation: Tensor) -> Residual:
        """Takes [batch, n] and [2, batch, 1, head size]. The result lasts until the next call."""
        assert self.cache is not None
        if self._length == self.cache.capacity:
            self._grow(self.cache)
        self._length += 1
        self._embeddings.copy_(embeddings)
        self._rotation.copy_(rotation)
        return self._replayer.run(self._run_layers)

    def _run_layers(self) -> Residual:
        assert self._setup is not None
        assert self.cache is not None
        self._counters.add_(1)
        cos, sin = self._rotation
        at = Position(cos, sin, self._counters[0, :1], self._counters[1, :1], self._mask)
        hidden = Residual(self._embeddings)
        layers = zip(self._layers, self.cache.layers, self._setup.windows, strict=True)
        for layer, cache, window in layers:
            hidden = cast(FusedLayer, layer()).decode(hidden, cache, at, window)
        return hidden

    def _allocate(self, layers: Sequence[FusedLayer], setup: Setup, capacity: int) -> StaticCache:
        first, batch = layers[0], setup.batch
        self._embeddings = torch.empty(batch, first.width, dtype=first.dtype, device=self.device)
        self._rotation = self._embeddings.new_empty(2, batch, 1, first.head_size)
        # The start and the length, each on a multiple of 16 bytes.
        self._counters = self._embeddings.new_empty(2, 2, dtype=torch.int64)
        self._mask: Tensor | None = None
        if setup.is_padded:
            self._mask = self._embeddings.new_empty(batch, capacity, dtype=torch.bool)
        heads = [(layer.key_heads, layer.head_size) for layer in layers]
        return StaticCache(heads, batch, capacity, setup.cache_dtype, self.device)

    def _grow(self, cache: StaticCache) -> None:
        self._replayer.forget()
        capacity = capacity_for(self._length + 1, self._most)
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(
                self._mask, (0, capacity - cache.capacity), value=True
            )
        cache.grow(capacity)
