"""The linear layer on a 4-bit weight."""

from typing import Any

import torch
from torch import Tensor

from narrowbit._library import native
from narrowbit.ops import _core
from narrowbit.ops._arguments import FLOAT_DTYPES, as_matrix, check_tensor
from narrowbit.ops._differentiable import UNKNOWN_KERNEL, define_linear, linear_operands
from narrowbit.ops._four_bit import FourBitTensor, core_fields

# Up to here the fused kernel always wins, and asking would only cost time.
_FEW_ROWS = 16


def linear_4bit(input: Tensor, weight: FourBitTensor, bias: Tensor | None = None) -> Tensor:
    """Returns `input @ weight.T + bias` in the input's dtype. Gradients reach input and bias.

    With many rows on a GPU, and in the backward pass, a float weight exists during the call.
    """
    return _linear(input, bias, *_weight_fields(input, weight))


def linear_4bit_kernel(input: Tensor, weight: FourBitTensor) -> str:
    """Names the kernel that `linear_4bit` would run for these arguments."""
    return _kernel_name(input, None, *_weight_fields(input, weight))


def _weight_fields(input: Tensor, weight: FourBitTensor) -> tuple[Any, ...]:
    check_tensor("linear_4bit", "input", input)
    fields = core_fields("linear_4bit", weight)
    if len(weight.shape) != 2:
        raise ValueError(f"linear_4bit: `shape` is {list(weight.shape)}, but needs 2 sizes")
    return fields


def _decode(*arguments: Any) -> Tensor:
    *weight, dtype = arguments
    out: Tensor = weight[4].new_empty(weight[:2], dtype=dtype)  # beside the codes
    _core.dequantize_4bit(*weight, out)
    return out


def _dequantizes(rows: Tensor, bias: Tensor | None, weight: tuple[Any, ...], out: Tensor) -> bool:
    if not out.is_cuda or out.numel() <= _FEW_ROWS * weight[0] or not _torch_takes(bias, out):
        return False
    return native.dequantizing_is_faster(False, rows, *weight, out) is True  # or NotImplemented


def _torch_takes(bias: Tensor | None, out: Tensor) -> bool:
    """False for a bias that the core has to refuse, and PyTorch might broadcast."""
    return bias is None or (
        isinstance(bias, Tensor)
        and bias.shape == out.shape[-1:]
        and bias.dtype in FLOAT_DTYPES
        and bias.device == out.device
    )


def _run(input: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    rows, out = linear_operands(input, weight[0])
    if not _dequantizes(rows, bias, weight, out):
        _core.linear_4bit(rows, bias, *weight, out)
        return out
    # Autocast leaves calls with `out=` alone.
    decoded = _decode(*weight, input.dtype).t()
    if bias is None:
        torch.mm(as_matrix(rows), decoded, out=as_matrix(out))
    else:
        torch.addmm(bias.to(input.dtype), as_matrix(rows), decoded, out=as_matrix(out))
    return out


def _kernel_name(input: Tensor, bias: Tensor | None, *weight: Any) -> str:
    rows, out = linear_operands(input, weight[0])
    kernel = native.linear_4bit_kernel(False, rows, *weight, out)
    if kernel is NotImplemented:
        return UNKNOWN_KERNEL
    name, dequantizes = kernel
    return "dequantize_4bit, then PyTorch's matmul" if dequantizes else str(name)


_linear = define_linear(
    "linear_4bit",
    _core.LINEAR_4BIT_PARAMETERS,
    weight=slice(2, None),
    weight_shape=lambda *weight: weight[:2],
    decode=_decode,
    run=_run,
    kernel_name=_kernel_name,
)
