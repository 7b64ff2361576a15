"""Turns the progress of each stage into that of the whole search, for the time left."""

from narrowbit._calibration import Progress

# What the stages take, relative to each other, for a small language model on a CPU.
_EXPECTED = (
    ("Calibrating", 35),
    ("Rounding to int4", 80),
    ("Measuring sensitivity", 70),
    ("Trying plan", 30),
    ("Trying plan", 20),
    ("Gating plan", 70),
)
_UNEXPECTED = 20
_UNITS = 100


class Timeline:
    """A `Progress` that reports to another, in one total for all stages. That total may grow."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._ahead = list(_EXPECTED)
        self._stage, self._weight, self._spent = "", 0, 0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._spent += self._weight
            self._stage, self._weight = stage, self._start(stage) if total else 0
        reached = self._spent + self._weight * done / max(total, 1)
        whole = self._spent + self._weight + sum(weight for _, weight in self._ahead)
        self._progress(stage, round(_UNITS * reached), _UNITS * whole)

    def _start(self, stage: str) -> int:
        """Whatever was expected before this stage will not come."""
        for index, (name, weight) in enumerate(self._ahead):
            if stage.startswith(name):
                del self._ahead[: index + 1]
                return weight
        return next((weight for name, weight in _EXPECTED if stage.startswith(name)), _UNEXPECTED)
