"""The plot of quality against size or time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from narrowbit._quality.reports import wording
from narrowbit._quality.reports.page.axes import DecadeScale, LinearScale, axis, key
from narrowbit._quality.reports.page.charts import level, percent
from narrowbit._quality.reports.page.markup import Html, note, tag
from narrowbit._quality.results import Metric
from narrowbit._quality.tuning_results import PlanPoint, Tuning
from narrowbit._sizes import byte_unit

_DECADES = 3  # more would crowd the measured plans, which lie close to the limit
# Shapes differ as well as colours. Each is centred on the origin, in pixels.
_SHAPES = {
    "unquantized": "M-5-5H5V5H-5Z",
    "searched": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "gated": "M0-6.5 6.5 0 0 6.5-6.5 0Z",
    "chosen": "M0-10 2.8-3.9 9.5-3.1 4.6 1.5 5.9 8.1 0 4.8-5.9 8.1-4.6 1.5-9.5-3.1-2.8-3.9Z",
    "broken": "M0-7 7 5H-7Z",
}


@dataclass(frozen=True)
class _Frame:
    is_timed: bool
    origin: float  # the float model's value
    across: LinearScale
    up: DecadeScale

    def height(self, value: float) -> float:
        return self.up.share(value - self.origin)

    def position(self, plan: PlanPoint) -> tuple[float, float]:
        """As shares of the plot's width and height, from its top left."""
        return self.across.share(_cost(plan, self.is_timed)), 1 - self.height(plan.value)


def trade_off_plot(tuning: Tuning, metric: Metric, plan_name: str) -> Iterator[Html]:
    frame = _frame(tuning, metric.limit)
    cost_name = "Layer time" if frame.is_timed else "Size"
    title = f"{cost_name} against quality"
    yield tag("h4", title)
    yield note(
        "Lower left is better. The vertical scale is logarithmic in the distance from the float "
        f"model's {frame.origin:g}, and linear in its lowest step."
    )
    drawn = [*_lines(tuning, metric, frame), *_marks(tuning, metric, frame, plan_name)]
    steps = len(frame.up.ticks) - 1
    grid = [level(step / steps, "grid") for step in range(steps + 1)]
    grid += [_upright(frame.across.share(tick), "grid") for tick in frame.across.ticks]
    heights = (tag("span", f"{frame.origin + tick:.10g}") for tick in reversed(frame.up.ticks))
    unit, size = _unit(frame)
    yield tag(
        "div",
        note(metric.label),
        tag("div", *heights, class_="ticks"),
        tag("svg", *grid, *(shape for shape, _, _ in drawn), role="img", aria_label=title),
        axis((frame.across.share(tick), f"{tick / size:g}") for tick in frame.across.ticks),
        note(f"{cost_name}, {unit}"),
        class_="chart plot",
    )
    yield key(dict.fromkeys((symbol, meaning) for _, symbol, meaning in drawn))


def _frame(tuning: Tuning, limit: float | None) -> _Frame:
    measured = [tuning.float_model, *tuning.searched, *tuning.gated]
    plans = [*measured, *tuning.estimates]
    is_timed = tuning.goal == "speed" and math.isfinite(_cost(tuning.float_model, True))
    costs = [cost for plan in plans if math.isfinite(cost := _cost(plan, is_timed))]
    if tuning.max_bytes is not None and not is_timed:
        costs.append(tuning.max_bytes)
    origin = tuning.float_model.value if math.isfinite(tuning.float_model.value) else 0.0
    decisive = [plan.value for plan in tuning.gated] + ([] if limit is None else [limit])
    up = DecadeScale.around(
        (plan.value - origin for plan in plans), _DECADES, (value - origin for value in decisive)
    )
    return _Frame(is_timed, origin, LinearScale.around(costs), up)


def _lines(tuning: Tuning, metric: Metric, frame: _Frame) -> Iterator[tuple[Html, Html, str]]:
    """Each shape, with its symbol and meaning for the key."""
    places = [frame.position(plan) for plan in tuning.estimates if math.isfinite(plan.value)]
    if points := " ".join(f"{x:.4f},{y:.4f}" for x, y in places if math.isfinite(x)):
        # A polyline takes no percentages, so it gets a unit square that is stretched to fit.
        line = tag("polyline", points=points, class_="estimated")
        curve = tag("svg", line, viewBox="0 0 1 1", preserveAspectRatio="none")
        yield curve, level(0.5, "estimated"), "Estimated"
    if metric.limit is not None and math.isfinite(metric.limit):
        line = level(frame.height(metric.limit), "limit")
        yield line, level(0.5, "limit"), f"Limit, {wording.limit_of(metric)}"
    if tuning.max_bytes is not None and not frame.is_timed:
        line = _upright(frame.across.share(tuning.max_bytes), "budget")
        yield line, _upright(0.5, "budget"), f"Size budget, {wording.size(tuning.max_bytes)}"


def _marks(
    tuning: Tuning, metric: Metric, frame: _Frame, plan_name: str
) -> Iterator[tuple[Html, Html, str]]:
    for style, meaning, plans in (
        ("unquantized", "Float model", (tuning.float_model,)),
        ("searched", "Measured by the search", tuning.searched),
        ("gated", "Measured by the gate", tuning.gated[:-1]),
        ("chosen", f"{plan_name}, by the gate", tuning.gated[-1:]),
    ):
        for plan in plans:
            x, y = frame.position(plan)
            if not math.isfinite(x):
                continue
            costs = filter(None, (wording.size(plan.weight_bytes), wording.duration(plan.seconds)))
            title = f"{meaning}: {', '.join(costs)}, {metric.label} {wording.figure(plan.value)}"
            is_finite = math.isfinite(plan.value)
            shape, shown = (style, meaning) if is_finite else ("broken", "NaN or infinite")
            yield _mark(shape, x, y, tag("title", title)), _mark(shape, 0.5, 0.5), shown


def _mark(style: str, x: float, y: float, *content: Html) -> Html:
    shape = tag("path", *content, d=_SHAPES[style], class_=style)
    return tag("svg", shape, x=percent(x), y=percent(y))


def _upright(share: float, style: str) -> Html:
    return tag("line", x1=percent(share), x2=percent(share), y1=0, y2="100%", class_=style)


def _cost(plan: PlanPoint, is_timed: bool) -> float:
    if not is_timed:
        return plan.weight_bytes
    return math.nan if plan.seconds is None else plan.seconds


def _unit(frame: _Frame) -> tuple[str, float]:
    largest = frame.across.ticks[-1]
    if frame.is_timed:
        return ("s", 1.0) if largest >= 1 else ("ms", 1e-3)
    return byte_unit(largest)
