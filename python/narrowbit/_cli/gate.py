"""The arguments and the output of `narrowbit gate`."""

import functools
from typing import Annotated

import typer

from narrowbit._cli import gate_options as common
from narrowbit._cli import options as shared
from narrowbit._cli.gate_options import PIPELINES, TEXT, VISUAL, flag, option
from narrowbit._cli.terminal import progress_display

_SCHEME = "Quantizing the reference"


def gate(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE",
            help="A language model or pipeline (a folder or a hub id), an image, a clip, "
            "a folder of those, or a suite of cases in a .toml file.",
        ),
    ],
    candidate: Annotated[
        str | None, typer.Argument(metavar="CANDIDATE", help="Another of the same kind.")
    ] = None,
    scheme: Annotated[
        str | None, option("scheme", "S", "Make the candidate as `quantize` would.", _SCHEME)
    ] = None,
    calibration: Annotated[
        str | None, option("calibration", "FILE|self|none", "As for `quantize`.", _SCHEME)
    ] = None,
    skip: Annotated[
        list[str] | None, option("skip", "NAME", "A module that stays float. Repeatable.", _SCHEME)
    ] = None,
    include: Annotated[
        list[str] | None, option("include", "NAME", "One to quantize too. Repeatable.", _SCHEME)
    ] = None,
    attention: Annotated[
        str | None, option("attention", "int8", "Use 8-bit attention too.", _SCHEME)
    ] = None,
    text: common.Text = None,
    max_tokens: common.MaxTokens = None,
    window: common.Window = None,
    max_kl: Annotated[
        float | None, option("max_kl", "X", "The limit on mean KL, in nats.", TEXT, "0.05")
    ] = None,
    max_ppl_ratio: common.MaxPplRatio = None,
    prompts: common.Prompts = None,
    prompt_file: common.PromptFile = None,
    size: common.Size = None,
    steps: common.Steps = None,
    frames: common.Frames = None,
    options: common.Options = None,
    offload: Annotated[
        bool, option("offload", None, "Keep one component on the GPU at a time.", PIPELINES)
    ] = False,
    noise_floor: Annotated[
        bool,
        option("noise_floor", None, "Score the reference under other attention too.", PIPELINES),
    ] = False,
    max_lpips: Annotated[
        float | None,
        option("max_lpips", "X", "The limit on mean LPIPS.", VISUAL, "0.15; 0.20 for video"),
    ] = None,
    backbone: common.Backbone = None,
    backbone_weights: common.BackboneWeights = None,
    full_resolution: common.FullResolution = False,
    value_range: Annotated[
        tuple[float, float] | None,
        option("value_range", "LOW HIGH", "Black and white in a file of floats.", VISUAL),
    ] = None,
    task: Annotated[
        str | None, option("task", "text|image|video", "What the two must be.", None)
    ] = None,
    seeds: common.Seeds = None,
    dtype: Annotated[
        str | None, option("dtype", "bf16|fp16|fp32", "The dtype to load models in.", None)
    ] = None,
    no_optimize: Annotated[
        bool, option("optimize", None, "Run the candidate as it is, with nothing fused.", None)
    ] = False,
    device: shared.Device = None,
    select: Annotated[
        list[str] | None,
        option("select", "PATTERN", "Run the suite's cases whose id has it. Repeatable.", None),
    ] = None,
    reports: common.Reports = None,
    as_json: common.AsJson = False,
) -> None:
    """Compare a quantized model, or its output, with the reference: PASS or FAIL."""
    arguments = dict(locals(), options=options and dict(map(shared.pipeline_argument, options)))
    arguments["optimize"] = False if no_optimize else None

    from narrowbit._quality.gate import describe_error, run_gate
    from narrowbit._quality.options import OPTIONS

    paths = reports or []
    common.check_report_paths(paths, text, prompt_file, calibration)
    given = {name: value for name, value in arguments.items() if name in OPTIONS}
    save = functools.partial(common.save_report, paths=paths)
    try:
        with progress_display() as progress:
            report = run_gate(reference, candidate, given, select or (), flag, progress, save)
        common.deliver(report, paths, as_json=as_json)
    except Exception as error:  # a traceback would exit with 1, and so pass for a verdict
        raise ValueError(describe_error(error)) from error
    if causes := [f"case {one.id!r}: {one.error}" for one in report.cases if one.error is not None]:
        raise ValueError("; ".join(causes))
    raise typer.Exit(0 if report.passed else 1)
