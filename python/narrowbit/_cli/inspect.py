"""The arguments of `narrowbit inspect`."""

from typing import Annotated

import typer

from narrowbit._cli import options


def inspect(
    model: options.Model,
    device: options.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show a checkpoint's format, schemes, size and kernels, and what is wrong with it."""
    from narrowbit._cli.inspection import run

    run(model, device, as_json)
