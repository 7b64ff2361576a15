"""Quantizers from fp16, bf16 and fp32. Inputs may have any strides; scales are fp32."""

from typing import Literal

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import (
    BLOCK_SIZE,
    CODE_DTYPES,
    FLOAT_DTYPES,
    as_matrix,
    as_rows,
    ceil_div,
    check_length,
    check_tensor,
    choice,
    empty_codes,
    empty_row_values,
)


def quantize_per_token(
    input: Tensor,
    dtype: torch.dtype | None = None,
    *,
    smoothing: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns codes [..., n] and scales [..., 1] of `input * smoothing` (fp32 [n]).

    The codes are int8 unless `dtype` or `out` says otherwise. `out` is for a 2-D input: codes of
    any strides, and contiguous scales.
    """
    if out is not None:
        check_tensor("quantize_per_token", "input", input, 2)
        check_length("quantize_per_token", "out", out, 2)
        if dtype is not None:
            choice("quantize_per_token", "dtype", dtype, (out[0].dtype,))
        _core.quantize_rows_into(input, *out, smoothing, None, None, None, 1, None, False)
        return out
    dtype = torch.int8 if dtype is None else dtype
    check_tensor("quantize_per_token", "input", input)
    codes, scales = empty_codes("quantize_per_token", input, dtype), empty_row_values(input)
    _core.quantize_rows(
        as_rows(input), as_rows(codes), scales, smoothing, None, None, None, 1, None, False
    )
    return codes, scales


def quantize_topk(
    input: Tensor,
    smoothing: Tensor,
    expert_ids: Tensor,
    dtype: torch.dtype = torch.int8,
    *,
    order: Literal["token", "slot"] = "token",
) -> tuple[Tensor, Tensor]:
    """Quantizes each token of [m, n] once for each of its `expert_ids` [m, topk].

    Each copy is smoothed by its expert's row of `smoothing` [experts, n]. Codes are [m, topk, n]
    in token order and [topk, m, n] in slot order; scales end in 1. An id outside the table gives
    codes and a scale of 0.
    """
    check_tensor("quantize_topk", "input", input, 2)
    check_tensor("quantize_topk", "expert_ids", expert_ids, 2)
    choice("quantize_topk", "dtype", dtype, CODE_DTYPES)
    slot_major = choice("quantize_topk", "order", order, ("token", "slot")) == 1
    tokens, topk = expert_ids.shape
    rows = (topk, tokens) if slot_major else (tokens, topk)
    codes = input.new_zeros((*rows, input.shape[1]), dtype=dtype)
    scales = input.new_zeros((*rows, 1), dtype=torch.float32)
    _core.quantize_topk(input, smoothing, expert_ids, codes, scales, slot_major, False)
    return codes, scales


def quantize_per_token_asymmetric(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns int8 codes [..., n], scales [..., 1] and int32 zero points [..., 1]."""
    check_tensor("quantize_per_token_asymmetric", "input", input)
    codes = input.new_empty(input.shape, dtype=torch.int8)
    scales, zero_points = empty_row_values(input), empty_row_values(input, torch.int32)
    _core.quantize_rows_asymmetric(as_rows(input), as_rows(codes), scales, zero_points)
    return codes, scales, zero_points


def quantize_static(
    input: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.int8,
    *,
    zero_point: Tensor | None = None,
) -> Tensor:
    """Returns the codes for one given scale and, for int8, one int32 zero point."""
    check_tensor("quantize_static", "input", input)
    codes = empty_codes("quantize_static", input, dtype)
    _core.quantize_static(as_rows(input), scale, zero_point, as_rows(codes))
    return codes


def quantize_per_group(
    input: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    min_amax: float = 1e-10,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns codes [..., n] and scales [..., ceil(n / 128)]."""
    check_tensor("quantize_per_group", "input", input)
    codes = empty_codes("quantize_per_group", input, dtype)
    groups = ceil_div(input.shape[-1], BLOCK_SIZE)
    scales = input.new_empty((*input.shape[:-1], groups), dtype=torch.float32)
    _core.quantize_groups(
        as_matrix(input), as_matrix(codes), as_matrix(scales), min_amax, power_of_two
    )
    return codes, scales


def quantize_weight(
    weight: Tensor,
    dtype: torch.dtype = torch.int8,
    granularity: Literal["tensor", "channel", "block"] = "channel",
) -> tuple[Tensor, Tensor]:
    """Returns codes [N, K] and scales [1], [N, 1] or [ceil(N / 128), ceil(K / 128)]."""
    check_tensor("quantize_weight", "weight", weight, 2)
    choice("quantize_weight", "weight.dtype", weight.dtype, FLOAT_DTYPES)
    choice("quantize_weight", "granularity", granularity, ("tensor", "channel", "block"))
    choice("quantize_weight", "dtype", dtype, CODE_DTYPES)
    if granularity == "channel":
        return quantize_per_token(weight, dtype)
    codes = weight.new_empty(weight.shape, dtype=dtype)
    if granularity == "tensor":
        scales = weight.new_empty((1,), dtype=torch.float32)
        _core.quantize_tensor(weight, codes, scales)
    else:
        blocks = [ceil_div(size, BLOCK_SIZE) for size in weight.shape]
        scales = weight.new_empty(blocks, dtype=torch.float32)
        _core.quantize_blocks(weight, codes, scales)
    return codes, scales


def dequantize(
    codes: Tensor,
    scales: Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Returns `(codes - zero_points) * scales`. The shape of `scales` gives their granularity."""
    check_tensor("dequantize", "codes", codes)
    choice("dequantize", "dtype", dtype, FLOAT_DTYPES)
    out = codes.new_empty(codes.shape, dtype=dtype)
    _core.dequantize(
        as_matrix(codes),
        flatten_like(scales, codes),
        None if zero_points is None else flatten_like(zero_points, codes),
        as_matrix(out),
    )
    return out


def flatten_like(values: Tensor, codes: Tensor) -> Tensor:
    """Joins the leading dimensions of per-row values as `as_matrix` joins those of `codes`."""
    follows = isinstance(values, Tensor) and values.dim() == codes.dim()
    return as_matrix(values) if follows and values.shape[:-1] == codes.shape[:-1] else values
