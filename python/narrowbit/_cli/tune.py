"""The arguments and the output of `narrowbit tune`."""

from typing import Annotated

import typer

from narrowbit._cli import options as shared
from narrowbit._cli.options import TEXT, VISUAL, flag, option

_NOT_OF_THE_SEARCH = ("model", "output", "force", "reports", "as_json")


def tune(
    model: shared.Model,
    output: shared.Output,
    max_kl: Annotated[
        float | None, option("max_kl", "X", "The limit on mean KL, in nats.", TEXT)
    ] = None,
    max_ppl_ratio: shared.MaxPplRatio = None,
    max_lpips: Annotated[
        float | None, option("max_lpips", "X", "The limit on mean LPIPS.", VISUAL)
    ] = None,
    max_size: Annotated[
        str | None,
        option("max_size", "SIZE", "Find the best quality within this, such as 4.5GB."),
    ] = None,
    goal: Annotated[
        str | None, option("goal", "size|speed", "What to make the best of.", None, "size")
    ] = None,
    schemes: Annotated[
        list[str] | None,
        option("schemes", "S", "A scheme to choose from. Repeatable.", None, "those for the goal"),
    ] = None,
    calibration: Annotated[
        str | None,
        option(
            "calibration",
            "FILE|self",
            "The text, or the prompts, to calibrate and search on.",
            None,
            "self; for a pipeline, four prompts",
        ),
    ] = None,
    skip: shared.Skip = None,
    tokens_per_call: Annotated[
        int | None,
        option("tokens_per_call", "N", "The size of call that --goal speed times.", TEXT, "1"),
    ] = None,
    text: shared.Text = None,
    max_tokens: shared.MaxTokens = None,
    window: shared.Window = None,
    prompts: shared.Prompts = None,
    prompt_file: shared.PromptFile = None,
    size: shared.Size = None,
    steps: shared.Steps = None,
    frames: shared.Frames = None,
    options: shared.PipelineOptions = None,
    backbone: shared.Backbone = None,
    backbone_weights: shared.BackboneWeights = None,
    full_resolution: shared.FullResolution = False,
    seeds: shared.Seeds = None,
    device: shared.Device = None,
    force: shared.Force = False,
    reports: shared.Reports = None,
    as_json: shared.AsJson = False,
) -> None:
    """Find the smallest or fastest model that meets a limit on quality, and save it."""
    arguments = dict(locals(), options=shared.pipeline_arguments(options))
    given = {name: one for name, one in arguments.items() if name not in _NOT_OF_THE_SEARCH}

    from narrowbit._cli.reports import check_report_paths, deliver
    from narrowbit._cli.terminal import note, progress_display
    from narrowbit._tune import UnmetLimitError
    from narrowbit._tune.entry import run_tune
    from narrowbit._tune.work_folder import work_path

    paths = reports or []
    check_report_paths(paths, text, prompt_file, calibration)
    try:
        with progress_display(is_overall=True) as progress:
            plan = run_tune(model, output, given, flag, progress, force=force)
        note(f"Saved to {output}, with its plan and its report")
    except UnmetLimitError as error:
        plan = error.plan
        note(f"No plan meets the limit. The closest is in {work_path(output)}, with its report")
    except KeyboardInterrupt:
        note(f"Interrupted. The same command resumes from {work_path(output)}")
        raise
    deliver(plan.report, paths, as_json=as_json)
    raise typer.Exit(0 if plan.report.passed else 1)
