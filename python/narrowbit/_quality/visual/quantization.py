"""A candidate that the gate makes itself, by quantizing the reference."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from narrowbit._calibration import Progress
from narrowbit._diffusion import quantize_pipeline
from narrowbit._nn import get_scheme
from narrowbit._quality.results import Setting
from narrowbit._quality.visual.jobs import Jobs, checked_list
from narrowbit._quality.visual.rendering import call_arguments
from narrowbit._quantize import log_report
from narrowbit._quantize.request import calibration_text
from narrowbit._quantize.selection import checked_entries


@dataclass(frozen=True)
class Quantization:
    scheme: str
    skip: list[str]
    include: list[str]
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
    has_candidate: bool,
    scheme: str | None,
    *,
    skip: Iterable[str] | None,
    include: Iterable[str] | None,
    attention: str | None,
    calibration: str | Iterable[str] | None,
) -> Quantization | None:
    """Checks what can be checked before the reference has spent its time."""
    if has_candidate == (scheme is not None):
        raise ValueError("the gate needs either a candidate or a scheme, and not both")
    if scheme is None:
        given = {"skip": skip, "include": include, "attention": attention}
        for name, value in (given | {"calibration": calibration}).items():
            if value:
                raise ValueError(f"{name} goes with a scheme, and cannot change a candidate")
        return None
    prompts, activations = _calibration_prompts(calibration), get_scheme(scheme).activations
    if activations == "static" and prompts is None:
        raise ValueError(f"{scheme} needs calibration: prompts, or a file with one on each line")
    if activations == "float" and prompts is not None:
        raise ValueError(f"calibration has no use with {scheme}, which leaves activations float")
    entries = checked_entries("skip", skip), checked_entries("include", include)
    return Quantization(scheme, *entries, attention, prompts)


def _calibration_prompts(calibration: str | Iterable[str] | None) -> list[str] | None:
    if calibration == "self":
        raise ValueError("calibration is self, but a pipeline cannot write its own prompts")
    if isinstance(calibration, str):
        if (text := calibration_text(calibration)) is None:
            return None
        calibration = [*dict.fromkeys(filter(None, map(str.strip, text.splitlines())))]
    return checked_list(calibration, str, "calibration")
