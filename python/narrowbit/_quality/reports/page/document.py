"""The page's outline."""

import importlib.resources
from collections.abc import Iterator, Sequence

from narrowbit._quality.reports import tables, wording
from narrowbit._quality.reports.environment import Environment
from narrowbit._quality.reports.page.charts import column_chart, layer_bars
from narrowbit._quality.reports.page.markup import Html, badge, facts, note, table, tag
from narrowbit._quality.reports.page.passages import passages_section
from narrowbit._quality.reports.page.pictures import samples_section
from narrowbit._quality.reports.page.plan import plan_section
from narrowbit._quality.results import Case

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_LAYERS_NAMED = 16
_WORST_LAYERS_NAMED = 10


def render(cases: Sequence[Case], environment: Environment) -> str:
    verdict = wording.verdict(all(case.passed for case in cases))
    style = importlib.resources.files(__package__).joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{verdict}: narrowbit quality gate"),
        tag("style", Html(style)),
    )
    overview = [tag("h1", "Quality gate ", badge(verdict)), note(f"{wording.tally(cases)}.")]
    if len(cases) > 1:
        overview.append(table(tables.summary_table(cases)))
    body = tag(
        "body",
        tag("header", *overview),
        tag("main", *(tag("section", *_case(case)) for case in cases)),
        tag("footer", facts(environment.facts())),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}"


def _case(case: Case) -> Iterator[Html]:
    outcome = wording.outcome(case)
    yield tag("h2", tag("span", case.id), badge(outcome))
    yield facts([("Task", case.task), ("Reference", case.reference), ("Candidate", case.candidate)])
    if reasons := wording.reasons(case):
        items = (tag("li", reason) for reason in reasons)
        yield tag("ul", *items, class_=f"reasons {outcome.lower()}")
    yield from map(table, filter(None, (tables.metric_table(case), tables.cost_table(case))))
    yield from plan_section(case)
    yield from samples_section(case)
    yield from passages_section(case)
    yield from _layers_section(case)
    if case.settings:
        yield tag("h3", "Settings")
        yield facts(tables.case_facts(case))


def _layers_section(case: Case) -> Iterator[Html]:
    layers = case.layers
    if not layers:
        return
    yield tag("h3", "Error by layer")
    yield note(f"The relative error of each quantized layer's output, {len(layers)} in all.")
    if len(layers) <= _MOST_LAYERS_NAMED:
        yield layer_bars(layers, marked=False)
        return
    worst = tables.worst_layers(case)[: min(_WORST_LAYERS_NAMED, len(layers) // 4)]
    yield column_chart(
        [layer.error for layer in layers],
        [layer.name for layer in layers],
        title="Relative error of each layer",
        marked=[layers.index(layer) for layer in worst],
    )
    yield tag("h4", f"The worst {len(worst)}")
    yield layer_bars(worst, marked=True)
