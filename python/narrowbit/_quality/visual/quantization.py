"""A candidate that the gate makes itself, by quantizing the reference."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch

from narrowbit._calibration import Progress
from narrowbit._diffusion import quantize_pipeline
from narrowbit._diffusion.calibration_file import Call, calls_in
from narrowbit._diffusion.quantizing import checked_calls, chosen_parts
from narrowbit._nn import get_scheme
from narrowbit._plan.plan import Plan, scheme_or_plan
from narrowbit._quality.options import scheme_setting
from narrowbit._quality.results import Setting
from narrowbit._quality.visual.jobs import Jobs, brief
from narrowbit._quality.visual.rendering import call_arguments, without_progress_bar
from narrowbit._quantize import log_report
from narrowbit._quantize.calibration_data import why_useless
from narrowbit._quantize.request import calibration_text, checked_plan


@dataclass(frozen=True)
class Quantization:
    scheme: str | Plan
    skip: list[str] | None
    include: list[str] | None
    attention: str | None
    calibration: list[Call] | None

    def check(self, pipeline: Any, jobs: Jobs) -> None:
        """Raises for a wrong name or call now, and not once the reference has rendered."""
        _, choice = chosen_parts(pipeline, scheme_or_plan(self.scheme), self.skip, self.include)
        checked_calls(pipeline, self._calls(pipeline, jobs), choice)

    def apply(self, pipeline: Any, jobs: Jobs, progress: Progress) -> None:
        with without_progress_bar(pipeline):
            report = quantize_pipeline(
                pipeline,
                self.scheme,
                calibration=self._calls(pipeline, jobs) or None,
                skip=self.skip,
                include=self.include,
                attention=self.attention,
                progress=progress,
            )
        log_report(report)

    def described(self) -> dict[str, Setting]:
        calls = [each if isinstance(each, str) else brief(each) for each in self.calibration or ()]
        choices = {"skip": self.skip, "include": self.include, "attention": self.attention}
        fields: dict[str, Any] = {**scheme_setting(self.scheme), **choices, "calibration": calls}
        return {name: value for name, value in fields.items() if value}

    def _calls(self, pipeline: Any, jobs: Jobs) -> list[dict[str, Any]]:
        """A prompt gets the jobs' size and options. All get noise that none of the jobs has."""
        seeds = (seed for seed in itertools.count() if seed not in jobs.seeds)
        return [
            call_arguments(pipeline, call, seed, jobs.settings)
            if isinstance(call, str)
            else {"generator": torch.Generator().manual_seed(seed), **call}
            for call, seed in zip(self.calibration or (), seeds, strict=False)
        ]


def checked_quantization(
    scheme: str | Plan,
    skip: list[str] | None,
    include: list[str] | None,
    attention: str | None,
    calibration: str | Iterable[Call] | None,
) -> Quantization:
    """Checks what can be checked before the reference has spent its time."""
    calls = calibration_calls(calibration)
    if isinstance(scheme, Plan):  # without `calls`, it is calibrated as it records
        if isinstance(calibration, str) or (calls is None and scheme.inputs is None):
            scheme, _ = checked_plan(scheme, cast(str | None, calibration))
        return Quantization(scheme, skip, include, attention, calls)
    checked = get_scheme(scheme)
    if checked.activations == "static" and calls is None:
        raise ValueError(f"{scheme} needs calibration: prompts, or a file with one on each line")
    if calls is not None and (why := why_useless(checked)):
        raise ValueError(f"calibration has no use with {why}")
    return Quantization(scheme, skip, include, attention, calls)


def calibration_calls(calibration: str | Iterable[Call] | None) -> list[Call] | None:
    if calibration == "self":
        raise ValueError("calibration is self, but a pipeline cannot write its own prompts")
    if isinstance(calibration, str):
        text = calibration_text(calibration)
        calibration = None if text is None else calls_in(calibration, text)
    if calibration is None:
        return None
    calls: list[Call] = [dict(calibration)] if isinstance(calibration, Mapping) else [*calibration]
    if not calls or not all(isinstance(call, str | dict) for call in calls):
        raise ValueError("calibration needs to hold prompts, or dicts of the pipeline's keywords")
    return calls
