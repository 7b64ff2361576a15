"""The work of `narrowbit quantize`. Whatever can be checked is, before the weights are read."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from narrowbit._attention.models import CHOICES as ATTENTION_CHOICES
from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source, read_json_object
from narrowbit._checkpoint.folder import check_destination
from narrowbit._checkpoint.formats import WRITERS
from narrowbit._checkpoint.preprocessing import add_preprocessing
from narrowbit._checkpoint.saving import save_with
from narrowbit._checkpoint.streaming import Stream
from narrowbit._cli.terminal import note, progress_display
from narrowbit._device import choose_device
from narrowbit._diffusion import quiet_diffusers, source_kind
from narrowbit._nn import Scheme
from narrowbit._plan import Plan
from narrowbit._plan.plan import schemes_in
from narrowbit._quantize import QuantizationReport, quantize_with_report
from narrowbit._quantize.assignment import assign
from narrowbit._quantize.request import (
    calibration_inputs,
    calibration_text,
    checked_plan,
    checked_scheme,
    default_calibration,
    explaining_failed_inputs,
    with_inputs,
)
from narrowbit._selection.layers import Selection

_JSON_VERSION = 1


@dataclass(frozen=True)
class Conversion:
    report: QuantizationReport
    output: Path
    calibration: str
    streamed: bool
    source_bytes: int
    saved_bytes: int

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": _JSON_VERSION,
            "output": str(self.output),
            "calibration": self.calibration,
            "streamed": self.streamed,
            "source_bytes": self.source_bytes,
            "saved_bytes": self.saved_bytes,
            **self.report.to_dict(),
        }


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
) -> Conversion:
    scheme: Scheme | Plan
    if plan_file is None:
        scheme = checked_scheme(str(scheme_name), calibration)
    else:
        scheme, calibration = checked_plan(Plan.load(plan_file), calibration)
    if attention is not None and attention not in ATTENTION_CHOICES:
        raise ValueError(f"--attention is {attention!r}, but must be int8")
    _check_format(format, schemes_in(scheme))
    device = choose_device(device_name)
    text = calibration_text(calibration)
    source = Source(model_name)
    target = check_destination(output, force=force, source=source.name)
    if kind := source_kind(model_name):
        with quiet_diffusers(), progress_display() as progress:
            from narrowbit._cli.quantize import diffusion

            calibration = calibration or "none"
            choices = skip, include, attention, format, force, device
            job = diffusion.Job(source, target, scheme, calibration, text, *choices)
            work = diffusion.convert_pipeline if kind == "pipeline" else diffusion.convert_model
            outcome = work(job, progress)
        return Conversion(outcome[0], target, calibration, *outcome[1:])
    if include:
        raise ValueError(f"--include is for diffusion models, and {model_name} is not one")
    if read_json_object(source.config_file()).get("quantization_config"):
        raise ValueError(f"{model_name} is quantized already; start from the float model")

    with models.quiet_transformers():
        tokenizer = models.load_tokenizer(source)
        if text is not None and tokenizer is None:
            raise ValueError(f"{model_name} has no tokenizer, which --calibration FILE needs")
        model = models.load_model(source, torch.device("meta"))
        calibration = calibration or default_calibration(model, scheme)
        selection = assign(model, scheme, skip=skip, is_loaded=False).selection
        stream = _stream(model, source, selection) if calibration == "none" else None
        if stream is None:
            model = models.load_model(source, device)
        inputs = calibration_inputs(model, tokenizer, calibration, text)
        with progress_display() as progress, explaining_failed_inputs():
            report = quantize_with_report(
                model,
                **with_inputs(scheme, inputs),
                skip=skip,
                attention=attention,
                tokenizer=tokenizer,
                progress=None if stream else progress,
                is_loaded=stream is None,
            )
            write_model = None
            if stream is None:
                progress("Saving", 0, 0)
            else:
                bar = partial(progress, "Quantizing")
                write_model = partial(stream.write, format=format, device=device, progress=bar)
            add_files = partial(add_preprocessing, source, tokenizer)
            save_with(model, target, add_files, format=format, force=force, write_model=write_model)
    sizes = _weight_bytes(source), _weight_bytes(Source(target))
    return Conversion(report, target, calibration, stream is not None, *sizes)


def _check_format(format: str | None, schemes: list[Scheme]) -> None:
    holding = [name for name, writer in WRITERS.items() if all(map(writer.holds, schemes))]
    if format is not None and format not in holding:
        names = " and ".join(scheme.name for scheme in schemes)
        raise ValueError(f"--format is {format!r}, but must be {' or '.join(holding)} for {names}")


def _stream(empty: PreTrainedModel, source: Source, selection: Selection) -> Stream | None:
    stream = Stream(empty, source.weight_files(), selection)
    if obstacle := stream.obstacle():
        note(f"Loading the whole float model, as it cannot be streamed: {obstacle}")
        return None
    return stream


def _weight_bytes(source: Source) -> int:
    return sum(file.stat().st_size for file in source.weight_files())
