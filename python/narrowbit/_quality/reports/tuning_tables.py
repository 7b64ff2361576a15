"""What `tune` found, in the facts and tables that the terminal, Markdown and the page share."""

import math
from collections import Counter
from collections.abc import Sequence

from narrowbit._quality.reports.parts import part_name
from narrowbit._quality.reports.tables import (
    Table,
    badness,
    build_table,
    figure_columns,
    worst_heading,
)
from narrowbit._quality.reports.wording import duration, figure, size
from narrowbit._quality.results import Metric
from narrowbit._quality.tuning_results import Sensitivity, Tuning

_GOALS = {"size": "smallest size", "speed": "highest speed"}


def quality_metric(tuning: Tuning, metrics: Sequence[Metric]) -> Metric:
    """The one that the points' values are of. A case that could not be run lacks it."""
    unmeasured = Metric(tuning.metric, tuning.metric, math.nan)
    return next((metric for metric in metrics if metric.key == tuning.metric), unmeasured)


def plan_facts(tuning: Tuning, metrics: Sequence[Metric]) -> list[tuple[str, str]]:
    has_only_budget = tuning.max_bytes is not None and quality_metric(tuning, metrics).limit is None
    facts = [("Goal", "best quality" if has_only_budget else _GOALS[tuning.goal])]
    if tuning.max_bytes is not None:
        facts.append(("Size budget", size(tuning.max_bytes)))
    if tuning.gated:
        old, new = tuning.float_model, tuning.gated[-1]
        share = f" ({new.weight_bytes / old.weight_bytes:.0%})" if old.weight_bytes else ""
        sizes = f"{size(new.weight_bytes)} against {size(old.weight_bytes)}"
        facts.append(("Size", f"{sizes} in float{share}"))
        if old.seconds and new.seconds:
            times = f"{duration(new.seconds)} against {duration(old.seconds)}"
            speed_up = old.seconds / new.seconds
            facts.append(("Layer time", f"{times} in float ({speed_up:.2f}x the speed)"))
    if shares := [f"{name} {share:.1%}" for name, share in tuning.shares.items() if share]:
        facts.append(("Shares of the weights", ", ".join(shares)))
    attention = Counter(part.chosen for part in tuning.sensitivities if part.kind == "attention")
    if attention:
        counts = (
            f"{name} in {count} of {attention.total()} blocks"
            for name, count in attention.items()
            if name != "float"
        )
        facts.append(("Attention", ", ".join(counts) or "float"))
    return facts


def sensitive_table(tuning: Tuning, count: int) -> Table:
    """The `count` parts that any scheme harms most."""
    parts = sorted(tuning.sensitivities, key=_worst_harm, reverse=True)[:count]
    schemes = weighed_schemes(tuning)
    rows = [
        (part_name(part), *(figure(part.harms.get(scheme)) for scheme in schemes), part.chosen)
        for part in parts
    ]
    heading = worst_heading("Sensitive part", len(rows), len(tuning.sensitivities))
    harms = figure_columns(*(f"Harm in {scheme}" for scheme in schemes))
    return build_table([(heading, "name"), *harms, ("Chosen", "label")], rows)


def measured_table(tuning: Tuning, metric_label: str) -> Table:
    rows = [
        (f"{source} {number}", size(plan.weight_bytes), duration(plan.seconds), figure(plan.value))
        for source, plans in (("Search", tuning.searched), ("Gate", tuning.gated))
        for number, plan in enumerate(plans, 1)
    ]
    figures = figure_columns("Size", "Layer time", metric_label)
    return build_table([("Measurement", "label"), *figures], rows)


def weighed_schemes(tuning: Tuning) -> list[str]:
    """Fewest bits first, which only the parts that can take most schemes show."""
    parts = sorted(tuning.sensitivities, key=lambda part: -len(part.harms))
    return list(dict.fromkeys(scheme for part in parts for scheme in part.harms))


def _worst_harm(part: Sensitivity) -> float:
    return max(map(badness, part.harms.values()), default=0.0)
