"""Charts laid out in percentages, so that their text keeps its size on any screen."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from narrowbit._quality.reports.page.markup import Html, tag
from narrowbit._quality.reports.wording import figure
from narrowbit._quality.results import LayerError

_MOST_STEPS = 4
_MOST_WITH_GAPS = 100


def column_chart(
    values: Sequence[float],
    names: Sequence[str],
    *,
    title: str,
    marked: Collection[int] = (),
    limit: float | None = None,
) -> Html:
    """A column for each value, with the first and the last named below and the rest on hover."""
    ticks = _ticks(_largest([*values, limit or 0]))
    top, slot = ticks[-1], 1 / len(values)
    is_dense = len(values) > _MOST_WITH_GAPS
    gap = 0 if is_dense else 0.2 * slot
    shapes = [level(tick / top, "grid") for tick in ticks]
    # A marked column has an outline, to show when it is under a pixel wide. Draw those last.
    for index in sorted(range(len(values)), key=lambda index: index in marked):
        value = values[index]
        height = _share(value, top)
        shapes.append(
            tag(
                "rect",
                tag("title", f"{names[index]}: {figure(value)}"),
                x=percent(index * slot + gap / 2),
                y=percent(1 - height),
                width=percent(slot - gap),
                height=percent(height),
                class_=_colour(value, index in marked),
            )
        )
    if limit is not None and math.isfinite(limit):
        shapes.append(level(limit / top, "limit"))
    return tag(
        "div",
        tag("div", *(tag("span", f"{tick:g}") for tick in reversed(ticks)), class_="ticks"),
        tag("svg", *shapes, role="img", aria_label=title),
        tag("div", *(tag("span", *breakable(names[end])) for end in (0, -1)), class_="ends"),
        class_="chart dense" if is_dense else "chart",
    )


def layer_bars(layers: Sequence[LayerError], *, marked: bool) -> Html:
    """A named bar for each layer."""
    top = _largest(layer.error for layer in layers)
    rows = []
    for layer in layers:
        length = f"width:{percent(_share(layer.error, top))}"
        bar = tag("span", class_=_colour(layer.error, marked), style=length)
        name = tag("span", *breakable(layer.name), " ", tag("small", layer.scheme), class_="name")
        error = tag("span", figure(layer.error), class_="figure")
        rows.append(tag("div", name, tag("span", bar, class_="track"), error))
    return tag("div", *rows, class_="bars")


def breakable(name: str) -> Iterator[str]:
    """Lets a long name wrap at its dots and underscores."""
    for piece in re.split(r"(?<=[._])", name):
        yield from (piece, tag("wbr"))


def round_step(least: float) -> float:
    """The first of 1, 2, 5, 10 and so on, at any power of ten, that is at least `least`."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * size for size in (1, 2, 5, 10, 20) if unit * size >= least)


def _largest(values: Iterable[float]) -> float:
    return max((value for value in values if 0 < value < math.inf), default=1.0)


def _ticks(largest: float) -> list[float]:
    """Round values from 0 to at least `largest`."""
    step = round_step(largest / _MOST_STEPS)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _share(value: float, top: float) -> float:
    return max(value, 0) / top if math.isfinite(value) else 1.0


def _colour(value: float, is_marked: bool) -> str:
    if not math.isfinite(value):
        return "broken"
    return "marked" if is_marked else "plain"


def level(share: float, style: str) -> Html:
    height = percent(1 - share)
    return tag("line", x1=0, x2="100%", y1=height, y2=height, class_=style)


def percent(share: float) -> str:
    return f"{share:.3%}"
