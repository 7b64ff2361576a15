"""The work of `narrowbit generate` on a pipeline. It renders what the gate would score."""

import os
from typing import Any

from narrowbit._cli.generate.prompt import check_prompt
from narrowbit._cli.options import flag
from narrowbit._cli.terminal import note, progress_display
from narrowbit._diffusion import quiet_diffusers
from narrowbit._quality.optimizing import optimize_by_default
from narrowbit._quality.options import checked_options
from narrowbit._quality.visual import pipelines
from narrowbit._quality.visual.frames import size_of
from narrowbit._quality.visual.jobs import DEFAULT_SEED, Runner, plan_jobs
from narrowbit._quality.visual.media import check_destination, write_media
from narrowbit._quality.visual.rendering import RenderSettings, makes_clips
from narrowbit._sizes import format_bytes


def draw(
    source: str,
    prompt: str,
    output: str,
    flags: dict[str, Any],
    arguments: dict[str, Any],
    seed: int | None,
    offload: bool,
    optimize: bool,
    device: str | None,
) -> None:
    given = checked_options(flags, flag)
    width, height = given.get("size", (None, None))
    settings = RenderSettings(width, height, given.get("steps"), given.get("frames"), arguments)
    if prompt:  # an unconditional pipeline takes an empty one
        check_prompt(prompt)
    path = os.path.expanduser(output)
    placement = pipelines.choose_placement([source], device, given.get("dtype"), offload)
    with quiet_diffusers(), progress_display() as progress:
        from narrowbit._diffusion.checkpoint.stored_pipeline import StoredPipeline

        check_destination(path, makes_clips(StoredPipeline(source).kind))
        progress("Loading", 0, 0)
        pipeline = placement.open(source)
        jobs = plan_jobs(pipeline, [prompt], [DEFAULT_SEED if seed is None else seed], settings)
        if optimize:
            optimize_by_default(pipeline)
        runner = Runner(pipeline, jobs, "Rendering", lambda stage, *_: progress(stage, 0, 0))
        [frames] = runner.outputs()
    write_media(path, frames)
    cost = runner.cost()
    print(f"Saved to {output}: {size_of(frames)}")
    peak = f", peak memory {format_bytes(cost.peak_bytes)}" if cost.peak_bytes else ""
    note(
        f"{cost.seconds:.1f} s; weights {format_bytes(cost.weight_bytes)}{peak} "
        f"on {placement.device}"
    )
