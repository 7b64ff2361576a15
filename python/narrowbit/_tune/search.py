"""Moves along the frontier, guided by measurements, to the cheapest plan within a limit.

A score is the limited metric on a scale where the float model has 0. It is taken to grow as a
power of the estimated harm, which each measurement corrects.
"""

import math
from collections.abc import Callable

from narrowbit._tune.frontier import Frontier

# Shares of the limit. Other data scores differently, so the search leaves some room.
_AIM, _LOWEST, _HIGHEST = 0.95, 0.88, 0.98
_MOST_TRIALS = 5
_POWERS = (0.4, 1.5)
_BIGGEST_STEP, _BLIND_STEP = 30, 8  # as factors of the harm


def search(
    frontier: Frontier, limit: float, first_harm: float | None, score: Callable[[int], float]
) -> int:
    """The index of the plan to gate. `first_harm` is a guess at the harm that the limit allows."""
    index = (
        len(frontier) // 2 if first_harm is None else frontier.cheapest_within(_AIM * first_harm)
    )
    failed, passed = -1, len(frontier)
    scores: dict[int, float] = {}
    while len(scores) < _MOST_TRIALS and failed + 1 < passed:
        index = min(max(index, failed + 1), passed - 1)
        scores[index] = score(index)
        if not scores[index] <= _HIGHEST * limit:
            failed = index
        else:
            passed = index
            if scores[index] >= _LOWEST * limit:
                break
        index = _predicted(frontier, scores, _AIM * limit)
    if passed < len(frontier):
        return passed
    return min(max(index, failed + 1), len(frontier) - 1)


def tightened(frontier: Frontier, limit: float, failures: dict[int, float]) -> int:
    """The plan to gate after those that failed. It aims lower each time, to end soon."""
    aim = limit * _AIM ** (2 ** (len(failures) - 1))
    return max(_predicted(frontier, failures, aim), max(failures) + 1)


def _predicted(frontier: Frontier, scores: dict[int, float], aim: float) -> int:
    """From the last two measurements."""
    points = [(frontier.harms[index], scores[index]) for index in list(scores)[-2:]]
    harm, score = points[-1]
    if not score > 0:  # NaN, or a perplexity below the float model's
        return frontier.cheapest_within(
            harm / _BLIND_STEP if math.isnan(score) else harm * _BLIND_STEP
        )
    power = 1.0
    if all(0 < value < math.inf for point in points for value in point) and points[0][0] != harm:
        power = math.log(points[0][1] / score) / math.log(points[0][0] / harm)
        power = min(max(power, _POWERS[0]), _POWERS[1])
    factor = min(aim / score, _BIGGEST_STEP) ** (1 / power)
    return frontier.cheapest_within(harm * min(max(factor, 1 / _BIGGEST_STEP), _BIGGEST_STEP))
