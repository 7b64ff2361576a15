"""What a gate found, as plain data that every report is drawn from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from narrowbit._quality.tuning_results import Tuning

Task = Literal["text", "image", "video"]
Setting = str | int | float | bool | None | list[str] | list[int]


@dataclass(frozen=True)
class Metric:
    """A figure over all of a case's samples. With a `limit`, a higher value or NaN fails."""

    key: str  # its name in JSON, such as `kl_mean`
    label: str
    value: float
    interval: tuple[float, float] | None = None  # 95%; a single sample has none
    worst: float | None = None
    limit: float | None = None

    @property
    def passed(self) -> bool:
        return self.limit is None or self.value <= self.limit


@dataclass(frozen=True)
class Cost:
    """What running one of the two models took."""

    seconds: float
    peak_bytes: int | None
    weight_bytes: int
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Sample:
    """One pair of pictures or clips."""

    name: str  # the prompt, or the file's name
    seed: int | None
    scores: Mapping[str, float]  # by the key of the metric
    frame_lpips: tuple[float, ...] = ()  # of a clip
    # 8-bit RGB [height, width, 3] for the page, reduced in size; of a clip, its worst frame.
    reference: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)
    candidate: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Passage:
    """A stretch of text on which the two models differ most."""

    context: str
    tokens: tuple[str, ...]
    kl: tuple[float, ...]  # of the prediction of each token


@dataclass(frozen=True)
class LayerError:
    """The relative error of one quantized layer's output."""

    name: str
    scheme: str
    error: float


@dataclass(frozen=True)
class Case:
    """One comparison of a candidate with its reference."""

    id: str
    task: Task
    reference: str
    candidate: str
    metrics: tuple[Metric, ...] = ()
    settings: Mapping[str, Setting] = field(default_factory=dict)  # device, seeds, backbone...
    reference_cost: Cost | None = None
    candidate_cost: Cost | None = None
    samples: tuple[Sample, ...] = ()
    passages: tuple[Passage, ...] = ()
    layers: tuple[LayerError, ...] = ()
    faults: tuple[str, ...] = ()  # these fail it whatever the metrics say, as blank output does
    error: str | None = None  # why it could not be run
    tuning: Tuning | None = None  # if `tune` made the candidate

    @property
    def passed(self) -> bool:
        is_judged = any(metric.limit is not None for metric in self.metrics)
        is_sound = self.error is None and not self.faults
        return is_judged and is_sound and all(metric.passed for metric in self.metrics)
