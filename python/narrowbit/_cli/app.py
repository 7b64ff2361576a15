"""The table of commands, and how an error becomes one line and an exit status."""

import functools
import logging
import re
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import narrowbit
from narrowbit._cli.bench.command import BenchCommand, bench
from narrowbit._cli.doctor import doctor
from narrowbit._cli.gate import gate
from narrowbit._cli.generate.command import generate
from narrowbit._cli.inspect.command import inspect
from narrowbit._cli.log import logging_from_environment, one_line, own_warnings_as_lines
from narrowbit._cli.quantize.command import quantize
from narrowbit._cli.signals import interrupting_on_signals
from narrowbit._cli.tune import tune
from narrowbit._errors import describe_error

_HELP_FLAGS = ["-h", "--help"]
_BAD_INPUT = 2
_SIGNALLED = 128  # plus the signal's number, as a shell reports it
# typer exports no name for the base class of its usage errors.
_UsageError: Any = typer.BadParameter.__base__
_log = logging.getLogger("narrowbit")

app = typer.Typer(add_completion=False, context_settings={"help_option_names": _HELP_FLAGS})


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"narrowbit {narrowbit.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", metavar="", callback=_print_version, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Quantize models to 8 or 4 bits and run them fast."""


def _with_flags(cause: str) -> str:
    """Commands share these errors with the Python functions, whose names they start with."""
    cause = re.sub(r"^(?:quantize: )?`(scheme|skip|include|attention|calibration)`", r"--\1", cause)
    return re.sub(r"^(?:quantize|save): ", "", cause).replace("`model`", "the model")


def _failing_in_one_line(command: Callable[..., None]) -> Callable[..., None]:
    """A traceback, or typer's answer to a closed pipe, exits with 1 and so passes for a verdict."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except typer.Exit:
            raise
        except Exception as error:
            _log.debug("the command failed", exc_info=True)
            hint = " (`narrowbit doctor` checks the installation)" * isinstance(error, ImportError)
            raise typer.Exit(_fail(_with_flags(describe_error(error)) + hint)) from None

    return run


for _command in (quantize, generate, gate, tune, inspect, bench, doctor):
    app.command(cls=BenchCommand if _command is bench else None)(_failing_in_one_line(_command))


def _command_line() -> Any:
    group: Any = typer.main.get_command(app)
    context = typer.Context(group, help_option_names=_HELP_FLAGS)
    for command in (group, *group.commands.values()):
        command.get_help_option(context).metavar = ""  # typer would show <bool>
    return group


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with (
            logging_from_environment(),
            own_warnings_as_lines(),
            interrupting_on_signals() as signals,
        ):
            status = _command_line().main(arguments, "narrowbit", standalone_mode=False)
    except _UsageError as error:
        path = error.ctx.command_path if error.ctx else "narrowbit"
        return _fail(f"{error.format_message()} (see `{path} --help`)")
    except ValueError as error:  # in the environment
        return _fail(str(error))
    return _SIGNALLED + signals[0] if signals else int(status or 0)


def _fail(cause: str) -> int:
    print(f"narrowbit: error: {one_line(cause)}", file=sys.stderr)
    return _BAD_INPUT
