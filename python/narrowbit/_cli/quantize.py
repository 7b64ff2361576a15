"""The arguments and the output of `narrowbit quantize`."""

import json
from typing import Annotated

import typer

from narrowbit._cli import options
from narrowbit._sizes import format_bytes


def quantize(
    model: options.Model,
    output: options.Output,
    scheme: Annotated[
        str | None,
        typer.Option(
            metavar="S",
            help="int8, fp8, int8-static, fp8-static, fp8-block, int8-weight, fp8-weight, "
            "nf4, fp4 or int4.",
        ),
    ] = None,
    plan: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="In place of --scheme: a plan with a scheme for each layer, "
            "or a checkpoint that holds one.",
        ),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|self|none",
            help="A text file to calibrate on, self for text that the model samples, or none. "
            "For a pipeline, a file of prompts.",
            show_default="a plan's own; self for a language model in int8, fp8 or a static scheme",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A module name or glob that stays float. Repeatable."),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A pipeline's component, or a sensitive layer, to quantize too. Repeatable.",
        ),
    ] = None,
    attention: Annotated[
        str | None,
        typer.Option(metavar="int8", help="Use 8-bit attention wherever that is faster."),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="compressed-tensors, bitsandbytes or quark.",
            show_default="bitsandbytes for nf4 and fp4, otherwise compressed-tensors",
        ),
    ] = None,
    force: options.Force = False,
    device: options.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Quantize a model or a diffusion pipeline, and save it."""
    if (scheme is None) == (plan is None):
        raise ValueError("give exactly one of --scheme and --plan")
    if plan is not None:
        for option, value in (("--skip", skip), ("--include", include), ("--attention", attention)):
            if value:
                raise ValueError(f"{option} cannot go with --plan; say it in the plan")
    from narrowbit._cli.conversion import convert

    result = convert(
        model, scheme, plan, output, calibration, skip, include, attention, format, force, device
    )
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
        return
    print(*result.report.summary(), sep="\n")
    print(
        f"Saved to {output}: {format_bytes(result.saved_bytes)} of weights, "
        f"from {format_bytes(result.source_bytes)} "
        f"({result.source_bytes / result.saved_bytes:.2f}x smaller)"
    )
