"""What `tune` found on its way to a plan, as plain data that a report shows beside the gate's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Goal = Literal["size", "speed"]


@dataclass(frozen=True)
class PlanPoint:
    """One plan's costs, and its value of the metric that is limited."""

    weight_bytes: int  # of the whole model or pipeline
    seconds: float | None  # that its layers take in one call; measured only for the goal `speed`
    value: float


@dataclass(frozen=True)
class Sensitivity:
    """The estimated harm of quantizing one part alone: layers that share a scheme, or attention."""

    kind: Literal["layers", "attention"]
    modules: tuple[str, ...]
    harms: Mapping[str, float]  # by scheme, fewest bits first; float does none
    chosen: str  # a scheme, or "float"


@dataclass(frozen=True)
class Tuning:
    goal: Goal
    metric: str  # the key of the case's metric that the points' values are of
    max_bytes: int | None
    float_model: PlanPoint
    estimates: tuple[PlanPoint, ...]  # the best plan at each cost, cheapest first
    searched: tuple[PlanPoint, ...]  # measured on the search's own data
    gated: tuple[PlanPoint, ...]  # measured by the gate; the last is the case's candidate
    harm: str  # what a harm is, such as "KL (nats)"
    sensitivities: tuple[Sensitivity, ...]  # in the model's order
    shares: Mapping[str, float]  # of the weights that could be quantized, by scheme and "float"
