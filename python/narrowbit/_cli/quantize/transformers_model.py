"""The work of `narrowbit quantize` on a model of transformers."""

from functools import partial

import torch
from transformers import PreTrainedModel

from narrowbit._checkpoint import models
from narrowbit._checkpoint.files import Source, read_json_object
from narrowbit._checkpoint.preprocessing import add_preprocessing
from narrowbit._checkpoint.saving import save_with
from narrowbit._checkpoint.streaming import Stream, StreamOptions
from narrowbit._cli.quantize.job import Job, Outcome, bytes_in
from narrowbit._cli.terminal import note, progress_display
from narrowbit._quantize import quantize_with_report
from narrowbit._quantize.assignment import assign
from narrowbit._quantize.request import (
    calibration_inputs,
    default_calibration,
    explaining_failed_inputs,
    with_inputs,
)
from narrowbit._selection.layers import Selection


def convert_transformers_model(job: Job) -> Outcome:
    source, target, scheme = job.source, job.target, job.scheme
    if job.include:
        raise ValueError(f"--include is for diffusion models, and {source.name} is not one")
    if read_json_object(source.config_file()).get("quantization_config"):
        raise ValueError(f"{source.name} is quantized already; start from the float model")

    with models.quiet_transformers():
        tokenizer = models.load_tokenizer(source)
        if job.text is not None and tokenizer is None:
            raise ValueError(f"{source.name} has no tokenizer, which --calibration FILE needs")
        model = models.load_model(source, torch.device("meta"))
        calibration = job.calibration or default_calibration(model, scheme)
        selection = assign(model, scheme, skip=job.skip, is_loaded=False).selection
        stream = _stream(model, source, selection) if calibration == "none" else None
        if stream is None:
            model = models.load_model(source, job.device)
        inputs = calibration_inputs(model, tokenizer, calibration, job.text)
        with progress_display() as progress, explaining_failed_inputs():
            report = quantize_with_report(
                model,
                **with_inputs(scheme, inputs),
                skip=job.skip,
                attention=job.attention,
                tokenizer=tokenizer,
                progress=None if stream else progress,
                is_loaded=stream is None,
            )
            write_model = None
            if stream is None:
                progress("Saving", 0, 0)
            else:
                options = StreamOptions(job.format, job.device, partial(progress, "Quantizing"))
                write_model = partial(stream.write, options=options)
            add_files = partial(add_preprocessing, source, tokenizer)
            save_with(
                model,
                target,
                add_files,
                format=job.format,
                force=job.force,
                write_model=write_model,
            )
    sizes = bytes_in(source.weight_files()), bytes_in(Source(target).weight_files())
    return Outcome(report, target, calibration, stream is not None, *sizes)


def _stream(empty: PreTrainedModel, source: Source, selection: Selection) -> Stream | None:
    stream = Stream(empty, source.weight_files(), selection)
    if obstacle := stream.obstacle():
        note(f"Loading the whole float model, as it cannot be streamed: {obstacle}")
        return None
    return stream
