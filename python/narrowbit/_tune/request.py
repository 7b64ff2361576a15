"""What `tune` is asked for, checked before any weight is read."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

from narrowbit._plan.plan import LAYER_SCHEMES
from narrowbit._quality import options as gate_options
from narrowbit._quality.options import Kind, Spelling, Values, checked
from narrowbit._quality.tuning_results import Goal
from narrowbit._selection.patterns import FLOAT

# The key of the gate's metric that each option limits.
_METRICS = {"max_kl": "kl_mean", "max_ppl_ratio": "perplexity_ratio", "max_lpips": "lpips"}
_UNITS = {
    f"{prefix}{binary}b": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for binary in ("", "i")
} | {"b": 1}


def _read_size(value: Any) -> int | None:
    """In a string, a number alone could be meant in any unit, unless it is huge."""
    if isinstance(value, str):
        match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) ?([a-z]*)", value.strip().lower())
        unit = match and (match[2] or ("b" if float(match[1]) >= 1e4 else ""))
        value = float(match[1]) * _UNITS[unit] if match and unit in _UNITS else None
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return int(value) if is_number and 1 <= value < 2**62 else None


_OWN_OPTIONS = {
    "goal": gate_options.one_of(("size", "speed")),
    "max_size": Values("a size with its unit, such as 150MB or 4.5GB", _read_size),
    "schemes": gate_options.one_or_more(
        gate_options.one_of(name for name in LAYER_SCHEMES if name != FLOAT)
    ),
    "tokens_per_call": gate_options.count_from(1),
}


@dataclass(frozen=True)
class Request:
    metric: str
    limit: float | None
    max_bytes: int | None
    goal: Goal
    schemes: list[str] | None
    tokens_per_call: int
    calibration: Any
    skip: list[str]
    device: str | None
    gate: dict[str, Any]  # the options that only the gate reads

    @classmethod
    def checked(cls, kind: Kind, given: Mapping[str, Any], spell: Spelling) -> Self:
        own = {
            name: checked(spell(name), given[name], values)
            for name, values in _OWN_OPTIONS.items()
            if given.get(name) is not None
        }
        rest = {name: value for name, value in given.items() if name not in _OWN_OPTIONS}
        gate = gate_options.checked_options(rest, spell)
        gate_options.check_kind([kind], gate, spell)
        limits = {name: gate.pop(name) for name in _METRICS if name in gate}
        _check_question(kind, limits, own, spell)
        default = "max_kl" if kind == "language models" else "max_lpips"
        name, limit = next(iter(limits.items()), (default, None))
        if isinstance(calibration := gate.pop("calibration", None), str) and calibration == "none":
            raise ValueError(f"{spell('calibration')} is none, but a search needs data")
        return cls(
            _METRICS[name],
            limit,
            own.get("max_size"),
            own.get("goal", "size"),
            own.get("schemes"),
            own.get("tokens_per_call", 1),
            calibration,
            gate.pop("skip", []),
            gate.pop("device", None),
            gate,
        )

    def score(self, value: float) -> float:
        """The metric on a scale where the float model has 0, and that of KL for perplexity."""
        if self.metric != "perplexity_ratio":
            return value
        return -math.inf if value == 0 else math.log(value)

    def value(self, score: float) -> float:
        return math.exp(min(score, 700)) if self.metric == "perplexity_ratio" else score


def _check_question(
    kind: Kind, limits: Mapping[str, float], own: Mapping[str, Any], spell: Spelling
) -> None:
    if len(limits) > 1:
        raise ValueError(f"give one limit on quality, not {' and '.join(map(spell, limits))}")
    if not limits and "max_size" not in own:
        names = ("max_kl", "max_ppl_ratio") if kind == "language models" else ("max_lpips",)
        raise ValueError(f"give a limit: {', '.join(map(spell, names))} or {spell('max_size')}")
    if limits.get("max_ppl_ratio", 1) < 1:
        raise ValueError(
            f"{spell('max_ppl_ratio')} is {limits['max_ppl_ratio']}, but the float model has 1; "
            "1.02 allows 2% more"
        )
    is_speed = own.get("goal") == "speed"
    if is_speed and "max_size" in own:
        raise ValueError(f"{spell('max_size')} asks for the best quality, and not for speed")
    if "tokens_per_call" in own and not (is_speed and kind == "language models"):
        raise ValueError(
            f"{spell('tokens_per_call')} is for language models with {spell('goal')} speed"
        )
