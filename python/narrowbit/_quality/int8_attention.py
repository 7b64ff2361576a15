"""A model takes 8-bit attention only where it is faster, which at the gate's sizes may be nowhere.

So the gate forces it, or its verdict would say nothing about longer inputs.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator

from torch import nn

from narrowbit._attention import forcing
from narrowbit._attention.models import is_switched
from narrowbit._quality.results import Setting

_log = logging.getLogger("narrowbit")


@contextlib.contextmanager
def forcing_int8_attention(models: Iterable[nn.Module]) -> Iterator[dict[str, Setting]]:
    """Yields settings for the report, which it fills in at the end if a model is switched."""
    settings: dict[str, Setting] = {}
    if not any(map(is_switched, models)):
        yield settings
        return
    with forcing.forced() as outcome:
        yield settings
    settings["int8_attention"] = "forced" if outcome.has_run else f"never ran, as {outcome.refusal}"
    if not outcome.has_run:
        _log.warning("8-bit attention never ran, as %s; the gate scored PyTorch's", outcome.refusal)
