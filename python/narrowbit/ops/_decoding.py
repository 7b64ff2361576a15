"""Rotary embeddings, the key-value cache, and attention of one new token to it."""

from typing import Literal

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import check_length, check_tensor, choice, refuse_gradients
from narrowbit.ops._fused import Tokens, empty_tokens

_PAIRINGS = ("halves", "neighbours")


def rotate_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    out: tuple[Tensor, Tensor, Tensor | None],
    pairing: Literal["halves", "neighbours"],
    norms: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    start: Tensor | None = None,
    cache_scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Applies RMSNorm and a rotary embedding to `query` and `key`, and writes all three to `out`.

    They are [batch, heads, tokens, channels]. Keys and values go to the tokens from `start` on, and
    with `cache_scales` become FP8.
    """
    check_length("rotate_heads", "out", out, 3)
    check_length("rotate_heads", "norms", norms, 2)
    check_length("rotate_heads", "cache_scales", cache_scales, 2)
    weights, scales = norms or (None, None), cache_scales or (None, None)
    refuse_gradients("rotate_heads", query=query, key=key, value=value, cos=cos, sin=sin)
    refuse_gradients("rotate_heads", query_norm=weights[0], key_norm=weights[1])
    pairs_neighbours = bool(choice("rotate_heads", "pairing", pairing, _PAIRINGS))
    _core.rotate_heads_into(
        query, key, value, cos, sin, pairs_neighbours, *weights, eps, start, *out, *scales
    )


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    length: Tensor,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
    window: int | None = None,
    cache_scales: tuple[Tensor, Tensor] | None = None,
    quantize: torch.dtype | None = None,
) -> Tokens:
    """Attention of `query` [batch, heads, channels] to the first `length` tokens of a cache.

    `length` is a tensor, so a CUDA graph serves every step. Returns [batch, heads * channels].
    """
    check_tensor("decode_attention", "query", query, 3)
    check_length("decode_attention", "cache_scales", cache_scales, 2)
    refuse_gradients("decode_attention", query=query, keys=keys, values=values)
    if window is not None and window < 1:
        raise ValueError(f"decode_attention: `window` is {window}, but needs to be at least 1")
    batch, heads, channels = query.shape
    out = empty_tokens("decode_attention", query, (batch, heads * channels), quantize)
    key_scales, value_scales = cache_scales or (None, None)
    _core.decode_attention(
        query, keys, key_scales, values, value_scales, length, scale, mask, window or 0, *out
    )
    return out
