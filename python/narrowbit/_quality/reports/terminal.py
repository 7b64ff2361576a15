"""The report as plain lines. Lines break only between words, so no figure is ever cut."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from narrowbit._quality.reports import tables, tuning_tables, wording
from narrowbit._quality.reports.environment import Environment
from narrowbit._quality.reports.tables import Kind, Table
from narrowbit._quality.results import Case

UNLIMITED = sys.maxsize
_WORST_SHOWN = 5
_GAP = "  "
_NAME_WIDTHS = range(20, 61)  # a column of names wraps to a width among these
_FACTS_WIDTH = 100
_STYLES = {"PASS": "bold green", "FAIL": "bold red", "ERROR": "bold yellow"}


def render(cases: Sequence[Case], environment: Environment, width: int = UNLIMITED) -> Text:
    blocks = [render_case(case, width) for case in cases]
    blocks.append(_lines(_facts(environment.facts(), width)))
    if len(cases) > 1:
        blocks.append(_lines(_table(tables.summary_table(cases), width)))
    verdict = wording.verdict(all(case.passed for case in cases))
    words = [*_words(f"{wording.tally(cases)}:"), Text(verdict, _STYLES[verdict])]
    return Text("\n\n").join([*blocks, _lines(_flow(words, width))])


def render_case(case: Case, width: int = UNLIMITED) -> Text:
    heading = [
        *_flow(_words(f"Case {case.id} ({case.task})", "bold"), width),
        *_flow(_words(f"Reference: {case.reference}"), width),
        *_flow(_words(f"Candidate: {case.candidate}"), width),
        *_facts(tables.case_facts(case), width),
    ]
    shown = [
        tables.metric_table(case),
        tables.cost_table(case),
        tables.sample_table(case, _WORST_SHOWN),
    ]
    if not case.passed:
        shown.append(tables.layer_table(case, _WORST_SHOWN))
    blocks = [heading, *(list(_table(table, width)) for table in shown if table)]
    if case.tuning:
        facts = tuning_tables.plan_facts(case.tuning, case.metrics)
        blocks.append([line for fact in facts for line in _facts([fact], width)])
        if parts := tuning_tables.sensitive_table(case.tuning, _WORST_SHOWN):
            blocks.append(list(_table(parts, width)))
    outcome = wording.outcome(case)
    label = Text(f"{outcome}:", _STYLES[outcome])
    if reasons := wording.reasons(case):
        blocks.append([line for text in reasons for line in _flow([label, *_words(text)], width)])
    return Text("\n\n").join(map(_lines, blocks))


def _table(table: Table, width: int) -> Iterator[Text]:
    """Columns where they fit, and else a paragraph for each row."""
    rows = [table.headings, *table.rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = width - sum(widths[1:]) - len(_GAP) * len(widths[1:])
    if table.kinds[0] == "name" and room >= _NAME_WIDTHS[0]:
        wrapped = [list(_flow(_words(row[0]), min(room, _NAME_WIDTHS[-1]))) for row in rows]
    else:
        wrapped = [[Text(row[0])] for row in rows]
    widths[0] = max(line.cell_len for lines in wrapped for line in lines)
    if widths[0] > room:
        yield from _paragraphs(table, width)
        return
    for row, (first, *rest) in zip(rows, wrapped, strict=True):
        cells = map(_cell, (first.plain, *row[1:]), table.kinds, widths)
        yield Text(_GAP, "bold" if row is table.headings else "").join(cells)
        yield from rest


def _paragraphs(table: Table, width: int) -> Iterator[Text]:
    yield from _flow(_words(table.headings[0], "bold"), width)
    for name, *cells in table.rows:
        parts = _words(f"{name}:")
        for heading, kind, cell in zip(table.headings[1:], table.kinds[1:], cells, strict=True):
            if cell:
                phrase = Text(f"{heading} ") + _cell(cell, kind, 0) + Text(";")
                parts += [phrase] if phrase.cell_len + len(_GAP) <= width else phrase.split(" ")
        parts[-1].right_crop()
        yield from _flow(parts, width)


def _cell(text: str, kind: Kind, width: int) -> Text:
    padding = " " * (width - cell_len(text))
    if kind == "figure":
        return Text(padding + text)
    return Text.assemble((text, _STYLES.get(text, "") if kind == "verdict" else ""), padding)


def _facts(facts: Sequence[tuple[str, str]], width: int) -> Iterator[Text]:
    width = min(width, _FACTS_WIDTH)
    parts = []
    for index, (key, value) in enumerate(facts, 1):
        fact = wording.visible(f"{key}: {value}{';' if index < len(facts) else ''}")
        parts += [Text(fact)] if cell_len(_GAP + fact) <= width else _words(fact)
    return _flow(parts, width)


def _words(text: str, style: str = "") -> list[Text]:
    return [Text(word, style) for word in wording.visible(text).split(" ")]


def _flow(parts: Iterable[Text], width: int) -> Iterator[Text]:
    """Fills lines with whole parts, and indents all but the first."""
    line = None
    for part in parts:
        if line is None:
            line = Text().append(part)
        elif line.cell_len + 1 + part.cell_len <= width:
            line.append(" ").append(part)
        else:
            yield line
            line = Text(_GAP).append(part)
    if line is not None:
        yield line


def _lines(lines: Iterable[Text]) -> Text:
    trimmed = list(lines)
    for line in trimmed:
        line.rstrip()
    return Text("\n").join(trimmed)
