"""Quantizers for the operands of attention, in SageAttention's formats.

Inputs are fp16 or bf16. "HND" is [batch, heads, tokens, channels], and "NHD" has the tokens before
the heads. Outputs are contiguous; scales and means are [batch, heads, ...] in both layouts.
"""

from typing import Literal

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import ceil_div, check_tensor, choice

Layout = Literal["HND", "NHD"]
_LAYOUTS = ("HND", "NHD")
_GROUP_SIZES = (16, 32, 64, 128)
_TOKEN_PADDING = 64


def quantize_token_groups(
    input: Tensor,
    group_size: int,
    *,
    mean: Tensor | None = None,
    factor: float = 1.0,
    pad_to: int | None = None,
    layout: Layout = "HND",
) -> tuple[Tensor, Tensor]:
    """Returns int8 codes of `input - mean` or `input * factor`, and a scale for each token group.

    `mean` is [batch, heads, channels]. The scales cover the tokens rounded up to `pad_to`, a
    multiple of `group_size`.
    """
    batch, heads, tokens, _ = _sizes("quantize_token_groups", input, layout)
    choice("quantize_token_groups", "group_size", group_size, _GROUP_SIZES)
    pad_to = group_size if pad_to is None else pad_to
    if pad_to <= 0 or pad_to % group_size:
        raise ValueError(
            f"quantize_token_groups: `pad_to` is {pad_to}, "
            f"but needs to be a positive multiple of {group_size}"
        )
    groups = ceil_div(tokens, pad_to) * (pad_to // group_size)
    codes = input.new_empty(input.shape, dtype=torch.int8)
    scales = input.new_empty((batch, heads, groups), dtype=torch.float32)
    _core.quantize_token_groups(
        layout == "NHD", input, codes, scales, group_size, mean, factor, pad_to
    )
    return codes, scales


def subtract_mean(input: Tensor, *, layout: Layout = "HND") -> tuple[Tensor, Tensor]:
    """Returns the input less its mean over the tokens, in fp16, and that mean in its own dtype."""
    sizes = _sizes("subtract_mean", input, layout)
    smoothed = input.new_empty(input.shape, dtype=torch.float16)
    mean = _channel_values(input, sizes, input.dtype)
    _core.subtract_mean(layout == "NHD", input, smoothed, mean)
    return smoothed, mean


def quantize_channels(
    input: Tensor, *, max_code: float = 448.0, smooth: bool = True, layout: Layout = "HND"
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns fp8 codes, a scale for each channel and, with `smooth`, the means it subtracted.

    The codes have the input's channels in place of its tokens. Tokens come last, padded to a
    multiple of 64 and shuffled within each run of 16.
    """
    sizes = batch, heads, tokens, channels = _sizes("quantize_channels", input, layout)
    middle = (channels, heads) if layout == "NHD" else (heads, channels)
    padded = ceil_div(tokens, _TOKEN_PADDING) * _TOKEN_PADDING
    codes = input.new_empty((batch, *middle, padded), dtype=torch.float8_e4m3fn)
    scales = _channel_values(input, sizes, torch.float32)
    means = _channel_values(input, sizes, torch.float32) if smooth else None
    _core.quantize_channels(layout == "NHD", input, codes, scales, max_code, means)
    return codes, scales, means


def _sizes(operation: str, input: Tensor, layout: Layout) -> tuple[int, int, int, int]:
    """Batch, heads, tokens and channels."""
    check_tensor(operation, "input", input, 4)
    choice(operation, "layout", layout, _LAYOUTS)
    batch, outer, inner, channels = input.shape
    return (batch, inner, outer, channels) if layout == "NHD" else (batch, outer, inner, channels)


def _channel_values(input: Tensor, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Room for a value for each channel. Without tokens the core writes none, and they are 0."""
    batch, heads, tokens, channels = sizes
    allocate = input.new_zeros if tokens == 0 else input.new_empty
    return allocate((batch, heads, channels), dtype=dtype)
