"""The commands run a model optimized, so that the gate scores what users will run."""

import logging
from typing import Any

from narrowbit._diffusion import denoisers, is_pipeline
from narrowbit._nn.census import scheme_name
from narrowbit._optimize import is_optimized, optimize_with_report

_log = logging.getLogger("narrowbit")


def optimize_by_default(model: Any) -> None:
    """Nobody asked for it, so blocks that stay as they are deserve no warning."""
    for line in optimize_with_report(model).summary():
        _log.info("%s", line)


def checked_wish(wish: bool | None, given: Any) -> bool | None:
    """`given` is the caller's own object that the candidate is, which the gate never changes."""
    if given is None:
        return wish
    if wish not in (None, is_optimized(given)):
        state = "not optimized" if wish else "optimized"
        raise ValueError(f"`optimize` is {wish}, but the candidate is an object that is {state}")
    return False


def optimize_candidate(candidate: Any, wish: bool | None) -> None:
    """A float one only on request, so that a float model against itself scores exactly 0."""
    if wish is None:
        models = denoisers(candidate).values() if is_pipeline(candidate) else [candidate]
        wish = any(map(scheme_name, models))
    if wish:
        optimize_by_default(candidate)
