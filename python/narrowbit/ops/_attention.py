"""Attention with 8-bit products. These always run narrowbit's kernels, or raise."""

from typing import Literal, overload

import torch
from torch import Tensor

from narrowbit._library import native
from narrowbit.ops import _core
from narrowbit.ops._arguments import (
    FLOAT_DTYPES,
    check_tensor,
    check_type,
    choice,
    dtype_name,
    refuse_gradients,
)
from narrowbit.ops._differentiable import UNKNOWN_KERNEL

Causal = Literal["top-left", "bottom-right"] | None
_CAUSAL = (None, "top-left", "bottom-right")  # in the order of the C++ enum
_MASK_DTYPES = (torch.bool, *FLOAT_DTYPES)


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: Causal = None,
    smooth_keys: bool = True,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: Causal = None,
    smooth_keys: bool = True,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: Causal = None,
    smooth_keys: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(query @ key.mT * scale + mask) @ value` for [batch, heads, tokens, channels].

    A boolean `mask` hides a key where it is false. A query that sees no key gets 0. The result's
    dimensions lie in memory as the query's do. `return_lse` adds each query's fp32 log-sum-exp.
    """
    _check_operands("attention", query, key, value, mask, 4)
    refuse_gradients("attention", query=query, key=key, value=value, mask=mask)
    diagonal = choice("attention", "causal", causal, _CAUSAL)
    out = _empty_output(query, value.shape[3])
    lse = query.new_empty(query.shape[:3], dtype=torch.float32) if return_lse else None
    _core.attention(query, key, value, mask, scale, diagonal, smooth_keys, out, lse)
    return out if lse is None else (out, lse)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    *,
    scale: float | None = None,
    causal: Causal = None,
    smooth_keys: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` within each of the sequences that follow each other in [tokens, heads, channels].

    Sequence i has the tokens from `starts[i]` up to `starts[i + 1]`. The log-sum-exp is
    [heads, tokens].
    """
    _check_operands("packed_attention", query, key, value, None, 3)
    refuse_gradients("packed_attention", query=query, key=key, value=value)
    diagonal = choice("packed_attention", "causal", causal, _CAUSAL)
    tokens, heads, _ = query.shape
    out = _empty_output(query, value.shape[2])
    lse = query.new_empty((heads, tokens), dtype=torch.float32) if return_lse else None
    _core.packed_attention(
        query, key, value, query_starts, key_starts, scale, diagonal, smooth_keys, out, lse
    )
    return out if lse is None else (out, lse)


def attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> str:
    """Names the kernel that `attention` would run for these arguments."""
    _check_operands("attention", query, key, value, mask, 4)
    name = native.attention_kernel(False, query, key, value, mask)
    return UNKNOWN_KERNEL if name is NotImplemented else str(name)


def _check_operands(
    operation: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rank: int
) -> None:
    check_tensor(operation, "query", query, rank)
    check_tensor(operation, "key", key, rank)
    check_tensor(operation, "value", value, rank)
    if mask is None:
        return
    check_type(operation, "mask", mask)
    if mask.dtype not in _MASK_DTYPES:
        raise ValueError(
            f"{operation}: `mask` has dtype {dtype_name(mask.dtype)}, "
            "but needs bool, float16, bfloat16 or float32"
        )


def _empty_output(query: Tensor, channels: int) -> Tensor:
    """Dense, with channels last and the other dimensions in the query's memory order."""
    *sizes, _ = query.shape
    if query.is_contiguous():
        return query.new_empty((*sizes, channels))
    steps = query.stride()
    # A dimension that is broadcast, or of size 1, says nothing about order and keeps its place.
    places = [axis for axis, size in enumerate(sizes) if size > 1 and steps[axis] > 0]
    order = list(range(len(sizes)))
    for i, outer in enumerate(places):
        for inner in places[i + 1 :]:
            if steps[order[outer]] < steps[order[inner]]:
                order[outer], order[inner] = order[inner], order[outer]
    strides = [1] * query.dim()
    stride = channels
    for axis in reversed(order):
        strides[axis] = stride
        stride = stride * sizes[axis]
    return query.new_empty_strided((*sizes, channels), strides)
