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


def search_smoothing(
    fold: Fold, trials: dict[str, LayerTrial], schemes: dict[str, Scheme]
) -> Smoothing:
    """The alpha, or none, that gives the fold's consumers the least output error together."""
    input_range, weight_range = torch.zeros((2, len(fold.free)), dtype=torch.float32, device="cpu")
    for name, columns in fold.consumers.items():
        trial = trials[name]
        input_range.scatter_reduce_(0, columns, trial.amax.cpu(), "amax")
        weight_range.scatter_reduce_(0, columns, ops.column_amax(trial.weight).cpu(), "amax")

    def tried(alpha: float | None) -> Smoothing:
        factors = _factors(input_range, weight_range, fold.free, alpha)
        errors = {
            name: trials[name].error(schemes[name], factors[columns])
            for name, columns in fold.consumers.items()
        }
        return Smoothing(alpha, factors, errors)

    return min(map(tried, (None, *ALPHAS)), key=lambda smoothing: sum(smoothing.errors.values()))


def _factors(
    input_range: Tensor, weight_range: Tensor, free: Tensor, alpha: float | None
) -> Tensor:
    live = free & (input_range > 0)
    if alpha is None or not live.any():
        return torch.ones_like(input_range)
    factors = input_range**alpha / weight_range.clamp_min(1e-12) ** (1 - alpha)
    factors = (factors / factors[live].median()).clamp(_MIN_FACTOR, _MAX_FACTOR)
    # No activation grows past the largest there was, so fp16 cannot overflow.
    return torch.where(live, torch.maximum(factors, input_range / input_range.max()), 1.0)
