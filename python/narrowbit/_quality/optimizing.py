"""The commands run a model optimized, so that the gate scores what users will run."""

import logging
from typing import Any

from narrowbit._optimize import is_optimized, optimize_with_report

_log = logging.getLogger("narrowbit")


def optimize_by_default(model: Any) -> None:
    """Nobody asked for it, so blocks that stay as they are deserve no warning."""
    for line in optimize_with_report(model).summary():
        _log.info("%s", line)


def should_optimize(wish: bool | None, given: Any) -> bool:
    """`given` is the caller's own object that the candidate is, which the gate never changes."""
    if given is None:
        return wish is not False
    if wish not in (None, is_optimized(given)):
        state = "not optimized" if wish else "optimized"
        raise ValueError(f"`optimize` is {wish}, but the candidate is an object that is {state}")
    return False
