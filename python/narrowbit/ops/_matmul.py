"""Matrix products on 8-bit operands. Weights are [N, K], as in `torch.nn.Linear`."""

from typing import Any, Literal

import torch
from torch import Tensor

from narrowbit._library import native
from narrowbit.ops import _core
from narrowbit.ops._arguments import FLOAT_DTYPES, as_matrix, check_tensor, choice, refuse_gradients
from narrowbit.ops._differentiable import UNKNOWN_KERNEL, define_linear, linear_operands
from narrowbit.ops._quantize import dequantize, flatten_like
from narrowbit.ops._statistics import row_sums

Activations = Literal["float", "token", "static", "group"]
_ACTIVATIONS = ("float", "token", "static", "group")  # in the order of the C++ enum


def scaled_matmul(
    a: Tensor,
    a_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    zero_points: Tensor | None = None,
    weight_row_sums: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Returns `a @ weight.T + bias` for two int8 or two fp8 operands, with their scales applied.

    `zero_points` belong to an int8 `a`. They need `row_sums(weight)`, which is computed on each
    call unless given. With a `residual` the result is `add_gated(residual, product, gate)`.
    `out_dtype` is by default the residual's, or bf16.
    """
    check_tensor("scaled_matmul", "a", a)
    check_tensor("scaled_matmul", "weight", weight, 2)
    if residual is not None:
        check_tensor("scaled_matmul", "residual", residual)
        refuse_gradients("scaled_matmul", residual=residual, gate=gate)
    out_dtype = out_dtype or (torch.bfloat16 if residual is None else residual.dtype)
    choice("scaled_matmul", "out_dtype", out_dtype, FLOAT_DTYPES)
    if zero_points is not None:
        zero_points = flatten_like(zero_points, a)
        if weight_row_sums is None and weight.dtype == torch.int8:
            weight_row_sums = row_sums(weight)
    out = a.new_empty((*a.shape[:-1], weight.shape[0]), dtype=out_dtype)
    a_scales = flatten_like(a_scales, a)
    operands = as_matrix(a), a_scales, zero_points, weight, weight_scales, weight_row_sums
    _core.scaled_matmul(*operands, bias, residual, gate, out)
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
    return _linear(*_linear_arguments(input, weight, weight_scales, bias, activations, input_scale))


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
        *_linear_arguments(input, weight, weight_scales, bias, activations, input_scale)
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


def _run_linear(input: Tensor, weight: Tensor, *layer: object) -> Tensor:
    rows, out = linear_operands(input, weight.shape[0])
    _core.linear(rows, weight, *layer, out)
    return out


def _kernel_name(input: Tensor, weight: Tensor, *layer: object) -> str:
    rows, out = linear_operands(input, weight.shape[0])
    name = native.linear_kernel(False, rows, weight, *layer, out)
    return UNKNOWN_KERNEL if name is NotImplemented else str(name)


_linear = define_linear(
    "linear",
    _core.LINEAR_PARAMETERS,
    weight=slice(1, 3),
    weight_shape=lambda codes, scales: codes.shape,
    decode=dequantize,
    run=_run_linear,
    kernel_name=_kernel_name,
)
