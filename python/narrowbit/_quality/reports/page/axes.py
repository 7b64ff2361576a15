"""Scales that place a value between 0 and 1, and the labels and keys that explain them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from narrowbit._quality.reports.page.charts import percent, round_step
from narrowbit._quality.reports.page.markup import Html, tag

_MOST_STEPS = 5


@dataclass(frozen=True)
class LinearScale:
    ticks: tuple[float, ...]

    @classmethod
    def around(cls, values: Sequence[float]) -> "LinearScale":
        low, high = min(values), max(values)
        step = round_step((high - low or high or 1) / _MOST_STEPS)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls(tuple(step * index for index in range(first, last + 1)))

    def share(self, value: float) -> float:
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class DecadeScale:
    """Each tick is ten times the last, but the first is 0 and the step from it is linear."""

    ticks: tuple[float, ...]

    @classmethod
    def around(
        cls, values: Iterable[float], decades: int, resolved: Iterable[float] = ()
    ) -> "DecadeScale":
        """Spans at most `decades`, unless more keep all of `resolved` out of the linear step."""
        needed = _exponents(resolved)
        exponents = _exponents(values) + needed or [-1.0]
        top = math.ceil(max(exponents))
        bottom = math.floor(min([max(min(exponents), top - decades), *needed]))
        return cls((0.0, *(10.0**exponent for exponent in range(bottom, top + 1))))

    def share(self, value: float) -> float:
        """NaN and infinity are at the top, and what is negative is at 0."""
        if not value < math.inf:
            return 1.0
        ratio = max(value, 0) / self.ticks[1]
        return (ratio if ratio < 1 else 1 + math.log10(ratio)) / (len(self.ticks) - 1)


def axis(labels: Iterable[tuple[float, str]]) -> Html:
    """Takes each label with its share of the way from left to right."""
    spans = (tag("span", text, style=f"left:{percent(share)}") for share, text in labels)
    return tag("div", *spans, class_="axis")


def key(entries: Iterable[tuple[Html, str]], style: str = "key") -> Html:
    """Takes each SVG shape with its meaning."""
    items = (tag("li", tag("svg", shape), meaning) for shape, meaning in entries)
    return tag("ul", *items, class_=style)


def _exponents(values: Iterable[float]) -> list[float]:
    # Rounded, or 1.01 - 1 would take one decade more than 0.01.
    return [round(math.log10(value), 9) for value in values if 0 < value < math.inf]
