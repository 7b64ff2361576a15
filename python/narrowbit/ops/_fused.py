"""The passes between a transformer's matrix products, each in one kernel."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from narrowbit.ops import _core
from narrowbit.ops._arguments import FLOAT_DTYPES, as_matrix, check_tensor, choice, refuse_gradients
from narrowbit.ops._quantize import flatten_like

_NORMS = ("rms", "layer")
_ACTIVATIONS = ("silu", "gelu_tanh")
_CODES = (torch.int8, torch.float8_e4m3fn)


class Tokens(NamedTuple):
    """Floats and None, or codes and their fp32 scales [..., 1]."""

    values: Tensor
    scales: Tensor | None = None


def empty_tokens(
    operation: str, like: Tensor, shape: tuple[int, ...], quantize: torch.dtype | None
) -> Tokens:
    if quantize is None:
        return Tokens(like.new_empty(shape))
    choice(operation, "quantize", quantize, _CODES)
    scales = like.new_empty((*shape[:-1], 1), dtype=torch.float32)
    return Tokens(like.new_empty(shape, dtype=quantize), scales)


def add_gated(input: Tensor, branch: Tensor, gate: Tensor | None = None) -> Tensor:
    """`input + gate * branch`, rounded once. `gate` broadcasts over batch and tokens."""
    check_tensor("add_gated", "input", input)
    refuse_gradients("add_gated", input=input, branch=branch, gate=gate)
    total = input.new_empty(input.shape)
    _core.add_gated(input, branch, gate, total)
    return total


def normalize(
    input: Tensor,
    kind: Literal["rms", "layer"],
    eps: float,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    quantize: torch.dtype | None = None,
) -> tuple[Tensor, Tokens]:
    """Returns x and `(norm(x) * weight + bias) * (1 + scale) + shift`.

    x is `add_gated(input, branch, gate)`, or without a branch `input` itself.
    """
    check_tensor("normalize", "input", input)
    refuse_gradients("normalize", input=input, branch=branch, gate=gate)
    refuse_gradients("normalize", weight=weight, bias=bias, scale=scale, shift=shift)
    centres = bool(choice("normalize", "kind", kind, _NORMS))
    total = None if branch is None else input.new_empty(input.shape)
    out = empty_tokens("normalize", input, input.shape, quantize)
    _core.normalize(input, centres, eps, weight, bias, scale, shift, branch, gate, total, *out)
    return input if total is None else total, out


def activate(
    input: Tensor,
    kind: Literal["silu", "gelu_tanh"],
    *,
    times: Tensor | None = None,
    prefix: Tensor | None = None,
    quantize: torch.dtype | None = None,
) -> Tokens:
    """`activation(input) * times`, after `prefix` along the last dimension."""
    check_tensor("activate", "input", input)
    refuse_gradients("activate", input=input, times=times, prefix=prefix)
    is_gelu = bool(choice("activate", "kind", kind, _ACTIVATIONS))
    shape: tuple[int, ...] = input.shape
    if prefix is not None:
        check_tensor("activate", "prefix", prefix)
        shape = (*shape[:-1], prefix.shape[-1] + shape[-1])
    out = empty_tokens("activate", input, shape, quantize)
    _core.activate(input, is_gelu, times, prefix, *out)
    return out


def gated_matmul(
    a: Tensor,
    a_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    kind: Literal["silu", "gelu_tanh"] = "silu",
    out_dtype: torch.dtype = torch.bfloat16,
    quantize: torch.dtype | None = None,
) -> Tokens:
    """`activate(gates, kind, times=factors)` of the two halves of `scaled_matmul`'s result."""
    check_tensor("gated_matmul", "a", a)
    if a.dim() > 3:
        raise ValueError(
            f"gated_matmul: `a` has shape {list(a.shape)}, but needs 1 to 3 dimensions"
        )
    check_tensor("gated_matmul", "weight", weight, 2)
    refuse_gradients("gated_matmul", a_scales=a_scales, weight_scales=weight_scales, bias=bias)
    is_gelu = bool(choice("gated_matmul", "kind", kind, _ACTIVATIONS))
    choice("gated_matmul", "out_dtype", out_dtype, FLOAT_DTYPES)
    rows, width = as_matrix(a), weight.shape[0]
    scratch = a.new_empty((rows.shape[0], width), dtype=out_dtype)
    out = empty_tokens("gated_matmul", scratch, (*a.shape[:-1], width // 2), quantize)
    operands = rows, flatten_like(a_scales, a), weight, weight_scales, bias
    _core.gated_matmul(*operands, is_gelu, scratch, *out)
    return out
