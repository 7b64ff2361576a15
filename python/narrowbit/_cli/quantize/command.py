"""The arguments and the output of `narrowbit quantize`."""

import json
from typing import Annotated

from narrowbit._cli import options as shared
from narrowbit._cli.options import option
from narrowbit._sizes import format_bytes


def quantize(
    model: shared.Model,
    output: shared.Output,
    scheme: Annotated[str | None, option("scheme", "S", f"{shared.SCHEME_NAMES}.")] = None,
    plan: shared.PlanFile = None,
    calibration: shared.Calibration = None,
    skip: shared.Skip = None,
    include: shared.Include = None,
    attention: shared.Attention = None,
    format: Annotated[
        str | None,
        option(
            "format",
            "F",
            "compressed-tensors, bitsandbytes or quark.",
            default="bitsandbytes for nf4 and fp4, otherwise compressed-tensors",
        ),
    ] = None,
    force: shared.Force = False,
    device: shared.Device = None,
    as_json: shared.AsJson = False,
) -> None:
    """Quantize a model or a diffusion pipeline, and save it."""
    if (scheme is None) == (plan is None):
        raise ValueError("give exactly one of --scheme and --plan")
    if plan is not None:
        for flag, value in (("--skip", skip), ("--include", include), ("--attention", attention)):
            if value:
                raise ValueError(f"{flag} cannot go with a plan; say it in the plan")
    from narrowbit._cli.quantize.conversion import convert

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
