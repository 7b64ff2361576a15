"""Matrix products on 8-bit operands. Weights are [N, K], as in `torch.nn.Linear`."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from narrowbit._library import native
from narrowbit.ops import _core
from narrowbit.ops._arguments import FLOAT_DTYPES, as_matrix, check_tensor, choice
from narrowbit.ops._quantize import dequantize, flatten_like
from narrowbit.ops._statistics import row_sums

Activations = Literal["float", "token", "static", "group"]
_ACTIVATIONS = ("float", "token", "static", "group")  # in the order of the C++ enum
_log = logging.getLogger("narrowbit")


def scaled_matmul(
    a: Tensor,
    a_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    zero_points: Tensor | None = None,
    weight_row_sums: Tensor | None = None,
) -> Tensor:
    """Returns `a @ weight.T + bias` for two int8 or two fp8 operands, with their scales applied.

    `zero_points` belong to an int8 `a`. They need `row_sums(weight)`, which is computed on each
    call unless given.
    """
    check_tensor("scaled_matmul", "a", a)
    check_tensor("scaled_matmul", "weight", weight, 2)
    choice("scaled_matmul", "out_dtype", out_dtype, FLOAT_DTYPES)
    if zero_points is not None:
        zero_points = flatten_like(zero_points, a)
        if weight_row_sums is None and weight.dtype == torch.int8:
            weight_row_sums = row_sums(weight)
    out = a.new_empty((*a.shape[:-1], weight.shape[0]), dtype=out_dtype)
    a_scales = flatten_like(a_scales, a)
    _core.scaled_matmul(
        as_matrix(a), a_scales, zero_points, weight, weight_scales, weight_row_sums, bias, out
    )
    return out


def linear(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activations: Activations = "token",
    input_scale: Tensor | None = None,
) -> Tensor:
    """A linear layer on an int8 or fp8 weight. The result has the input's dtype.

    The input stays float, or is quantized to the weight's format per token, with the static
    `input_scale`, or per group of 128 columns. Gradients pass straight through that step.
    """
    arguments = _linear_arguments(input, weight, weight_scales, bias, activations, input_scale)
    if forward_ad._current_level >= 0:
        raise RuntimeError("linear: forward-mode differentiation is not supported")
    if _core.is_traced():
        return _differentiable_linear(*arguments)
    if _log.isEnabledFor(logging.DEBUG):
        _log_kernel(arguments)
    if torch.is_grad_enabled() and (input.requires_grad or getattr(bias, "requires_grad", False)):
        return _differentiable_linear(*arguments)
    return _run_linear(*arguments)


def linear_kernel(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    activations: Activations = "token",
    input_scale: Tensor | None = None,
) -> str:
    """Names the kernel that `linear` would run for these arguments."""
    return _kernel_name(
        _linear_arguments(input, weight, weight_scales, bias, activations, input_scale)
    )


def _linear_arguments(
    input: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    activations: Activations,
    input_scale: Tensor | None,
) -> tuple[Any, ...]:
    check_tensor("linear", "input", input)
    check_tensor("linear", "weight", weight, 2)
    mode = choice("linear", "activations", activations, _ACTIVATIONS)
    return input, weight, weight_scales, bias, mode, input_scale


def _linear_operands(input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    out = input.new_empty((*input.shape[:-1], weight.shape[0]))
    return input if input.is_contiguous() else as_matrix(input), out


def _run_linear(input: Tensor, weight: Tensor, *layer: object) -> Tensor:
    rows, out = _linear_operands(input, weight)
    _core.linear(rows, weight, *layer, out)
    return out


def _kernel_name(arguments: tuple[Any, ...]) -> str:
    rows, out = _linear_operands(*arguments[:2])
    name = native.linear_kernel(False, rows, *arguments[1:], out)
    return "unknown for these tensor types" if name is NotImplemented else str(name)


def _log_kernel(arguments: tuple[Any, ...]) -> None:
    input, weight = arguments[:2]
    _log.debug("linear %s x %s: %s", list(input.shape), list(weight.shape), _kernel_name(arguments))


def _fake_linear(input: Tensor, weight: Tensor, *layer: object) -> Tensor:
    _core.check_one_device("linear", input, weight, *layer)
    return _linear_operands(input, weight)[1]


def _keep_codes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, scales = ctx.saved_tensors
    needed = ctx.needs_input_grad
    input_grad = grad @ dequantize(weight, scales, grad.dtype) if needed[0] else None
    bias_grad = as_matrix(grad).sum(0) if needed[3] else None
    return input_grad, None, None, bias_grad, None, None


# An op that returns its result can carry a gradient formula into compiled and exported graphs.
_NAME = "differentiable_linear"
_core.LIBRARY.define(f"{_NAME}({_core.LINEAR_PARAMETERS}) -> Tensor")
for _key in ("CPU", "CUDA"):
    _core.LIBRARY.impl(_NAME, _run_linear, _key)
torch.library.register_fake(f"narrowbit::{_NAME}", _fake_linear, lib=_core.LIBRARY)
torch.library.register_autograd(
    f"narrowbit::{_NAME}", _linear_backward, setup_context=_keep_codes, lib=_core.LIBRARY
)
_differentiable_linear: Callable[..., Tensor] = getattr(torch.ops.narrowbit, _NAME).default
