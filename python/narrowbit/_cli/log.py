"""narrowbit's log and warnings, as lines on standard error."""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_LOG_LEVELS = ("debug", "info", "warning", "error")
_WARNING_MODULES = ("warnings", "_py_warnings")  # the second since Python 3.14
_log = logging.getLogger("narrowbit")


def one_line(text: str) -> str:
    return " ".join(map(str.strip, text.splitlines()))


def _each_warning_once() -> Callable[[logging.LogRecord], bool]:
    """A command may load a model twice, at first without its weights."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_repeated = record.getMessage() in seen
        seen.add(record.getMessage())
        return not is_repeated

    return is_new


@contextlib.contextmanager
def own_warnings_as_lines() -> Iterator[None]:
    """Logs narrowbit's Python warnings, whose file and line mean nothing to a command's user."""
    usual = warnings.showwarning

    def show(message: Warning | str, *details: Any, **options: Any) -> None:
        # A warning's own file name is that of some caller, so the stack tells who raised it.
        stack = traceback.walk_stack(sys._getframe(1))
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
        if next(name for name in packages if name not in _WARNING_MODULES) == "narrowbit":
            _log.warning("%s", one_line(str(message)))
        else:
            usual(message, *details, **options)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


@contextlib.contextmanager
def logging_from_environment() -> Iterator[None]:
    level = os.environ.get("NARROWBIT_LOG") or "warning"
    if level.lower() not in _LOG_LEVELS:
        raise ValueError(
            f"NARROWBIT_LOG is {level!r}, but needs to be one of {', '.join(_LOG_LEVELS)}"
        )
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("narrowbit: %(message)s"))
    handler.addFilter(_each_warning_once())
    previous = _log.level
    _log.addHandler(handler)
    _log.setLevel(level.upper())
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(previous)
