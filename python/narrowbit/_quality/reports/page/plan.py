"""The section on a plan that `tune` chose."""

from collections.abc import Iterator

from narrowbit._quality.reports import tuning_tables
from narrowbit._quality.reports.page.markup import Html, facts, table, tag
from narrowbit._quality.reports.page.sensitivity import choice_map, harm_maps, share_bar
from narrowbit._quality.reports.page.trade_off import trade_off_plot
from narrowbit._quality.results import Case

_MOST_SENSITIVE_NAMED = 8


def plan_section(case: Case) -> Iterator[Html]:
    tuning = case.tuning
    if tuning is None:
        return
    metric = tuning_tables.quality_metric(tuning, case.metrics)
    name = "Chosen plan" if case.passed else "Closest plan"
    yield tag("h3", name)
    yield facts(tuning_tables.plan_facts(tuning, case.metrics))
    yield from share_bar(tuning)
    yield from trade_off_plot(tuning, metric, name)
    if measured := tuning_tables.measured_table(tuning, metric.label):
        yield tag("details", tag("summary", "The measured plans"), table(measured))
    if tuning.sensitivities:
        yield tag("h3", "Sensitivity by layer")
        yield from harm_maps(tuning)
        yield from choice_map(tuning)
        yield table(tuning_tables.sensitive_table(tuning, _MOST_SENSITIVE_NAMED))
