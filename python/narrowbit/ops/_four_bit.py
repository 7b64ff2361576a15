"""4-bit tensors, in the bytes that checkpoints hold. docs/four-bit.md states their arithmetic."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import FLOAT_DTYPES, ceil_div, check_tensor, check_type, choice

FourBitFormat = Literal["nf4", "fp4", "int4", "mxfp4", "nvfp4"]
_FORMATS = ("nf4", "fp4", "int4", "mxfp4", "nvfp4")  # in the order of the C++ enum
_QUANTIZABLE_FORMATS = ("nf4", "fp4", "int4")
_MATRIX_FORMATS = ("int4", "mxfp4", "nvfp4")
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
NESTED_CODES = 256
NESTED_BLOCK_SIZE = 256  # how many nested scales share a scale of their own
_MOST_CODES_PER_ELEMENT = 8
_MAX_RANK = 8  # of the core's tensors


@dataclass(frozen=True)
class FourBitTensor:
    """N floats in row-major order, two codes a byte. Each run of `block_size` shares a scale.

    NF4 and FP4 are laid out as in bitsandbytes, and the others as in compressed-tensors. All
    tensors are contiguous and on one device. The operations check that they fit together.

    MXFP4 has uint8 codes [rows, columns / 2], and uint8 scales [rows, columns / 32] for a
    `block_size` of 32. NVFP4 has the same codes, and fp8 scales for a `block_size` of 16.
    """

    format: FourBitFormat
    shape: tuple[int, ...]  # of the floats; 2-D but for NF4 and FP4
    codes: Tensor  # ceil(N / 2) uint8, or for int4 int32 [rows, columns / 8]
    scales: Tensor  # fp32, or uint8 if nested; for int4 any float [rows, columns / block_size]
    block_size: int = 64
    zero_points: Tensor | None = None  # int4 only: int32 [ceil(rows / 8), columns / block_size]
    # Scale i is nested_table[scales[i]] * nested_scales[i // nested_block_size] + nested_offset.
    nested_table: Tensor | None = None
    nested_scales: Tensor | None = None
    nested_offset: Tensor | None = None
    nested_block_size: int = NESTED_BLOCK_SIZE
    global_scale: Tensor | None = None  # NVFP4 only: one fp32 that multiplies every scale


def quantize_4bit(
    input: Tensor,
    format: FourBitFormat,
    *,
    block_size: int = 64,
    nested: bool = False,
    scale_dtype: torch.dtype | None = None,
) -> FourBitTensor:
    """Quantizes a tensor of any shape to NF4 or FP4, or a matrix to symmetric int4.

    `nested` keeps NF4's or FP4's scales in 8 bits. int4's have `scale_dtype`, or the input's dtype.
    """
    check_type("quantize_4bit", "input", input)
    choice("quantize_4bit", "input.dtype", input.dtype, FLOAT_DTYPES)
    choice("quantize_4bit", "format", format, _QUANTIZABLE_FORMATS)
    choice("quantize_4bit", "block_size", block_size, BLOCK_SIZES)
    if format == "int4":
        if nested:
            raise ValueError("quantize_4bit: `nested` scales need nf4 or fp4, but `format` is int4")
        result = _empty_int4(input, block_size, input.dtype if scale_dtype is None else scale_dtype)
    elif scale_dtype is not None:
        raise ValueError(f"quantize_4bit: `scale_dtype` needs int4, but `format` is {format}")
    else:
        result = _empty_table_format(input, format, block_size, nested)
    _core.quantize_4bit(_within_rank(input.contiguous()), *core_fields("quantize_4bit", result))
    return result


def dequantize_4bit(
    tensor: FourBitTensor, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Returns the floats of `tensor`: fp32, unless `dtype` or a contiguous `out` says otherwise."""
    fields = core_fields("dequantize_4bit", tensor)
    if out is None:
        dtype = torch.float32 if dtype is None else dtype
        choice("dequantize_4bit", "dtype", dtype, FLOAT_DTYPES)
        out = tensor.codes.new_empty(tensor.shape, dtype=dtype)
        _core.dequantize_4bit(*fields, _within_rank(out))
        return out
    check_type("dequantize_4bit", "out", out)
    if dtype is not None and out.dtype != dtype:
        raise ValueError(f"dequantize_4bit: `out` has dtype {out.dtype}, but needs {dtype}")
    if out.shape != tuple(tensor.shape):
        raise ValueError(
            f"dequantize_4bit: `out` has shape {list(out.shape)}, but needs {list(tensor.shape)}"
        )
    _core.dequantize_4bit_into(*fields, _within_rank(out))
    return out


def table_4bit(format: FourBitFormat, device: torch.device | str) -> Tensor:
    """Returns what each code stands for, as the fp32 [16] that bitsandbytes stores."""
    index = choice("table_4bit", "format", format, _FORMATS)
    out = torch.empty(16, dtype=torch.float32, device=device)
    _core.write_4bit_table(index, out)
    return out


def core_fields(operation: str, tensor: FourBitTensor) -> tuple[Any, ...]:
    """`tensor` as the arguments that `_core.FOUR_BIT_PARAMETERS` lists."""
    if not isinstance(tensor, FourBitTensor):
        raise TypeError(f"{operation}: was given a {type(tensor)}, but needs a FourBitTensor")
    shape, codes = tensor.shape, tensor.codes
    check_type(operation, "codes", codes)
    if len(shape) == 2:
        rows, columns = shape
    elif tensor.format in _MATRIX_FORMATS:
        raise ValueError(
            f"{operation}: `shape` is {list(shape)}, but needs 2 sizes for {tensor.format}"
        )
    else:
        rows, columns = 1, math.prod(shape)
    # The core checks exact sizes, but a damaged shape must not reach the allocator before that.
    for size in shape:
        if size < 0:
            raise ValueError(
                f"{operation}: `shape` is {list(shape)}, but needs sizes that are not negative"
            )
    if rows * columns > _MOST_CODES_PER_ELEMENT * codes.numel():
        raise ValueError(
            f"{operation}: `codes` has shape {list(codes.shape)}, "
            f"but needs to hold the values of `shape` {list(shape)}"
        )
    return (
        rows,
        columns,
        choice(operation, "format", tensor.format, _FORMATS),
        tensor.block_size,
        codes,
        tensor.scales,
        tensor.zero_points,
        tensor.nested_table,
        tensor.nested_scales,
        tensor.nested_offset,
        tensor.nested_block_size,
        tensor.global_scale,
    )


def _within_rank(tensor: Tensor) -> Tensor:
    return tensor.view(-1) if tensor.dim() > _MAX_RANK and tensor.is_contiguous() else tensor


def _empty_int4(input: Tensor, block_size: int, scale_dtype: torch.dtype) -> FourBitTensor:
    check_tensor("quantize_4bit", "input", input, 2)
    choice("quantize_4bit", "scale_dtype", scale_dtype, FLOAT_DTYPES)
    rows, columns = input.shape
    if columns % block_size:
        raise ValueError(
            f"quantize_4bit: `input` has shape {[rows, columns]}, "
            f"but needs rows that are a multiple of `block_size`, {block_size}, for int4"
        )
    codes = input.new_empty((rows, columns // 8), dtype=torch.int32)
    scales = input.new_empty((rows, columns // block_size), dtype=scale_dtype)
    return FourBitTensor("int4", (rows, columns), codes, scales, block_size)


def _empty_table_format(
    input: Tensor, format: FourBitFormat, block_size: int, nested: bool
) -> FourBitTensor:
    blocks = ceil_div(input.numel(), block_size)
    codes = input.new_empty((ceil_div(input.numel(), 2), 1), dtype=torch.uint8)
    scales = input.new_empty((blocks,), dtype=torch.uint8 if nested else torch.float32)
    if not nested:
        return FourBitTensor(format, tuple(input.shape), codes, scales, block_size)
    return FourBitTensor(
        format,
        tuple(input.shape),
        codes,
        scales,
        block_size,
        nested_table=input.new_empty((NESTED_CODES,), dtype=torch.float32),
        nested_scales=input.new_empty((ceil_div(blocks, NESTED_BLOCK_SIZE),), dtype=torch.float32),
        nested_offset=input.new_empty((), dtype=torch.float32),
    )
