"""bitsandbytes' 4-bit functions, on the same bytes. docs/migrating.md lists the differences."""

# ruff: noqa: N803

from typing import Any, Literal

import torch
from torch import Tensor

from narrowbit import ops
from narrowbit.compat import _packed
from narrowbit.compat._errors import renamed
from narrowbit.compat._quant_state import QUANT_TYPES, QuantState
from narrowbit.ops._arguments import FLOAT_DTYPES, check_type, choice

__all__ = [
    "QuantState",
    "dequantize_4bit",
    "dequantize_fp4",
    "dequantize_nf4",
    "matmul_4bit",
    "quantize_4bit",
    "quantize_fp4",
    "quantize_nf4",
]

QuantType = Literal["nf4", "fp4"]
_DEFAULT_BLOCKSIZE = 64


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: QuantType = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Returns the codes, as a column of bytes viewed as `quant_storage`, and their state.

    A given `absmax` or `out` receives that result, and needs its shape and dtype.
    """
    operation = "quantize_4bit"
    choice(operation, "quant_type", quant_type, QUANT_TYPES)
    block_size = _DEFAULT_BLOCKSIZE if blocksize is None else blocksize
    try:
        tensor = ops.quantize_4bit(A, quant_type, block_size=block_size, nested=compress_statistics)
    except (TypeError, ValueError) as error:
        raise renamed(error, operation, input="A", block_size="blocksize") from None
    packed, scales = _stored_as(quant_storage, tensor.codes), tensor.scales
    for name, given, result in (("out", out, packed), ("absmax", absmax, scales)):
        if given is not None:
            _packed.check_output(operation, name, given, result.shape, result.dtype, result.device)
    state = QuantState(
        scales if absmax is None else absmax.copy_(scales),
        A.shape,
        ops.table_4bit(quant_type, A.device),
        block_size,
        quant_type,
        A.dtype,
        tensor.nested_offset,
    )
    if tensor.nested_scales is not None:
        state.state2 = QuantState(
            tensor.nested_scales,
            code=tensor.nested_table,
            blocksize=tensor.nested_block_size,
            dtype=torch.float32,
        )
    return packed if out is None else out.copy_(packed), state


def dequantize_4bit(
    A: Tensor,
    quant_state: Any = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: QuantType = "fp4",
) -> Tensor:
    """Returns the floats in the state's shape and dtype, transposed if `A` is [1, n].

    Without a state, `absmax`, `blocksize` and `quant_type` describe `A`, and `out` the result.
    """
    operation = "dequantize_4bit"
    if quant_state is not None:
        return _packed.dequantize(operation, "A", A, quant_state, out)
    if absmax is None or out is None:
        raise ValueError(f"{operation}: both `absmax` and `out` are needed without a `quant_state`")
    check_type(operation, "out", out)
    choice(operation, "out.dtype", out.dtype, FLOAT_DTYPES)
    choice(operation, "quant_type", quant_type, QUANT_TYPES)
    block_size = _DEFAULT_BLOCKSIZE if blocksize is None else blocksize
    state = QuantState(absmax, out.shape, None, block_size, quant_type, out.dtype)
    return _packed.dequantize(
        operation, "A", A, state, out, scales="absmax", block_size="blocksize"
    )


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: Any,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `A @ W.T + bias` for the [N, K] weight W that `B`, transposed or not, holds."""
    operation = "matmul_4bit"
    weight = _packed.as_four_bit(operation, "B", B, quant_state)
    try:
        result = ops.linear_4bit(A, weight, bias)
    except (TypeError, ValueError) as error:
        raise renamed(error, operation, input="A", codes="B", **_packed.STATE_FIELDS) from None
    if out is None:
        return result
    _packed.check_output(operation, "out", out, result.shape, result.dtype, result.device)
    return out.copy_(result)


def quantize_nf4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def dequantize_nf4(
    A: Tensor,
    quant_state: Any = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def dequantize_fp4(
    A: Tensor,
    quant_state: Any = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")


def _stored_as(dtype: torch.dtype, codes: Tensor) -> Tensor:
    if dtype == torch.uint8:
        return codes
    if not isinstance(dtype, torch.dtype) or len(codes) % dtype.itemsize:
        raise ValueError(
            f"quantize_4bit: `quant_storage` is {dtype!r}, "
            f"but needs to be a dtype whose size divides the {len(codes)} packed bytes"
        )
    return codes.view(-1).view(dtype).unsqueeze(1)
