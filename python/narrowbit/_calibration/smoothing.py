"""SmoothQuant (Xiao et al. 2023): moves range from activations to weights, channel by channel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from narrowbit import ops
from narrowbit._calibration.folds import Fold
from narrowbit._calibration.layer_error import LayerTrial
from narrowbit._nn import Scheme

ALPHAS = (0.35, 0.5, 0.65, 0.8, 0.95)
# Relative to the median factor. A channel that calibration found quiet may be loud on other text,
# so none is amplified much.
_MIN_FACTOR = 1 / 16
_MAX_FACTOR = 1024


@dataclass(frozen=True)
class Smoothing:
    alpha: float | None  # None where no smoothing was best
    factors: Tensor  # for each channel of the fold's source
    errors: dict[str, float]  # of each consumer

    def total_error(self) -> float:
        return sum(self.errors.values())


def search_smoothing(
    fold: Fold, trials: dict[str, LayerTrial], schemes: dict[str, Scheme]
) -> Smoothing:
    """The alpha, or none, that gives the fold's consumers the least output error together."""
    input_range = fold.gathered({name: trial.amax for name, trial in trials.items()}, "amax")
    ranges = {name: ops.column_amax(trial.weight) for name, trial in trials.items()}
    weight_range = fold.gathered(ranges, "amax").clamp_min(1e-12)

    def tried(alpha: float | None) -> Smoothing:
        factors = torch.ones_like(input_range)
        if alpha is not None:
            strengths = input_range**alpha / weight_range ** (1 - alpha)
            factors = bounded_factors(strengths, input_range, fold.free)
        errors = {
            name: trials[name].error(schemes[name], factors[columns])
            for name, columns in fold.consumers.items()
        }
        return Smoothing(alpha, factors, errors)

    return min(map(tried, (None, *ALPHAS)), key=Smoothing.total_error)


def bounded_factors(strengths: Tensor, input_range: Tensor, free: Tensor) -> Tensor:
    live = free & (input_range > 0)
    if not live.any():
        return torch.ones_like(input_range)
    factors = (strengths / strengths[live].median()).clamp(_MIN_FACTOR, _MAX_FACTOR)
    # No activation grows past the largest there was, so fp16 cannot overflow.
    return torch.where(live, torch.maximum(factors, input_range / input_range.max()), 1.0)
