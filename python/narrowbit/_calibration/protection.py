"""Activation-aware scaling (Lin et al. 2023): finer steps for the weights that meet large inputs.

An input's size here is what is left of it once the others have made up for its errors.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbit._calibration.compensation import Curvature, searched_scales
from narrowbit._calibration.folds import Fold
from narrowbit._calibration.smoothing import Smoothing, bounded_factors

# A half would be best if a group's range were its mean square, and not its largest weight.
ALPHAS = (0.15, 0.3, 0.5)
_TRIED_OUTPUTS = 256


@dataclass(frozen=True)
class Int4Trial:
    """A layer's float weight, and what is known of its input."""

    weight: Tensor
    curvature: Curvature
    amax: Tensor
    group_size: int


def search_protection(fold: Fold, trials: dict[str, Int4Trial]) -> Smoothing:
    """The alpha, or none, that leaves the fold's consumers the least error together."""
    importances = {name: trial.curvature.importance.cpu() for name, trial in trials.items()}
    energies = {name: _relative_energies(trial.weight) for name, trial in trials.items()}
    ratios = fold.gathered(importances, "sum") / fold.gathered(energies, "sum").clamp_min(1e-12)
    input_range = fold.gathered({name: trial.amax for name, trial in trials.items()}, "amax")
    samples = {name: _some_outputs(trial.weight) for name, trial in trials.items()}

    def relative_error(name: str, factors: Tensor) -> float:
        sample, importance = samples[name], importances[name]
        scaled = sample * factors[:, None], importance / factors.square()
        errors = searched_scales(*scaled, trials[name].group_size)[1]
        return float(errors.sum() / (importance @ sample.square().sum(1)).clamp_min(1e-30))

    def tried(alpha: float | None) -> Smoothing:
        factors = torch.ones_like(ratios)
        if alpha is not None:
            factors = bounded_factors(ratios ** (alpha / 2), input_range, fold.free)
        errors = {name: relative_error(name, factors[own]) for name, own in fold.consumers.items()}
        return Smoothing(alpha, factors, errors)

    return min(map(tried, (None, *ALPHAS)), key=Smoothing.total_error)


def _relative_energies(weight: Tensor) -> Tensor:
    energies = weight.float().square().mean(0)
    return energies / energies.mean().clamp_min(1e-30)


def _some_outputs(weight: Tensor) -> Tensor:
    """Transposed, as the C++ search takes them."""
    return weight[:: max(len(weight) // _TRIED_OUTPUTS, 1)].T.float().cpu().contiguous()
