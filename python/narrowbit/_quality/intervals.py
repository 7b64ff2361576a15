"""Confidence intervals from resampling whole windows, pictures or clips."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
SEED = 0
_Z = NormalDist().inv_cdf(0.975)


def mean_interval(values: ArrayLike) -> tuple[float, float] | None:
    """A 95% bootstrap interval for the mean of independent `values`, the same on every call.

    There is none for a single value, or where one is not finite.
    """
    data = np.asarray(values, dtype=np.float64).ravel()
    count = len(data)
    if count < 2 or not np.isfinite(data).all():
        return None
    generator = np.random.default_rng(SEED)
    step = max(2**20 // count, 1)  # resamples held at once
    means = [
        data[generator.integers(count, size=(min(step, RESAMPLES - done), count))].mean(axis=1)
        for done in range(0, RESAMPLES, step)
    ]
    tail = _tail(count)
    low, high = np.quantile(np.concatenate(means), [tail, 1 - tail])
    return float(low), float(high)


def _tail(count: int) -> float:
    """Plain 2.5% tails are too narrow for few values, so widen them as Student's t does."""
    freedom = count - 1
    t = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return NormalDist().cdf(-t * math.sqrt(count / freedom))
