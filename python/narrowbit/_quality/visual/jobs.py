"""What both pipelines are to render, and the running of it."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from narrowbit._calibration import Progress
from narrowbit._quality.costs import Meter
from narrowbit._quality.results import Cost, Setting
from narrowbit._quality.visual.frames import Frames, as_bytes, is_clip
from narrowbit._quality.visual.rendering import (
    RenderSettings,
    call_arguments,
    call_parameters,
    prompt_keyword,
    render,
)

DEFAULT_PROMPTS = (
    "a cup of coffee on a wooden table, morning light",
    "a portrait of an old fisherman mending a net, close up",
    "a red fox walking through a snowy birch forest",
    'a busy street at night in the rain, with a neon sign that reads "OPEN"',
)
DEFAULT_SEED = 42


@dataclass(frozen=True)
class Jobs:
    """Every prompt with every seed."""

    prompts: list[str]
    seeds: list[int]
    settings: RenderSettings
    steps: int | None  # if the pipeline's default can be told

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return itertools.product(self.prompts, self.seeds)

    def __len__(self) -> int:
        return len(self.prompts) * len(self.seeds)

    def described(self) -> dict[str, Setting]:
        options = [f"{name}={brief(value)}" for name, value in self.settings.options.items()]
        described: dict[str, Setting] = {"seeds": self.seeds, "steps": self.steps}
        return described | {"options": options} if options else described


def brief(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    return f"tensor{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def plan_jobs(
    pipeline: Any, prompts: list[str] | None, seeds: list[int] | None, settings: RenderSettings
) -> Jobs:
    """By default there are four samples, which is the least that gives a useful interval."""
    for name, items in (("prompts", prompts), ("seeds", seeds)):
        if items == []:
            raise ValueError(f"there are no {name}")
        if items and len(set(items)) < len(items):  # repeats would narrow the interval for nothing
            raise ValueError(
                f"the {name} hold {Counter(items).most_common(1)[0][0]!r} twice or more"
            )
    keyword, count = prompt_keyword(pipeline, settings), len(DEFAULT_PROMPTS)
    defaults = {"prompt": DEFAULT_PROMPTS, "class_labels": map(str, range(count)), None: [""]}
    steps = settings.steps or settings.options.get("num_inference_steps")
    jobs = Jobs(
        prompts or list(defaults[keyword]),
        seeds or list(range(DEFAULT_SEED, DEFAULT_SEED + (1 if keyword else count))),
        settings,
        steps or getattr(call_parameters(pipeline).get("num_inference_steps"), "default", None),
    )
    for prompt, seed in jobs:  # so that the last one does not fail an hour from now
        call_arguments(pipeline, prompt, seed, settings)
    return jobs


class Runner:
    """Renders with one pipeline, and measures what that costs."""

    def __init__(self, pipeline: Any, jobs: Jobs, stage: str, progress: Progress) -> None:
        self._pipeline, self._jobs, self._stage, self._progress = pipeline, jobs, stage, progress
        parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        device = pipeline._execution_device
        self._meter = self._first_meter = Meter(parts, device)
        # Resident pages rise once as libraries start up, and that would count as a saving.
        if device.type == "cpu" and len(jobs) > 1:
            self._first_meter = Meter(parts, device)

    def outputs(
        self, around_first: contextlib.AbstractContextManager[Any] | None = None
    ) -> Iterator[Frames]:
        for done, (prompt, seed) in enumerate(self._jobs):
            self._progress(self._stage, done, len(self._jobs))
            meter = self._meter if done else self._first_meter
            with (None if done else around_first) or contextlib.nullcontext(), meter.measuring():
                frames = self._render(prompt, seed)
            yield _as_delivered(frames)
        self._progress(self._stage, len(self._jobs), len(self._jobs))

    def cost(self) -> Cost:
        seconds = sum(meter.seconds for meter in {self._meter, self._first_meter})
        return dataclasses.replace(self._meter.cost(), seconds=seconds)

    def _render(self, prompt: str, seed: int) -> Frames:
        try:
            return render(self._pipeline, prompt, seed, self._jobs.settings)
        except (ImportError, OSError, ValueError):
            raise
        except Exception as error:
            # A size or an option that does not suit the model trips it up in any way.
            kind = type(self._pipeline).__name__
            # Older pipelines hand their output to NumPy uncast.
            advice = "; try --dtype fp32" if "BFloat16" in str(error) else ""
            raise ValueError(
                f"{kind} failed on {prompt!r} with seed {seed}: {error!r}{advice}"
            ) from error


def _as_delivered(frames: Frames) -> Frames:
    """Pictures are scored as the bytes that a user gets, and clips unrounded, as in vllm-omni."""
    return frames if is_clip(frames) or not np.isfinite(frames).all() else as_bytes(frames)
