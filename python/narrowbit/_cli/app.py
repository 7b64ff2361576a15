"""The table of commands, and what they share: logging, errors and the exit status."""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import typer

import narrowbit
from narrowbit._cli.bench import BenchCommand, bench
from narrowbit._cli.doctor import doctor
from narrowbit._cli.gate import gate
from narrowbit._cli.generate.command import generate
from narrowbit._cli.inspect.command import inspect
from narrowbit._cli.quantize.command import quantize
from narrowbit._cli.tune import tune

_BAD_INPUT = 2
_LOG_LEVELS = ("debug", "info", "warning", "error")
_WARNING_MODULES = ("warnings", "_py_warnings")  # the second since Python 3.14
# typer exports no name for the base class of its usage errors.
_UsageError: Any = typer.BadParameter.__base__
_log = logging.getLogger("narrowbit")

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"narrowbit {narrowbit.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Quantize models to 8 or 4 bits and run them fast."""


app.command()(quantize)
app.command()(generate)
app.command()(gate)
app.command()(tune)
app.command()(inspect)
app.command(cls=BenchCommand)(bench)
app.command()(doctor)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with _logging_from_environment(), _own_warnings_as_lines():
            return _run(arguments)
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else "narrowbit"
        return _fail(f"{error.format_message()} (see `{path} --help`)")
    except ImportError as error:
        return _fail(f"{error} (`narrowbit doctor` checks the installation)")
    except OSError as error:
        named = error.strerror and error.filename
        return _fail(f"{error.filename}: {error.strerror}" if named else str(error))
    except ValueError as error:
        return _fail(str(error))


def _run(arguments: list[str]) -> int:
    try:
        status = typer.main.get_command(app).main(arguments, "narrowbit", standalone_mode=False)
    except Exception:
        _log.debug("the command failed", exc_info=True)
        raise
    return int(status or 0)


def _fail(cause: str) -> int:
    print(f"narrowbit: error: {_one_line(cause)}", file=sys.stderr)
    return _BAD_INPUT


def _one_line(text: str) -> str:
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
def _own_warnings_as_lines() -> Iterator[None]:
    """Logs narrowbit's Python warnings, whose file and line mean nothing to a command's user."""
    usual = warnings.showwarning

    def show(message: Warning | str, *details: Any, **options: Any) -> None:
        # A warning's own file name is that of some caller, so the stack tells who raised it.
        stack = traceback.walk_stack(sys._getframe(1))
        packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
        if next(name for name in packages if name not in _WARNING_MODULES) == "narrowbit":
            _log.warning("%s", _one_line(str(message)))
        else:
            usual(message, *details, **options)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


@contextlib.contextmanager
def _logging_from_environment() -> Iterator[None]:
    level = os.environ.get("NARROWBIT_LOG") or "warning"
    if level.lower() not in _LOG_LEVELS:
        raise ValueError(f"NARROWBIT_LOG is {level!r}, but must be one of {', '.join(_LOG_LEVELS)}")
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
