"""The table of commands, and how an error becomes one line and an exit status."""

import logging
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import narrowbit
from narrowbit._cli.bench import BenchCommand, bench
from narrowbit._cli.doctor import doctor
from narrowbit._cli.gate import gate
from narrowbit._cli.generate.command import generate
from narrowbit._cli.inspect.command import inspect
from narrowbit._cli.log import logging_from_environment, one_line, own_warnings_as_lines
from narrowbit._cli.quantize.command import quantize
from narrowbit._cli.signals import interrupting_on_signals
from narrowbit._cli.tune import tune

_BAD_INPUT = 2
_SIGNALLED = 128  # plus the signal's number, as a shell reports it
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
        with logging_from_environment(), own_warnings_as_lines():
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
        with interrupting_on_signals() as signals:
            status = typer.main.get_command(app).main(arguments, "narrowbit", standalone_mode=False)
    except Exception:
        _log.debug("the command failed", exc_info=True)
        raise
    return _SIGNALLED + signals[0] if signals else int(status or 0)


def _fail(cause: str) -> int:
    print(f"narrowbit: error: {one_line(cause)}", file=sys.stderr)
    return _BAD_INPUT
