"""Checks what `narrowbit quantize` is asked for before a weight is read, and hands it on."""

from narrowbit._attention.models import CHOICES as ATTENTION_CHOICES
from narrowbit._checkpoint.files import Source
from narrowbit._checkpoint.folder import check_destination
from narrowbit._checkpoint.formats import WRITERS
from narrowbit._cli.quantize.job import Job, Outcome
from narrowbit._cli.quantize.transformers_model import convert_transformers_model
from narrowbit._cli.terminal import progress_display
from narrowbit._device import choose_device
from narrowbit._diffusion import quiet_diffusers, source_kind
from narrowbit._nn import Scheme
from narrowbit._plan import Plan
from narrowbit._plan.plan import schemes_in
from narrowbit._quantize.request import (
    calibration_text,
    checked_plan,
    checked_scheme,
)


def convert(
    model_name: str,
    scheme_name: str | None,
    plan_file: str | None,
    output: str,
    calibration: str | None,
    skip: list[str] | None,
    include: list[str] | None,
    attention: str | None,
    format: str | None,
    force: bool,
    device_name: str | None,
) -> Outcome:
    scheme: Scheme | Plan
    if plan_file is None:
        scheme = checked_scheme(str(scheme_name), calibration)
    else:
        scheme, calibration = checked_plan(Plan.load(plan_file), calibration)
    if attention is not None and attention not in ATTENTION_CHOICES:
        raise ValueError(f"--attention is {attention!r}, but needs to be int8")
    _check_format(format, schemes_in(scheme))
    device = choose_device(device_name)
    text = calibration_text(calibration)
    source = Source(model_name)
    target = check_destination(output, force=force, source=source.name)
    job = Job(
        source, target, scheme, calibration, text, skip, include, attention, format, force, device
    )
    if (kind := source_kind(model_name)) is None:
        return convert_transformers_model(job)
    with quiet_diffusers(), progress_display() as progress:
        from narrowbit._cli.quantize import diffusion

        work = diffusion.convert_pipeline if kind == "pipeline" else diffusion.convert_model
        return work(job, progress)


def _check_format(format: str | None, schemes: list[Scheme]) -> None:
    holding = [name for name, writer in WRITERS.items() if all(map(writer.holds, schemes))]
    if format is not None and format not in holding:
        names = " and ".join(scheme.name for scheme in schemes)
        raise ValueError(
            f"--format is {format!r}, but needs to be {' or '.join(holding)} for {names}"
        )
