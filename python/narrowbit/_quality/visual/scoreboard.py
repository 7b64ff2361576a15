"""Scores pairs of pictures or of clips, one after another, and sums them up as a `Case`."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from narrowbit._quality import intervals
from narrowbit._quality.results import Case, Metric, Sample, Setting, Task
from narrowbit._quality.visual.extra import require
from narrowbit._quality.visual.faults import contrasts, faults_of
from narrowbit._quality.visual.frames import Frames, as_bytes, as_clip, is_clip, size_of
from narrowbit._quality.visual.lpips import Lpips
from narrowbit._quality.visual.pixel_scores import SSIM_WINDOW, pixel_scores

DEFAULT_LIMITS = {"image": 0.15, "video": 0.20}
_LABELS = {
    "lpips": "LPIPS",
    "noise_floor": "LPIPS noise floor",
    "flicker": "Flicker",
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
}
_HIGHER_IS_BETTER = ("psnr", "ssim")
_THUMBNAIL_SIDE = 512
_MOST_THUMBNAILS = 32  # those of the worst samples are kept


def check_shapes(first: Frames, second: Frames, first_name: str, second_name: str) -> None:
    if is_clip(first) != is_clip(second):
        clip, picture = (first_name, second_name) if is_clip(first) else (second_name, first_name)
        raise ValueError(f"{clip} is a clip, but {picture} is a single picture")
    if size_of(first) != size_of(second):
        raise ValueError(
            f"the sizes differ: {first_name} is {size_of(first)}, "
            f"but {second_name} is {size_of(second)}"
        )
    if first.shape != second.shape:
        raise ValueError(
            f"the lengths differ: {first_name} has {len(first)} frames, "
            f"but {second_name} has {len(second)}"
        )
    if min(first.shape[-3:-1]) < SSIM_WINDOW:
        raise ValueError(
            f"{first_name} is {size_of(first)}, but SSIM needs {SSIM_WINDOW} pixels each way"
        )


class Scoreboard:
    def __init__(self, lpips: Lpips, limit: float | None) -> None:
        self._lpips, self._limit = lpips, limit
        self._task: Task = "image"
        self._samples: list[Sample] = []
        self._illustrated: list[int] = []
        self._faults: dict[str, list[str]] = {}  # the samples that have each

    def add(
        self,
        name: str,
        seed: int | None,
        reference: Frames,
        candidate: Frames,
        repeat: Frames | None = None,
    ) -> None:
        """`repeat` is the reference's output under another attention back end."""
        task: Task = "video" if is_clip(reference) else "image"
        if self._samples and task != self._task:
            raise ValueError(
                f"pictures and clips have different limits, so {self._samples[0].name} and {name} "
                "need separate cases"
            )
        self._task = task
        self._lpips.check_size(reference, name)
        spans = contrasts(reference), contrasts(candidate)
        for fault in faults_of(*spans):
            self._faults.setdefault(fault, []).append(_label(name, seed))

        found = self._lpips(reference, candidate, *(() if repeat is None else (repeat,)))
        distances = _where_finite(found[0], spans[0] + spans[1])
        scores = {"lpips": float(distances.mean())}
        if repeat is not None:
            floor = _where_finite(found[1], spans[0] + contrasts(repeat))
            scores["noise_floor"] = float(floor.mean())
        scores |= pixel_scores(reference, candidate, self._lpips.device)
        worst = distances.argmax()
        thumbnails = (_thumbnail(as_clip(frames)[worst]) for frames in (reference, candidate))
        by_frame = tuple(distances.tolist()) if task == "video" else ()
        self._keep(Sample(name, seed, scores, by_frame, *thumbnails))

    def _keep(self, sample: Sample) -> None:
        samples = self._samples
        self._illustrated.append(len(samples))
        samples.append(sample)
        if len(self._illustrated) > _MOST_THUMBNAILS:
            scores = [samples[index].scores["lpips"] for index in self._illustrated]
            best = self._illustrated.pop(np.nan_to_num(scores, nan=math.inf).argmin())
            samples[best] = dataclasses.replace(samples[best], reference=None, candidate=None)

    def case(self, reference: str, candidate: str, settings: Mapping[str, Setting]) -> Case:
        metrics = [self._metric(key) for key in _LABELS]
        return Case(
            id=self._task,
            task=self._task,
            reference=reference,
            candidate=candidate,
            metrics=tuple(filter(None, metrics)),
            settings={
                "device": str(self._lpips.device),
                **settings,
                **self._lpips.settings(of_clips=self._task == "video"),
                "bootstrap_seed": intervals.SEED,
            },
            samples=tuple(self._samples),
            faults=tuple(
                f"{fault}: {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")
                for fault, names in self._faults.items()
            ),
        )

    def _metric(self, key: str) -> Metric | None:
        values = np.array([sample.scores[key] for sample in self._samples if key in sample.scores])
        if not len(values):
            return None
        limit = DEFAULT_LIMITS[self._task] if self._limit is None else self._limit
        return Metric(
            key,
            _LABELS[key],
            float(values.mean()),
            intervals.mean_interval(values),
            worst=float(values.min() if key in _HIGHER_IS_BETTER else values.max()),
            limit=limit if key == "lpips" else None,
        )


def _where_finite(distances: list[float], spans: NDArray[np.floating]) -> NDArray[np.float64]:
    """The resize works on bytes, in which NaN would pass for black."""
    return np.where(np.isfinite(spans), distances, math.nan)


def _label(name: str, seed: int | None) -> str:
    return name if seed is None else f"{name!r} with seed {seed}"


def _thumbnail(picture: Frames) -> NDArray[np.uint8]:
    image = require("PIL.Image").fromarray(as_bytes(picture))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return np.asarray(image)
