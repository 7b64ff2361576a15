"""The work of `narrowbit quantize` on a pipeline, or on one model of diffusers."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from narrowbit._calibration import Progress
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.saving import staged_checkpoint
from narrowbit._checkpoint.streaming import StreamOptions
from narrowbit._cli.quantize.job import Job, Outcome, bytes_in
from narrowbit._cli.terminal import note
from narrowbit._diffusion import quantize_pipeline
from narrowbit._diffusion.calibration_file import calls_in
from narrowbit._diffusion.checkpoint import load, save
from narrowbit._diffusion.checkpoint.stored_model import STEM, StoredModel
from narrowbit._diffusion.checkpoint.stored_pipeline import StoredPipeline
from narrowbit._diffusion.checkpoint.streaming import ModelStream, PipelineStream
from narrowbit._file_names import PLAN_FILE
from narrowbit._plan import Plan
from narrowbit._quantize import QuantizationReport, quantize_with_report
from narrowbit._quantize.calibration_data import static_scheme
from narrowbit._quantize.request import explaining_failed_inputs, with_inputs


def convert_model(job: Job, progress: Progress) -> Outcome:
    if job.calibration not in (None, "none") or static_scheme(job.scheme):
        raise ValueError(
            f"{job.source.name} cannot be calibrated without its pipeline; give that instead"
        )
    stored = StoredModel(job.source)
    _check_float(job, is_quantized=stored.block is not None)
    stream = ModelStream(stored)
    report = quantize_with_report(stream.model, job.scheme, is_loaded=False, **_choices(job))
    with _staged(job, report, job.source.name) as folder:
        bar = partial(progress, "Quantizing")
        stream.write(folder, StreamOptions(job.format, job.device, bar))
    sizes = bytes_in(stored.files), bytes_in(Source(job.target).weight_files(STEM))
    return Outcome(report, job.target, "none", True, *sizes)


def convert_pipeline(job: Job, progress: Progress) -> Outcome:
    calls = _calibration_calls(job)
    stored = StoredPipeline(job.source.name)
    _check_float(job, is_quantized=any(own.is_quantized for own in stored.components.values()))
    stored.check_other_components()
    stream = PipelineStream(stored, job.scheme, job.skip, job.include)  # which checks the names
    obstacle = stream.obstacle() if calls is None else None
    if obstacle:
        note(f"Loading the whole float pipeline, as it cannot be streamed: {obstacle}")
    if is_streamed := calls is None and not obstacle:
        report: QuantizationReport = stream.quantize(job.attention)
        with _staged(job, report, str(stored.folder)) as folder:
            stream.write(folder, format=job.format, device=job.device, progress=progress)
    else:
        report = _in_memory(job, stored, calls, progress)
    sizes = _pipeline_size(stored), _pipeline_size(StoredPipeline(job.target))
    return Outcome(report, job.target, job.calibration or "none", is_streamed, *sizes)


@contextlib.contextmanager
def _staged(job: Job, report: QuantizationReport, source: str) -> Iterator[Path]:
    with staged_checkpoint(job.target, force=job.force, source=source) as folder:
        if report.plan:
            report.plan.save(folder / PLAN_FILE)
        yield folder


def _in_memory(
    job: Job, stored: StoredPipeline, calls: list[Any] | None, progress: Progress
) -> QuantizationReport:
    progress("Loading", 0, 0)
    pipeline = load(stored.folder)
    pipeline.set_progress_bar_config(disable=True)
    if job.device.type == "cuda" and calls is not None:
        if pipeline.model_cpu_offload_seq:  # so that one model at a time needs to fit
            pipeline.enable_model_cpu_offload(device=job.device)
        else:
            pipeline.to(job.device)
    with explaining_failed_inputs():
        report = quantize_pipeline(
            pipeline, progress=progress, **with_inputs(job.scheme, calls), **_choices(job)
        )
    progress("Saving", 0, 0)
    save(pipeline, job.target, format=job.format, force=job.force)
    return report


def _calibration_calls(job: Job) -> list[Any] | None:
    if job.calibration is None or job.text is None:
        if job.calibration == "self" or static_scheme(job.scheme):
            name = job.scheme.origin if isinstance(job.scheme, Plan) else job.scheme.name
            raise ValueError(
                f"{name} needs --calibration FILE to calibrate a pipeline, "
                "with a prompt on each line"
            )
        return None
    return calls_in(job.calibration, job.text)


def _choices(job: Job) -> dict[str, Any]:
    return {"skip": job.skip, "include": job.include, "attention": job.attention}


def _check_float(job: Job, *, is_quantized: bool) -> None:
    if is_quantized:
        raise ValueError(f"{job.source.name} is quantized already; start from the float model")


def _pipeline_size(stored: StoredPipeline) -> int:
    return sum(bytes_in(component.weight_files()) for component in stored.models.values())
