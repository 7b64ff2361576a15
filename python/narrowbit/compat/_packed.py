"""A packed tensor and any object with a `QuantState`'s attributes, as `narrowbit.ops` takes them.

The core checks the scales. What it never sees is checked here.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowbit import ops
from narrowbit.compat._errors import renamed
from narrowbit.compat._quant_state import QUANT_TYPES
from narrowbit.ops._arguments import FLOAT_DTYPES, ceil_div, check_type, choice

# What bitsandbytes calls each field of `ops.FourBitTensor`.
STATE_FIELDS = {
    "shape": "quant_state.shape",
    "scales": "quant_state.absmax",
    "block_size": "quant_state.blocksize",
    "nested_table": "quant_state.state2.code",
    "nested_scales": "quant_state.state2.absmax",
    "nested_offset": "quant_state.offset",
    "nested_block_size": "quant_state.state2.blocksize",
}
_ATTRIBUTES = ("absmax", "shape", "blocksize", "quant_type", "dtype")


def dequantize(
    operation: str, name: str, packed: Tensor, state: Any, out: Tensor | None, **fields: str
) -> Tensor:
    """The transposed view of the result if `packed`, which the caller knows as `name`, is a row."""
    tensor = as_four_bit(operation, name, packed, state)
    choice(operation, "quant_state.dtype", state.dtype, FLOAT_DTYPES)
    is_transposed = packed.dim() == 2 and packed.shape[0] == 1 and packed.shape[1] > 1
    if is_transposed and len(tensor.shape) > 2:
        raise ValueError(
            f"{operation}: `quant_state.shape` is {list(tensor.shape)}, "
            f"but needs at most 2 sizes when `{name}` is transposed"
        )
    if out is not None:
        check_output(operation, "out", out, tensor.shape, state.dtype, packed.device)
    try:
        result = ops.dequantize_4bit(tensor, state.dtype, out=out)
    except (TypeError, ValueError) as error:
        raise renamed(error, operation, codes=name, **(STATE_FIELDS | fields)) from None
    return result.t() if is_transposed else result


def as_four_bit(operation: str, name: str, packed: Tensor, state: Any) -> ops.FourBitTensor:
    """The state's tensors are copied to the device of `packed` where they are not on it."""
    check_type(operation, name, packed)
    _check_state(operation, state)
    held, needed = packed.numel() * packed.element_size(), ceil_div(math.prod(state.shape), 2)
    if held != needed:
        raise ValueError(
            f"{operation}: `{name}` holds {held} bytes, "
            f"but needs {needed} for shape {list(state.shape)}"
        )

    def beside_codes(field: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            raise _bad_field(operation, field, value, "a tensor")
        return value.to(packed.device).contiguous()

    nesting: dict[str, Any] = {}
    state2 = getattr(state, "state2", None)
    if state2 is not None:
        offset = getattr(state, "offset", None)
        if isinstance(offset, float):
            offset = packed.new_full((), offset, dtype=torch.float32)
        elif isinstance(offset, Tensor) and offset.is_floating_point():
            offset = offset.float()
        nesting = {
            "nested_table": beside_codes("state2.code", getattr(state2, "code", None)),
            "nested_scales": beside_codes("state2.absmax", getattr(state2, "absmax", None)),
            "nested_offset": beside_codes("offset", offset),
            "nested_block_size": _block_size(operation, "state2.blocksize", state2),
        }
    return ops.FourBitTensor(
        state.quant_type,
        tuple(state.shape),
        _as_bytes(packed),
        beside_codes("absmax", state.absmax),
        _block_size(operation, "blocksize", state),
        **nesting,
    )


def check_output(
    operation: str,
    name: str,
    out: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    check_type(operation, name, out)
    for what, actual, needed in (
        ("shape", list(out.shape), list(shape)),
        ("dtype", out.dtype, dtype),
        ("device", out.device, device),
    ):
        if actual != needed:
            raise ValueError(f"{operation}: `{name}` has {what} {actual}, but needs {needed}")


def _check_state(operation: str, state: Any) -> None:
    for attribute in _ATTRIBUTES:
        if not hasattr(state, attribute):
            raise ValueError(
                f"{operation}: `quant_state` has type {type(state)}, which lacks `{attribute}`"
            )
    choice(operation, "quant_state.quant_type", state.quant_type, QUANT_TYPES)
    shape = state.shape
    if not isinstance(shape, tuple | list) or not all(isinstance(n, int) and n >= 0 for n in shape):
        raise _bad_field(operation, "shape", shape, "a tuple of sizes")
    code = getattr(state, "code", None)
    if code is not None and not (
        isinstance(code, Tensor) and code.dtype == torch.float32 and code.shape == (16,)
    ):
        raise _bad_field(operation, "code", code, "16 values of float32")
    # bitsandbytes' CPU layers shuffle their bytes in place, and this flag is the only sign of it.
    if getattr(state, "packing_format_for_cpu", False):
        raise ValueError(
            f"{operation}: `quant_state.packing_format_for_cpu` is set, but the standard byte "
            "order is needed; take the weight and its state from the layer's `state_dict()`"
        )


def _block_size(operation: str, field: str, state: Any) -> int:
    size = getattr(state, "blocksize", None)
    if not isinstance(size, int):
        raise _bad_field(operation, field, size, "a power of two")
    return size


def _as_bytes(packed: Tensor) -> Tensor:
    if packed.dtype == torch.uint8:
        return packed.contiguous()
    return packed.detach().contiguous().view(-1).view(torch.uint8)


def _bad_field(operation: str, field: str, value: object, needed: str) -> ValueError:
    given = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    return ValueError(f"{operation}: `quant_state.{field}` is {given}, but needs to be {needed}")
