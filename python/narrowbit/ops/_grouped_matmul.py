"""The product of a mixture-of-experts layer, in which each row chooses its weight."""

from typing import Any

import torch
from torch import Tensor

from narrowbit._library import native
from narrowbit.ops import _core
from narrowbit.ops._arguments import (
    BLOCK_SIZE,
    FLOAT_DTYPES,
    as_matrix,
    ceil_div,
    check_tensor,
    check_type,
    choice,
)
from narrowbit.ops._differentiable import UNKNOWN_KERNEL
from narrowbit.ops._quantize import flatten_like


def grouped_matmul(
    a: Tensor,
    a_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    expert_ids: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns `a[token] @ weight[id].T + bias[id]` for each of `expert_ids`, as [*ids.shape, N].

    `a` is [..., K]: codes of the weight's dtype, or floats with `a_scales` None. `expert_ids` is
    [...] or [..., routes]; one outside [0, E) gives zeros. `weight` is int8 or fp8 [E, N, K], with
    scales [E, N, 1], [E, 1, 1] or [E, ceil(N / 128), ceil(K / 128)]. The result has `out_dtype`,
    or else that of a float `a`, or else bf16. It carries no gradient.
    """
    arguments = _arguments(a, a_scales, weight, weight_scales, expert_ids, bias, out_dtype)
    _core.grouped_matmul(*arguments)
    out: Tensor = arguments[-1]
    return out


def grouped_matmul_kernel(
    a: Tensor,
    a_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    expert_ids: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> str:
    """Names the kernel that `grouped_matmul` would run for these arguments."""
    arguments = _arguments(a, a_scales, weight, weight_scales, expert_ids, bias, out_dtype)
    name = native.grouped_matmul_kernel(False, *arguments)
    return UNKNOWN_KERNEL if name is NotImplemented else str(name)


def _arguments(
    a: Tensor,
    a_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor,
    expert_ids: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Any, ...]:
    check_tensor("grouped_matmul", "a", a)
    check_tensor("grouped_matmul", "weight", weight, 3)
    check_tensor("grouped_matmul", "weight_scales", weight_scales, 3)
    if out_dtype is None:
        out_dtype = a.dtype if a.dtype in FLOAT_DTYPES else torch.bfloat16
    choice("grouped_matmul", "out_dtype", out_dtype, FLOAT_DTYPES)
    rows = as_matrix(a)
    ids = _routes(expert_ids, a, rows.shape[0])
    return (
        rows,
        None if a_scales is None else flatten_like(a_scales, a),
        ids,
        _stacked(weight),
        _stacked(_whole_scales(weight_scales, weight)),
        bias.contiguous() if isinstance(bias, Tensor) else bias,
        a.new_empty((*expert_ids.shape, weight.shape[1]), dtype=out_dtype),
    )


def _routes(expert_ids: Tensor, a: Tensor, tokens: int) -> Tensor:
    """The ids as a contiguous [tokens, routes]."""
    check_type("grouped_matmul", "expert_ids", expert_ids)
    leading = a.shape[:-1]
    if expert_ids.shape == leading:
        return expert_ids.contiguous().view(tokens, 1)
    if expert_ids.dim() != a.dim() or expert_ids.shape[:-1] != leading:
        raise ValueError(
            f"grouped_matmul: `expert_ids` has shape {list(expert_ids.shape)}, "
            f"but needs {list(leading)} as `a` has, or one more size for the routes"
        )
    return as_matrix(expert_ids).contiguous()


def _whole_scales(scales: Tensor, weight: Tensor) -> Tensor:
    """Gives each channel its own scales where the core cannot share them as they are shared."""
    experts, channels, depth = weight.shape
    if scales.shape[1] == channels:
        return scales
    if scales.shape == (experts, ceil_div(channels, BLOCK_SIZE), ceil_div(depth, BLOCK_SIZE)):
        if channels % BLOCK_SIZE == 0:
            return scales
        return scales[:, torch.arange(channels, device=scales.device) // BLOCK_SIZE]
    return scales.expand(-1, channels, -1) if scales.shape == (experts, 1, 1) else scales


def _stacked(tensor: Tensor) -> Tensor:
    """A copy only if the strides do not let one expert's rows follow another's."""
    return tensor if tensor.is_contiguous() else as_matrix(tensor).view(tensor.shape)
