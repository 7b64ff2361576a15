"""The arguments and the output of `narrowbit tune`."""

from typing import Annotated

import typer

from narrowbit._cli import gate_options as common
from narrowbit._cli import options as shared
from narrowbit._cli.gate_options import TEXT, VISUAL, flag, option
from narrowbit._cli.terminal import note, progress_display

_NOT_OF_THE_SEARCH = ("model", "output", "force", "reports", "as_json")


def tune(
    model: shared.Model,
    output: shared.Output,
    max_kl: Annotated[
        float | None, option("max_kl", "X", "A limit on mean KL, in nats.", TEXT)
    ] = None,
    max_ppl_ratio: common.MaxPplRatio = None,
    max_lpips: Annotated[
        float | None, option("max_lpips", "X", "A limit on mean LPIPS.", VISUAL)
    ] = None,
    max_size: Annotated[
        str | None,
        option("max_size", "SIZE", "Find the best quality within this, such as 4.5GB.", None),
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
    skip: Annotated[
        list[str] | None, option("skip", "NAME", "A module that stays float. Repeatable.", None)
    ] = None,
    tokens: Annotated[
        int | None, option("tokens", "N", "The tokens in a call, for --goal speed.", TEXT, "1")
    ] = None,
    text: common.Text = None,
    max_tokens: common.MaxTokens = None,
    window: common.Window = None,
    prompts: common.Prompts = None,
    prompt_file: common.PromptFile = None,
    size: common.Size = None,
    steps: common.Steps = None,
    frames: common.Frames = None,
    options: common.Options = None,
    backbone: common.Backbone = None,
    backbone_weights: common.BackboneWeights = None,
    full_resolution: common.FullResolution = False,
    seeds: common.Seeds = None,
    device: shared.Device = None,
    force: shared.Force = False,
    reports: common.Reports = None,
    as_json: common.AsJson = False,
) -> None:
    """Find the smallest or fastest model that meets a limit on quality, and save it."""
    arguments = dict(locals(), options=options and dict(map(shared.pipeline_argument, options)))
    given = {name: one for name, one in arguments.items() if name not in _NOT_OF_THE_SEARCH}

    from narrowbit._quality.gate import describe_error
    from narrowbit._tune import UnmetLimitError
    from narrowbit._tune.entry import run_tune
    from narrowbit._tune.work_folder import work_path

    paths = reports or []
    common.check_report_paths(paths, text, prompt_file, calibration)
    try:
        try:
            with progress_display(is_overall=True) as progress:
                plan = run_tune(model, output, given, flag, progress, force=force)
            note(f"Saved to {output}, with its plan and its report")
        except UnmetLimitError as error:
            plan = error.plan
            note(f"No plan meets the limit. The closest is in {work_path(output)}, with its report")
        common.deliver(plan.report, paths, as_json=as_json)
    except KeyboardInterrupt:
        note(f"Interrupted. The same command resumes from {work_path(output)}")
        raise
    except Exception as error:  # a traceback would exit with 1, and so pass for a verdict
        raise ValueError(describe_error(error)) from error
    raise typer.Exit(0 if plan.report.passed else 1)
