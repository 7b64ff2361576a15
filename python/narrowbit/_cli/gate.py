"""The arguments and the output of `narrowbit gate`."""

import functools
from typing import Annotated

import typer

from narrowbit._cli import options as shared
from narrowbit._cli.options import PIPELINES, TEXT, VISUAL, flag, option


def gate(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE",
            help="A language model or pipeline (a folder or a hub id), a picture, a clip, "
            "a folder of those, or a suite of cases in a .toml file.",
        ),
    ],
    candidate: Annotated[
        str | None, typer.Argument(metavar="CANDIDATE", help="Another of the same kind.")
    ] = None,
    scheme: Annotated[
        str | None,
        option(
            "scheme",
            "S",
            f"In place of CANDIDATE: the reference, quantized to {shared.SCHEME_NAMES}.",
        ),
    ] = None,
    plan: shared.PlanFile = None,
    calibration: shared.Calibration = None,
    skip: shared.Skip = None,
    include: shared.Include = None,
    attention: shared.Attention = None,
    text: shared.Text = None,
    max_tokens: shared.MaxTokens = None,
    window: shared.Window = None,
    max_kl: Annotated[
        float | None, option("max_kl", "X", "The limit on mean KL, in nats.", TEXT, "0.05")
    ] = None,
    max_ppl_ratio: shared.MaxPplRatio = None,
    prompts: shared.Prompts = None,
    prompt_file: shared.PromptFile = None,
    size: shared.Size = None,
    steps: shared.Steps = None,
    frames: shared.Frames = None,
    options: shared.PipelineOptions = None,
    offload: shared.Offload = False,
    noise_floor: Annotated[
        bool,
        option("noise_floor", None, "Score the reference under other attention too.", PIPELINES),
    ] = False,
    max_lpips: Annotated[
        float | None,
        option("max_lpips", "X", "The limit on mean LPIPS.", VISUAL, "0.15; 0.20 for video"),
    ] = None,
    backbone: shared.Backbone = None,
    backbone_weights: shared.BackboneWeights = None,
    full_resolution: shared.FullResolution = False,
    value_range: Annotated[
        tuple[float, float] | None,
        option("value_range", "LOW HIGH", "Black and white in a file of floats.", VISUAL),
    ] = None,
    task: Annotated[str | None, option("task", "text|image|video", "What the two must be.")] = None,
    seeds: shared.Seeds = None,
    dtype: Annotated[
        str | None, option("dtype", "bf16|fp16|fp32", "The dtype to load models in.")
    ] = None,
    no_optimize: shared.NoOptimize = False,
    device: shared.Device = None,
    select: Annotated[
        list[str] | None,
        option("select", "PATTERN", "Run the suite's cases whose id has it. Repeatable."),
    ] = None,
    reports: shared.Reports = None,
    as_json: shared.AsJson = False,
) -> None:
    """Compare a quantized model, or its output, with the reference: PASS or FAIL."""
    arguments = dict(locals(), options=shared.pipeline_arguments(options))
    arguments["optimize"] = False if no_optimize else None

    from narrowbit._cli.reports import check_report_paths, deliver, save_report
    from narrowbit._cli.terminal import progress_display
    from narrowbit._quality.gate import run_gate
    from narrowbit._quality.options import OPTIONS

    paths = reports or []
    check_report_paths(paths, text, prompt_file, calibration, plan)
    given = {name: value for name, value in arguments.items() if name in OPTIONS}
    save = functools.partial(save_report, paths=paths)
    with progress_display() as progress:
        report = run_gate(reference, candidate, given, select or (), flag, progress, save)
    deliver(report, paths, as_json=as_json)
    if causes := [f"case {one.id!r}: {one.error}" for one in report.cases if one.error is not None]:
        raise ValueError("; ".join(causes))
    raise typer.Exit(0 if report.passed else 1)
