"""Checks a layer's decoding step against the original layer, with each kind of cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowbit._optimize.llama.cache import StaticCache
from narrowbit._optimize.matching import stand_in
from narrowbit._optimize.verification import STREAM_SCALE, Probes, probing, verify

_BATCH = 32  # with 8, chance alone took a trained layer in fp8 past the tolerance
_CAPACITY = 16
# Token 0 is outside the window, token 1 is padding, and the last is the new one.
_LENGTH, _WINDOW, _PADDING = 8, 7, 1
_SEEN = slice(_PADDING + 1, None)
# fp16's own spacing flips so few codes of FP8 activations that the tolerance would be a lottery.
_NUDGE = 2.0**-8
_FP8 = torch.float8_e4m3fn


def verify_decoding(layer: Any, fused: Any, decode: Callable[..., Tensor]) -> float:
    """`decode` takes the input, a cache, a window and the fields of a `Position`."""
    device, dtype, heads = fused.device, fused.dtype, (fused.key_heads, fused.head_size)
    probes = Probes(device, dtype)
    hidden = probes.normal(_BATCH, 1, fused.width, scale=STREAM_SCALE)
    angles = probes.normal(_BATCH, 1, fused.head_size // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    keys, values = probes.normal(2, _BATCH, fused.key_heads, _LENGTH - 1, fused.head_size)
    start, length = (torch.full((1,), count, device=device) for count in (_LENGTH - 1, _LENGTH))
    mask = torch.arange(_CAPACITY, device=device).repeat(_BATCH, 1) != _PADDING
    reference = _with_sdpa(layer)

    def verify_with(cache_dtype: torch.dtype, rounding: float, name: str) -> float:
        def original(hidden: Tensor, cos: Tensor, sin: Tensor, *stored: Tensor) -> Any:
            store = _Store((keys[:, :, _SEEN], values[:, :, _SEEN]), stored, rounding)
            options = {"position_embeddings": (cos, sin), fused.cache_keyword: store}
            return type(layer).forward(reference, hidden, **options), *store.held

        with probing(name):
            cache = StaticCache([heads], _BATCH, _CAPACITY, cache_dtype, device)
            cache.update(keys, values, 0)
            out = decode(hidden[:, 0], cache.layers[0], _WINDOW, cos, sin, start, length, mask)
            stored = [part[:, :, _SEEN] for part in cache.layers[0].read(_LENGTH, dtype)]
        inputs, found = (hidden, cos, sin, *stored), (out[:, None], *stored)
        return verify(original, lambda *_: found, *inputs, name=name, least_nudge=_NUDGE)

    return max(
        verify_with(dtype, 0, "the decoding probe"),
        verify_with(_FP8, torch.finfo(_FP8).eps / 2, "the decoding probe with an FP8 cache"),
    )


class _Store:
    """The original's cache. It takes on `ours`, as far as a relative error of `rounding` goes.

    If it rounded by itself some codes would differ, and a sharp softmax makes much of a single one.
    """

    def __init__(self, past: tuple[Tensor, ...], ours: tuple[Tensor, ...], rounding: float) -> None:
        self._past, self._ours, self._rounding = past, ours, rounding
        self.held: list[Tensor] = []

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        for past, new, ours in zip(self._past, (key, value), self._ours, strict=True):
            exact = torch.cat([past, new], 2)
            margin = exact.abs() * self._rounding
            self.held.append(ours.clamp(exact - margin, exact + margin))
        return self.held


class _SdpaConfig:
    _attn_implementation = "sdpa"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _with_sdpa(layer: Any) -> Any:
    """Decoding stands in for ordinary attention only. The model's may be 8-bit, or a user's own."""
    attention = stand_in(layer.self_attn, config=_SdpaConfig(layer.self_attn.config))
    return stand_in(layer, self_attn=attention)
