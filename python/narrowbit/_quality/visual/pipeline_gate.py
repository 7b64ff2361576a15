"""The gate on two diffusion pipelines, of which one is in memory at a time."""

import dataclasses
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from narrowbit._calibration import Progress
from narrowbit._diffusion import is_pipeline
from narrowbit._diffusion.components import models_of
from narrowbit._optimize import is_optimized
from narrowbit._plan import Plan
from narrowbit._quality.int8_attention import forcing_int8_attention
from narrowbit._quality.optimizing import checked_wish, optimize_candidate
from narrowbit._quality.options import scheme_label
from narrowbit._quality.results import Case, Setting
from narrowbit._quality.visual import pipelines
from narrowbit._quality.visual.frames import Frames, is_clip, size_of
from narrowbit._quality.visual.jobs import Jobs, Runner, plan_jobs
from narrowbit._quality.visual.layer_watch import LayerWatch
from narrowbit._quality.visual.lpips import Lpips
from narrowbit._quality.visual.other_attention import OtherAttention
from narrowbit._quality.visual.quantization import checked_quantization
from narrowbit._quality.visual.rendering import RenderSettings, makes_clips
from narrowbit._quality.visual.scoreboard import Scoreboard, check_shapes
from narrowbit._quality.visual.shelf import Shelf


def gate_pipelines(
    reference: Any,
    candidate: Any = None,
    *,
    scheme: str | Plan | None = None,
    skip: list[str] | None = None,
    include: list[str] | None = None,
    attention: str | None = None,
    optimize: bool | None = None,
    calibration: str | Iterable[Any] | None = None,
    prompts: list[str] | None = None,
    seeds: list[int] | None = None,
    size: tuple[int, int] | None = None,
    steps: int | None = None,
    frames: int | None = None,
    options: Mapping[str, Any] | None = None,
    limit: float | None = None,
    noise_floor: bool = False,
    backbone: str = "alex",
    backbone_weights: str | None = None,
    full_resolution: bool = False,
    task: str | None = None,
    device: str | None = None,
    dtype: torch.dtype | None = None,
    offload: bool = False,
    progress: Progress | None = None,
) -> Case:
    """Renders each prompt and seed with both, and compares. `size` is (width, height).

    Each is a folder, a hub id or a pipeline, which is left as it was. Without a `candidate`, it is
    the reference quantized to `scheme`.
    """
    progress = progress or (lambda stage, done, total: None)
    quantization = None
    if scheme is not None:
        quantization = checked_quantization(scheme, skip, include, attention, calibration)
    width, height = size or (None, None)
    settings = RenderSettings(width, height, steps, frames, dict(options or {}))
    optimize = checked_wish(optimize, candidate if is_pipeline(candidate) else None)
    sources = [reference] if candidate is None else [reference, candidate]
    placement = pipelines.choose_placement(sources, device, dtype, offload)
    lpips = Lpips(backbone, backbone_weights, full_resolution)

    progress("Loading the reference", 0, 0)
    pipeline = placement.open(reference)
    _check_task(pipeline, task)
    jobs = plan_jobs(pipeline, prompts, seeds, settings)
    twin = pipelines.twin_of(reference) if candidate is None and is_pipeline(reference) else None
    if quantization is not None:
        quantization.check(pipeline, jobs)
    watch = LayerWatch()
    with tempfile.TemporaryDirectory(prefix="narrowbit-") as folder:
        shelf = Shelf(Path(folder))
        runner = Runner(pipeline, jobs, "Rendering the reference", progress)
        with forcing_int8_attention(models_of(pipeline).values()):  # as for the candidate
            for output in runner.outputs(around_first=watch.recording(pipeline, jobs.steps)):
                lpips.check_size(output, "the output")
                shelf.put("reference", output)
            if noise_floor:
                _render_noise_floor(pipeline, jobs, shelf, progress)
        reference_cost = runner.cost()
        del runner

        if quantization is not None:
            pipeline = pipeline if twin is None else twin
            quantization.apply(pipeline, jobs, progress)
        else:
            del pipeline
            placement.release()
            progress("Loading the candidate", 0, 0)
            pipeline = placement.open(candidate)
        optimize_candidate(pipeline, optimize)
        runner = Runner(pipeline, jobs, "Rendering the candidate", progress)
        with forcing_int8_attention(models_of(pipeline).values()) as attention_settings:
            for output in runner.outputs():
                shelf.put("candidate", output)
        candidate_cost, layers = runner.cost(), watch.errors(pipeline)
        described = quantization.described() if quantization else {}
        described["quantized"] = pipelines.quantized_share(pipeline)
        described["optimized"] = is_optimized(pipeline)
        described |= attention_settings
        del runner, pipeline, twin
        placement.release()

        board = _scored(Scoreboard(lpips.to(placement.device), limit), jobs, shelf, progress)
    name = pipelines.name_of(reference)
    case = board.case(
        name,
        pipelines.name_of(candidate) if scheme is None else f"{name} in {scheme_label(scheme)}",
        placement.described() | described | _shape_of(output) | jobs.described(),
    )
    return dataclasses.replace(
        case, reference_cost=reference_cost, candidate_cost=candidate_cost, layers=layers
    )


def _check_task(pipeline: Any, task: str | None) -> None:
    own = "video" if makes_clips(pipeline) else "image"
    if task not in (None, own):
        raise ValueError(f"the task is {task}, but that of {type(pipeline).__name__} is {own}")


def _render_noise_floor(pipeline: Any, jobs: Jobs, shelf: Shelf, progress: Progress) -> None:
    runner = Runner(pipeline, jobs, "Finding the noise floor", progress)
    with OtherAttention() as attention:
        for output in runner.outputs():
            if not attention.has_switched:
                raise ValueError(
                    "there is no noise floor: the reference needs to use PyTorch's "
                    "scaled_dot_product_attention, with a choice of kernels"
                )
            shelf.put("repeat", output)


def _scored(board: Scoreboard, jobs: Jobs, shelf: Shelf, progress: Progress) -> Scoreboard:
    for index, (prompt, seed) in enumerate(jobs):
        pair = shelf.get("reference", index), shelf.get("candidate", index)
        check_shapes(*pair, "the reference's output", "the candidate's")
        board.add(prompt, seed, *pair, shelf.get("repeat", index) if "repeat" in shelf else None)
        progress("Scoring", index + 1, len(jobs))
    return board


def _shape_of(output: Frames) -> dict[str, Setting]:
    """As rendered: a pipeline may round what it was asked for."""
    size: dict[str, Setting] = {"size": size_of(output)}
    return size | {"frames": len(output)} if is_clip(output) else size
