"""Searches for the smallest or fastest mix of schemes that meets a limit on quality."""

from narrowbit._tune.entry import tune
from narrowbit._tune.tuning import UnmetLimitError

__all__ = ["UnmetLimitError", "tune"]
