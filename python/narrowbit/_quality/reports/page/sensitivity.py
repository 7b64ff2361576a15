"""Maps of a model, with a column for each block and a row for each kind of layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from narrowbit._quality.reports.page.axes import DecadeScale, axis, key
from narrowbit._quality.reports.page.charts import breakable, percent, round_step
from narrowbit._quality.reports.page.markup import Html, note, tag
from narrowbit._quality.reports.parts import Place, part_name, place_of
from narrowbit._quality.reports.tuning_tables import weighed_schemes
from narrowbit._quality.reports.wording import figure
from narrowbit._quality.tuning_results import Sensitivity, Tuning

_DECADES = 4
_SCHEME_COLOURS = 4
_MOST_WITH_GAPS = 64
_AXIS_CHARACTERS = 32  # that fit a phone, with the gaps between labels


@dataclass(frozen=True)
class _Paint:
    colour: str  # a class
    style: str | None = None

    def rect(self, left: float = 0, width: float = 1, title: str = "") -> Html:
        return tag(
            "rect",
            tag("title", title) if title else "",
            x=percent(left),
            width=percent(width),
            height="100%",
            class_=f"swatch {self.colour}",
            style=self.style,
        )


@dataclass(frozen=True)
class _Cell:
    part: Sensitivity
    paint: _Paint
    reading: str

    def rect(self, left: float = 0, width: float = 1) -> Html:
        return self.paint.rect(left, width, f"{part_name(self.part)}: {self.reading}")


def share_bar(tuning: Tuning) -> Iterator[Html]:
    shares = {name: share for name, share in tuning.shares.items() if share > 0}
    if not shares:
        return
    paints, left, pieces = _scheme_paints(tuning), 0.0, []
    for name, share in shares.items():
        pieces.append(paints[name].rect(left, share, f"{name}: {share:.1%}"))
        left += share
    yield tag("svg", *pieces, class_="shares", role="img", aria_label="Shares of the weights")
    yield key((paints[name].rect(), name) for name in shares)


def harm_maps(tuning: Tuning) -> Iterator[Html]:
    """One map for each scheme, all on one scale."""
    parts = tuning.sensitivities
    harms = [harm for part in parts for harm in part.harms.values()]
    scale = DecadeScale.around(harms, _DECADES)
    ticks = (tag("span", _power(tick)) for tick in scale.ticks)
    ramp = tag("div", class_="ramp harms"), tag("div", *ticks, class_="levels")
    yield tag(
        "div",
        note(f"The estimated harm of quantizing one part alone, as {tuning.harm}."),
        tag("div", *ramp, class_="scale wide"),
        class_="legend",
    )
    if not all(map(math.isfinite, harms)):
        yield key([(_harm_paint(math.nan, scale).rect(), "NaN or infinite")])
    for scheme in weighed_schemes(tuning):
        weighed = ((part, part.harms[scheme]) for part in parts if scheme in part.harms)
        cells = [_Cell(part, _harm_paint(harm, scale), figure(harm)) for part, harm in weighed]
        yield tag("div", tag("h4", f"Harm in {scheme}"), *_maps(cells, parts), class_="maps")


def choice_map(tuning: Tuning) -> Iterator[Html]:
    parts, paints = tuning.sensitivities, _scheme_paints(tuning)
    used = {part.chosen for part in parts}
    legend = key((paint.rect(), name) for name, paint in paints.items() if name in used)
    cells = [_Cell(part, paints[part.chosen], part.chosen) for part in parts]
    yield tag("div", tag("h4", "Scheme in the plan"), legend, *_maps(cells, parts), class_="maps")


def _power(tick: float) -> str:
    return f"1e{math.log10(tick):.0f}" if 0 < tick < 0.01 else f"{tick:g}"


def _harm_paint(harm: float, scale: DecadeScale) -> _Paint:
    if not math.isfinite(harm):
        return _Paint("unknown")
    return _Paint("harm", f"--at:{scale.share(harm):.1%}")


def _scheme_paints(tuning: Tuning) -> dict[str, _Paint]:
    chosen = (part.chosen for part in tuning.sensitivities)
    names = dict.fromkeys([*weighed_schemes(tuning), *tuning.shares, *chosen])
    names.pop("float", None)
    paints = {name: _Paint(f"scheme{at % _SCHEME_COLOURS}") for at, name in enumerate(names)}
    return paints | {"float": _Paint("float")}


def _maps(cells: Sequence[_Cell], parts: Sequence[Sensitivity]) -> Iterator[Html]:
    """A grid for each stack of blocks, then the rest. Columns are of all `parts`, to line up."""
    places = [place for place in map(place_of, parts) if place]
    placed = [(place_of(cell.part), cell) for cell in cells]
    for stack in dict.fromkeys(place.stack for place in places):
        if inside := [(place, cell) for place, cell in placed if place and place.stack == stack]:
            yield _grid(stack, [place.block for place in places if place.stack == stack], inside)
    if outside := [cell for place, cell in placed if place is None]:
        yield key(((cell.rect(), part_name(cell.part)) for cell in outside), "key loose")


def _grid(
    stack: str, blocks: Sequence[tuple[int, ...]], cells: Sequence[tuple[Place, _Cell]]
) -> Html:
    # A layer beside a nested stack, as a U-Net's `proj_in` is, joins that stack's first column.
    depth = max(map(len, blocks))
    padded = {block: block + (0,) * (depth - len(block)) for block in blocks}
    columns = {block: at for at, block in enumerate(sorted(set(padded.values())))}
    rows: dict[str, dict[int, list[_Cell]]] = {}
    for place, cell in cells:
        rows.setdefault(place.role, {}).setdefault(columns[padded[place.block]], []).append(cell)
    content = [tag("span", *breakable(stack), class_="name stack"), _block_axis(list(columns))]
    for role, row in rows.items():
        # Parts with one role in one block, as experts are, share its width.
        rects = (
            cell.rect((column + at / len(shared)) / len(columns), 1 / len(shared) / len(columns))
            for column, shared in row.items()
            for at, cell in enumerate(shared)
        )
        content.append(tag("span", *breakable(role), class_="name"))
        content.append(tag("svg", *rects, role="img", aria_label=f"{role} in each block"))
    most_shared = max(len(shared) for row in rows.values() for shared in row.values())
    style = "map sparse" if len(columns) * most_shared <= _MOST_WITH_GAPS else "map"
    return tag("div", *content, class_=style, style=f"--blocks:{len(columns)}")


def _block_axis(blocks: Sequence[tuple[int, ...]]) -> Html:
    labels = [".".join(map(str, block)) for block in blocks]
    room = _AXIS_CHARACTERS / (max(map(len, labels)) + 1)
    step = int(round_step(max(len(labels) / room, 1)))
    return axis(((at + 0.5) / len(labels), labels[at]) for at in range(0, len(labels), step))
