"""A candidate that the gate makes itself, by quantizing the reference."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from narrowbit._calibration import Progress
from narrowbit._diffusion import quantize_pipeline
from narrowbit._nn import get_scheme
from narrowbit._quality.results import Setting
from narrowbit._quality.visual.jobs import Jobs
from narrowbit._quality.visual.rendering import call_arguments
from narrowbit._quantize import log_report
from narrowbit._quantize.request import calibration_text


@dataclass(frozen=True)
class Quantization:
    scheme: str
    skip: list[str] | None
    include: list[str] | None
    attention: str | None
    prompts: list[str] | None  # to calibrate on

    def apply(self, pipeline: Any, jobs: Jobs, progress: Progress) -> None:
        """Calibration has the size and options of the jobs, but noise that none of them has."""
        seeds = (seed for seed in itertools.count() if seed not in jobs.seeds)
        calls = [
            call_arguments(pipeline, prompt, next(seeds), jobs.settings)
            for prompt in self.prompts or ()
        ]
        report = quantize_pipeline(
            pipeline,
            self.scheme,
            calibration=calls or None,
            skip=self.skip,
            include=self.include,
            attention=self.attention,
            progress=progress,
        )
        log_report(report)

    def described(self) -> dict[str, Setting]:
        fields = {**vars(self), "calibration": self.prompts, "prompts": None}
        return {name: value for name, value in fields.items() if value}


def plan_quantization(
    scheme: str,
    skip: list[str] | None,
    include: list[str] | None,
    attention: str | None,
    calibration: str | Iterable[str] | None,
) -> Quantization:
    """Checks what can be checked before the reference has spent its time."""
    prompts, activations = _calibration_prompts(calibration), get_scheme(scheme).activations
    if activations == "static" and prompts is None:
        raise ValueError(f"{scheme} needs calibration: prompts, or a file with one on each line")
    if activations == "float" and prompts is not None:
        raise ValueError(f"calibration has no use with {scheme}, which leaves activations float")
    return Quantization(scheme, skip, include, attention, prompts)


def _calibration_prompts(calibration: str | Iterable[str] | None) -> list[str] | None:
    if calibration == "self":
        raise ValueError("calibration is self, but a pipeline cannot write its own prompts")
    if isinstance(calibration, str):
        text = calibration_text(calibration)
        calibration = None if text is None else filter(None, map(str.strip, text.split("\n")))
    if calibration is None:
        return None
    prompts = list(calibration)
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise ValueError("calibration needs to hold one prompt or more, and nothing else")
    return prompts
