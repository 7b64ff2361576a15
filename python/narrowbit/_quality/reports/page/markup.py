"""Builds HTML in which every plain string is escaped."""

import html
from collections.abc import Iterable

from narrowbit._quality.reports.tables import Table
from narrowbit._quality.reports.wording import visible

_VOID_ELEMENTS = ("br", "img", "meta", "wbr")


class Html(str):
    """Markup, as opposed to text."""


def tag(element: str, *content: str, **attributes: object) -> Html:
    """Write `class_` for `class`, and `_` for `-`. An attribute of None is left out."""
    opening = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    if element in _VOID_ELEMENTS:
        return Html(f"<{opening}>")
    inner = "".join(part if isinstance(part, Html) else _escaped(part) for part in content)
    return Html(f"<{opening}>{inner}</{element}>")


def badge(outcome: str) -> Html:
    return tag("span", outcome, class_=f"badge {outcome.lower()}")


def note(*content: str) -> Html:
    return tag("p", *content, class_="note")


def facts(pairs: Iterable[tuple[str, str]]) -> Html:
    items = (tag("div", tag("dt", key), tag("dd", value)) for key, value in pairs)
    return tag("dl", *items, class_="facts")


def table(content: Table) -> Html:
    """Each cell carries its heading, which a narrow screen shows in place of the first row."""
    columns = list(zip(content.headings, content.kinds, strict=True))
    head = tag("tr", *(tag("th", heading, class_=kind, scope="col") for heading, kind in columns))
    rows = []
    for row in content.rows:
        cells = (
            tag("td", badge(cell) if cell and kind == "verdict" else cell, class_=kind, data_of=of)
            for cell, (of, kind) in zip(row, columns, strict=True)
        )
        rows.append(tag("tr", *cells))
    return tag("div", tag("table", tag("thead", head), tag("tbody", *rows)), class_="table")


def _escaped(text: str) -> str:
    return html.escape(visible(text))
