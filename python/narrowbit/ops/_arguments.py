"""The checks and views that must come before outputs are allocated. The core checks the rest."""

import math
from collections.abc import Sequence, Sized

import torch
from torch import Tensor
from torch.autograd import forward_ad

BLOCK_SIZE = 128
CODE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def choice(operation: str, name: str, value: object, choices: Sequence[object]) -> int:
    """The position of `value` among `choices`."""
    if value not in choices:
        needed = ", ".join(repr(option) for option in choices)
        raise ValueError(f"{operation}: `{name}` is {value!r}, but needs to be one of {needed}")
    return choices.index(value)


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def check_type(operation: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{operation}: `{name}` has type {type(value)}, but needs to be a tensor")


def check_tensor(operation: str, name: str, value: Tensor, rank: int | None = None) -> None:
    """Requires a tensor of `rank` dimensions, or without `rank` of at least one."""
    check_type(operation, name, value)
    if value.dim() == 0 if rank is None else value.dim() != rank:
        needed = "at least 1 dimension" if rank is None else f"{rank} dimensions"
        raise ValueError(f"{operation}: `{name}` has shape {list(value.shape)}, but needs {needed}")


def check_length(operation: str, name: str, items: Sized | None, needed: int) -> None:
    if items is not None and len(items) != needed:
        raise ValueError(f"{operation}: `{name}` has length {len(items)}, but needs {needed}")


def refuse_gradients(operation: str, **operands: Tensor | None) -> None:
    """Autograd would take the result for a constant."""
    if forward_ad._current_level >= 0:
        raise RuntimeError(f"{operation}: forward-mode differentiation is not supported")
    if not torch.is_grad_enabled():
        return
    for name, operand in operands.items():
        if getattr(operand, "requires_grad", False):
            raise RuntimeError(
                f"{operation}: `{name}` requires a gradient, but this operation has none; "
                "call it under torch.no_grad()"
            )


def as_matrix(tensor: Tensor) -> Tensor:
    """[..., n] as [rows, n]; a copy only if the strides allow no view."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def as_rows(tensor: Tensor) -> Tensor:
    """[..., n] in a form that the row quantizers take, whose 3-D strides are free."""
    return tensor if tensor.dim() == 3 else as_matrix(tensor)


def empty_codes(operation: str, like: Tensor, dtype: torch.dtype) -> Tensor:
    choice(operation, "dtype", dtype, CODE_DTYPES)
    return like.new_empty(like.shape, dtype=dtype)


def empty_row_values(like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return like.new_empty((*like.shape[:-1], 1), dtype=dtype)
