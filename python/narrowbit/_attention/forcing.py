"""Makes switched modules take 8 bits even where that is slower, and notes whether they did."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

_VARIABLE = "NARROWBIT_ATTENTION_PATH"


@dataclass(eq=False)
class Outcome:
    has_run: bool = False
    refusal: str = "the model never called it"  # the last reason to use PyTorch's


class _Thread(threading.local):
    """Not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []


_thread = _Thread()


@contextlib.contextmanager
def forced() -> Iterator[Outcome]:
    """Only in the calling thread, as others may be serving models meanwhile."""
    _thread.outcomes.append(outcome := Outcome())
    try:
        yield outcome
    finally:
        _thread.outcomes.remove(outcome)


def is_forced() -> bool:
    path = os.environ.get(_VARIABLE)
    if path and path != "int8":
        raise ValueError(f"{_VARIABLE} is {path!r}, but needs to be int8 or unset")
    return bool(path) or len(_thread.outcomes) > 0


def note_run() -> None:
    for outcome in _thread.outcomes:
        outcome.has_run = True


def note_refusal(reason: str) -> None:
    for outcome in _thread.outcomes:
        outcome.refusal = reason
