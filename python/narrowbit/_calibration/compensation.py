"""GPTQ (Frantar et al. 2023): each input's weights make up for the rounding errors before them.

With the inputs' second moments written as `L^T D L`, for a unit lower triangular `L`, the output
error is the sum of `D[j] * (L @ errors)[j] ** 2`. Rounding input j towards `(L @ errors)[j] = 0`
leaves only its own step's error, and needs no inverse. That is the form of Chee et al. 2023.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from narrowbit._calibration.moments import Moments
from narrowbit._calibration.recipe import Rounded
from narrowbit.ops import _core

# Inputs that the C++ loop takes at once. A matrix product hands their errors on to the rest.
_BLOCK = 64
# Few rows show correlations that other data lacks, so each input's energy is raised by this much
# times sqrt(inputs / rows). On SmolLM2, that gave 13% less KL than a hundredth did.
_DAMPING = 0.5
_LEAST_DAMPING = 0.01  # which keeps fp32 enough to factorise
# Of the median energy. A channel that calibration found quiet may be loud on other data.
_LEAST_ENERGY = 0.01


@dataclass(frozen=True)
class Curvature:
    order: Tensor  # of rounding: the largest inputs first, while many others can make up for them
    feedback: Tensor  # L, in that order
    importance: Tensor  # D, in the inputs' own order: what is left of an error after compensation

    @classmethod
    def of(cls, moments: Moments) -> Self | None:
        """None if the moments tell nothing."""
        energies = moments.products.diagonal()
        if not (energies.any() and energies.isfinite().all()):
            return None
        typical = energies[energies > 0].median()
        order = energies.argsort(descending=True, stable=True)
        backwards = order.flip(0)
        sizes = (energies + _LEAST_ENERGY * typical)[backwards].sqrt()
        correlations = moments.products[backwards][:, backwards] / sizes / sizes[:, None]
        damping = max(_DAMPING * math.sqrt(len(order) / moments.rows), _LEAST_DAMPING)
        correlations.fill_diagonal_(1 + damping)
        factor = torch.linalg.cholesky(correlations, upper=True) * sizes
        pivots = factor.diagonal()
        importance = torch.empty_like(energies).index_put_((backwards,), pivots.square() / typical)
        return cls(order, (factor / pivots[:, None]).flip(0, 1), importance)

    @classmethod
    def flat(cls, inputs: int, device: torch.device) -> Self:
        """For a layer without moments: every weight rounds to its nearest code."""
        feedback = torch.eye(inputs, dtype=torch.float32, device=device)
        return cls(torch.arange(inputs, device=device), feedback, feedback.diagonal().clone())


def searched_scales(columns: Tensor, importance: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """The scales [groups, outputs] of a transposed fp32 weight on the CPU, and their errors."""
    scales, errors = columns.new_empty((2, len(columns) // group_size, columns.shape[1]))
    _core.search_int4_scales(columns, importance.cpu(), scales, errors)
    return scales, errors


def round_weight(weight: Tensor, factors: Tensor, curvature: Curvature, group_size: int) -> Rounded:
    """Rounds `weight * factors`, for a layer whose input is divided by `factors`."""
    device, factors, order = curvature.feedback.device, factors.cpu(), curvature.order.cpu()
    columns = weight.T.float().contiguous().cpu()
    importance = curvature.importance.cpu() / factors.square()
    scales, _ = searched_scales(columns * factors[:, None], importance, group_size)
    codes = torch.empty_like(columns, dtype=torch.int8)
    carried = torch.zeros_like(columns, device=device)
    for start in range(0, len(order), _BLOCK):
        block, rest = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        inputs = order[block]
        # The moments are of the undivided input, so the factors go into the steps.
        steps = scales[inputs // group_size] / factors[inputs, None]
        feedback = curvature.feedback[block, block].cpu().contiguous()
        errors, own = carried[block].cpu(), torch.empty_like(steps, dtype=torch.int8)
        _core.round_int4_compensating(columns[inputs], steps, feedback, errors, own)
        codes[inputs] = own
        carried[rest].addmm_(curvature.feedback[rest, block], errors.to(device))
    return Rounded(_packed(codes.T), scales.T.contiguous())


def _packed(codes: Tensor) -> Tensor:
    nibbles = (codes + 8).to(torch.uint8)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)
