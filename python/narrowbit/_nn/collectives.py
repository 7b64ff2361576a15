"""The exchanges between processes that a sharded layer makes, with their gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class GatherFeatures(torch.autograd.Function):
    """Joins each process's equal share of the last dimension. All go on with the same tensor."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        ctx.group = group
        shares = share.new_empty((group.size(), *share.shape))
        dist.all_gather([*shares], share.contiguous(), group=group)
        return shares.movedim(0, -2).flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.chunk(ctx.group.size(), -1)[ctx.group.rank()], None


class SumGradients(torch.autograd.Function):
    """Marks an input from which each process computes other outputs."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None
