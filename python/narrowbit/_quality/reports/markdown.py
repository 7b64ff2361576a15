"""The report as GitHub's Markdown, for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence

from narrowbit._quality.reports import tables, tuning_tables, wording
from narrowbit._quality.reports.environment import Environment
from narrowbit._quality.reports.tables import Kind, Table
from narrowbit._quality.results import Case

_WORST_SHOWN = 10


def render(cases: Sequence[Case], environment: Environment) -> str:
    blocks = [f"## Quality gate: {wording.verdict(all(case.passed for case in cases))}"]
    if len(cases) > 1:
        blocks += [f"{wording.tally(cases)}.", _table(tables.summary_table(cases))]
    for case in cases:
        blocks += _case(case)
    return "\n\n".join([*blocks, f"Measured with {_facts(environment.facts())}."])


def _case(case: Case) -> Iterator[str]:
    yield f"### {_code(case.id)} ({case.task}): {wording.outcome(case)}"
    yield f"Candidate {_code(case.candidate)} against reference {_code(case.reference)}."
    if reasons := wording.reasons(case):
        yield "\n".join(f"- {_code(reason)}" for reason in reasons)
    yield from map(_table, filter(None, (tables.metric_table(case), tables.cost_table(case))))
    if case.tuning:
        facts = tuning_tables.plan_facts(case.tuning, case.metrics)
        yield "\n".join(f"- {key}: {_label(value)}" for key, value in facts)
    for title, table in (
        ("Sensitivity", case.tuning and tuning_tables.sensitive_table(case.tuning, _WORST_SHOWN)),
        ("Samples", tables.sample_table(case, _WORST_SHOWN)),
        ("Layers", tables.layer_table(case, _WORST_SHOWN)),
    ):
        if table:
            yield f"<details><summary>{title}</summary>\n\n{_table(table)}\n\n</details>"
    if case.settings:
        yield f"Settings: {_facts(tables.case_facts(case))}."


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{_label(key)} {_code(value)}" for key, value in facts)


def _table(table: Table) -> str:
    rules = ["--:" if kind == "figure" else ":--" for kind in table.kinds]
    rows = [map(_label, table.headings), rules, *(map(_cell, r, table.kinds) for r in table.rows)]
    # A pipe ends a cell even within code.
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows
    )


def _cell(text: str, kind: Kind) -> str:
    if kind == "verdict" and text not in ("", "PASS"):
        return f"**{text}**"
    return _code(text) if kind == "name" else _label(text)


def _label(text: str) -> str:
    is_plain = re.fullmatch(r"(?:[A-Za-z0-9 %(),./+-]|(?<=[a-z0-9])_(?=[a-z0-9]))*", text)
    return text if is_plain else _code(text)


def _code(text: str) -> str:
    """Backslashes would not do: GitHub finds mentions, links and emoji after it removes them."""
    text = wording.visible(text) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    # Markdown drops one space from each end, unless there is nothing else.
    padding = " " if text.strip(" ") and {text[0], text[-1]} & {"`", " "} else ""
    return f"{fence}{padding}{text}{padding}{fence}"
