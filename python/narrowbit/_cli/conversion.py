"""The work of `narrowbit quantize`. Whatever can be checked is, before the weights are read."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from narrowbit._attention.models import CHOICES as ATTENTION_CHOICES
from narrowbit._calibration import text_windows
from narrowbit._checkpoint.files import Source, read_json_object
from narrowbit._checkpoint.folder import check_destination
from narrowbit._checkpoint.formats import WRITERS
from narrowbit._checkpoint.saving import save_with
from narrowbit._checkpoint.streaming import Stream
from narrowbit._cli import models
from narrowbit._cli.terminal import note, progress_display
from narrowbit._cli.text_file import read_text
from narrowbit._nn import SCHEMES, Scheme
from narrowbit._quantize import Report, quantize_with_report
from narrowbit._quantize.selection import select_layers

_JSON_VERSION = 1
# What prepares pictures and sound. Copied, since loading them needs packages that we do not.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


@dataclass(frozen=True)
class Conversion:
    report: Report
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
    scheme_name: str,
    output: str,
    calibration: str | None,
    skip: list[str] | None,
    attention: str | None,
    format: str | None,
    force: bool,
    device_name: str | None,
) -> Conversion:
    scheme = _checked_scheme(scheme_name, calibration)
    if attention is not None and attention not in ATTENTION_CHOICES:
        raise ValueError(f"--attention is {attention!r}, but must be int8")
    holding = [name for name, writer in WRITERS.items() if writer.holds(scheme)]
    if format is not None and format not in holding:
        raise ValueError(
            f"--format is {format!r}, but must be {' or '.join(holding)} for {scheme_name}"
        )
    device = models.choose_device(device_name)
    text = _calibration_text(calibration)
    source = Source(model_name)
    target = check_destination(output, force=force, source=source.name)
    if read_json_object(source.config_file()).get("quantization_config"):
        raise ValueError(f"{model_name} is quantized already; start from the float model")

    with models.quiet_transformers():
        tokenizer = models.load_tokenizer(source)
        if text is not None and tokenizer is None:
            raise ValueError(f"{model_name} has no tokenizer, which --calibration FILE needs")
        model = models.load_model(source, torch.device("meta"))
        calibration = calibration or _default_calibration(model, scheme)
        stream = _stream(model, source, scheme, skip) if calibration == "none" else None
        if stream is None:
            model = models.load_model(source, device)
        inputs: Any = "self" if calibration == "self" else None
        if text is not None:
            inputs = text_windows(tokenizer, text, model=model)
            if model.config.is_encoder_decoder:  # it makes the decoder's input from the labels
                inputs = [{"input_ids": ids, "labels": ids} for ids in inputs]
        with progress_display() as progress, _explaining_failed_inputs():
            report = quantize_with_report(
                model,
                scheme,
                calibration=inputs,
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
            add_files = partial(_add_preprocessing, source, tokenizer)
            save_with(model, target, add_files, format=format, force=force, write_model=write_model)
    sizes = _weight_bytes(source), _weight_bytes(Source(target))
    return Conversion(report, target, calibration, stream is not None, *sizes)


def _stream(
    empty: PreTrainedModel, source: Source, scheme: Scheme, skip: list[str] | None
) -> Stream | None:
    selection = select_layers(empty, scheme, skip, is_loaded=False)
    stream = Stream(empty, source.weight_files(), selection)
    if obstacle := stream.obstacle():
        note(f"Loading the whole float model, as it cannot be streamed: {obstacle}")
        return None
    return stream


def _checked_scheme(name: str, calibration: str | None) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"--scheme is {name!r}, but must be one of {', '.join(SCHEMES)}")
    scheme = SCHEMES[name]
    if scheme.activations == "static" and calibration == "none":
        raise ValueError(f"--calibration is none, but {name} needs a FILE or self")
    if scheme.activations == "float" and calibration not in (None, "none"):
        raise ValueError(f"--calibration has no use with {name}, which leaves activations float")
    return scheme


def _calibration_text(calibration: str | None) -> str | None:
    if calibration is None or calibration in ("self", "none"):
        return None
    path = os.path.expanduser(calibration)
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"calibration file {calibration!r} does not exist; give a text file, self or none"
        )
    return read_text(Path(path))


def _default_calibration(model: PreTrainedModel, scheme: Scheme) -> str:
    is_static = scheme.activations == "static"
    if models.writes_text(model) and not model.config.is_encoder_decoder:
        return "self" if is_static or scheme.activations == "token" else "none"
    if is_static:
        raise ValueError(
            f"{scheme.name} needs --calibration FILE, as a {type(model).__name__} "
            "cannot sample its own text"
        )
    return "none"


@contextlib.contextmanager
def _explaining_failed_inputs() -> Iterator[None]:
    """Calibration adds a note to whatever the float model raises on one of its inputs."""
    try:
        yield
    except Exception as error:
        if notes := getattr(error, "__notes__", None):
            raise ValueError(f"{notes[-1]}: {error!r}") from error
        raise


def _add_preprocessing(source: Source, tokenizer: Any | None, folder: Path) -> None:
    if tokenizer is not None:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library reports a full disk as plain Exception
            raise OSError(f"could not write the tokenizer: {error}") from error
    for name in _PROCESSOR_FILES:
        if file := source.find(name):
            shutil.copyfile(file, folder / name)


def _weight_bytes(source: Source) -> int:
    return sum(file.stat().st_size for file in source.weight_files())
