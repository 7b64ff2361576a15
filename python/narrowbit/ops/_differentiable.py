"""What the linear layers on 8-bit and 4-bit weights share: outputs, logging and gradients."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from narrowbit.ops import _core
from narrowbit.ops._arguments import as_matrix

UNKNOWN_KERNEL = "unknown for these tensor types"
_log = logging.getLogger("narrowbit")


def linear_operands(input: Tensor, out_features: int) -> tuple[Tensor, Tensor]:
    """The input in a form that the core takes, and an empty output."""
    out = input.new_empty((*input.shape[:-1], out_features))
    return input if input.is_contiguous() else as_matrix(input), out


def define_linear(
    name: str,
    parameters: str,
    *,
    weight: slice,
    weight_shape: Callable[..., tuple[int, ...]],
    decode: Callable[..., Tensor],
    run: Callable[..., Tensor],
    kernel_name: Callable[..., str],
) -> Callable[..., Tensor]:
    """Returns `run` with gradients for its input, which comes first, and for its bias.

    `weight` picks the arguments that make up the weight, which are all that the backward pass
    keeps. `weight_shape` takes those, and `decode` takes them and a dtype.
    """
    bias_index = parameters.split(", ").index("Tensor? bias")

    def fake(*arguments: Any) -> Tensor:
        _core.check_one_device(name, *arguments)
        return linear_operands(arguments[0], weight_shape(*arguments[weight])[0])[1]

    def keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs[weight]))
        ctx.options = [None if isinstance(x, Tensor) else x for x in inputs[weight]]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
            kept = (option if tensor is None else tensor for tensor, option in pairs)
            grads[0] = grad @ decode(*kept, grad.dtype)
        if ctx.needs_input_grad[bias_index]:
            grads[bias_index] = as_matrix(grad).sum(0)
        return tuple(grads)

    # An op that returns its result can carry a gradient formula into compiled and exported graphs.
    op_name = f"differentiable_{name}"
    _core.LIBRARY.define(f"{op_name}({parameters}) -> Tensor")
    for key in ("CPU", "CUDA"):
        _core.LIBRARY.impl(op_name, run, key)
    torch.library.register_fake(f"narrowbit::{op_name}", fake, lib=_core.LIBRARY)
    torch.library.register_autograd(
        f"narrowbit::{op_name}", backward, setup_context=keep_weight, lib=_core.LIBRARY
    )
    op: Callable[..., Tensor] = getattr(torch.ops.narrowbit, op_name).default

    def call(*arguments: Any) -> Tensor:
        if forward_ad._current_level >= 0:
            raise RuntimeError(f"{name}: forward-mode differentiation is not supported")
        if _core.is_traced():
            return op(*arguments)
        input = arguments[0]
        if _log.isEnabledFor(logging.DEBUG):
            shapes = list(input.shape), list(weight_shape(*arguments[weight]))
            _log.debug("%s %s x %s: %s", name, *shapes, kernel_name(*arguments))
        if torch.is_grad_enabled() and (
            input.requires_grad or getattr(arguments[bias_index], "requires_grad", False)
        ):
            return op(*arguments)
        return run(*arguments)

    return call
