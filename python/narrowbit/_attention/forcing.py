"""Makes switched modules take 8 bits even where that is slower, and notes whether they did."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

_VARIABLE = "NARROWBIT_ATTENTION_PATH"


@dataclass
class Outcome:
    has_run: bool = False
    refusal: str = "the model never called it"  # the last reason to use PyTorch's


class _State(threading.local):  # torch.compile cannot trace a ContextVar
    def __init__(self) -> None:
        self.outcome: Outcome | None = None  # on the class, torch.compile would miss a change


_state = _State()


@contextlib.contextmanager
def forced() -> Iterator[Outcome]:
    previous, _state.outcome = _state.outcome, Outcome()
    try:
        yield _state.outcome
    finally:
        _state.outcome = previous


def is_forced() -> bool:
    path = os.environ.get(_VARIABLE)
    if path and path != "int8":
        raise ValueError(f"{_VARIABLE} is {path!r}, but needs to be int8 or unset")
    return bool(path) or _state.outcome is not None


def note_run() -> None:
    if _state.outcome is not None:
        _state.outcome.has_run = True


def note_refusal(reason: str) -> None:
    if _state.outcome is not None:
        _state.outcome.refusal = reason
