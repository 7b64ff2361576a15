"""Keeps rendered outputs on disk: one long clip is a gigabyte."""

from collections import Counter
from pathlib import Path

import numpy as np

from narrowbit._quality.visual.frames import Frames


class Shelf:
    """Each run's outputs, in the order in which they came."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._counts: Counter[str] = Counter()

    def put(self, run: str, frames: Frames) -> None:
        np.save(self._folder / f"{run}-{self._counts[run]}.npy", frames)
        self._counts[run] += 1

    def get(self, run: str, index: int) -> Frames:
        return np.asarray(np.load(self._folder / f"{run}-{index}.npy"))

    def __contains__(self, run: str) -> bool:
        return run in self._counts
