"""The tables that the terminal, Markdown and the page share, with every figure already worded."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from narrowbit._quality.reports import wording
from narrowbit._quality.reports.wording import figure
from narrowbit._quality.results import Case, LayerError, Metric, Sample

# A name is the user's text. A label is ours.
Kind = Literal["name", "label", "figure", "verdict"]


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    kinds: tuple[Kind, ...]
    rows: tuple[tuple[str, ...], ...]

    def __bool__(self) -> bool:
        return bool(self.rows)


def summary_table(cases: Sequence[Case]) -> Table:
    rows = []
    for case in cases:
        metric = _deciding_metric(case)
        judged = (
            (metric.label, wording.value_of(metric), wording.limit_of(metric))
            if metric
            else ("", "", "")
        )
        saving = _percent(savings(case)["peak_memory_saving"])
        rows.append((case.id, *judged, saving, wording.outcome(case)))
    figures = figure_columns("Value", "Limit", "Memory saved")
    return build_table(
        [("Case", "name"), ("Metric", "label"), *figures, ("Result", "verdict")], rows
    )


def metric_table(case: Case) -> Table:
    rows = [
        (
            metric.label,
            wording.value_of(metric),
            " to ".join(map(figure, metric.interval or ())),
            "" if len(case.samples) == 1 else figure(metric.worst),
            wording.limit_of(metric),
            "" if metric.limit is None else wording.verdict(metric.passed),
        )
        for metric in case.metrics
    ]
    figures = figure_columns("Value", "95% interval", "Worst", "Limit")
    return build_table([("Metric", "label"), *figures, ("Result", "verdict")], rows)


def cost_table(case: Case) -> Table:
    columns = [
        (
            f"{cost.seconds:.{2 if cost.seconds >= 1 else 3}f} s",
            "" if cost.tokens_per_second is None else f"{cost.tokens_per_second:.1f}",
            wording.size(cost.peak_bytes),
            wording.size(cost.weight_bytes),
        )
        if cost
        else ("",) * 4
        for cost in (case.reference_cost, case.candidate_cost)
    ]
    saved = savings(case)
    changes = (
        "" if saved["speed_up"] is None else f"{saved['speed_up']:.2f}x the speed",
        "",
        _less_or_more(saved["peak_memory_saving"]),
        _less_or_more(saved["weight_saving"]),
    )
    rows = zip(("Time", "Tokens/s", "Peak memory", "Weights"), *columns, changes, strict=True)
    figures = figure_columns("Reference", "Candidate", "Change")
    return build_table([("Cost", "label"), *figures], (row for row in rows if any(row[1:])))


def sample_table(case: Case, count: int | None = None) -> Table:
    """The worst `count` samples, with long prompts shortened; or all of them, in full."""
    labels = score_labels(case)
    rows = [
        (
            sample.name if count is None else wording.shortened(sample.name),
            "" if sample.seed is None else str(sample.seed),
            *(figure(sample.scores.get(key)) for key in labels),
        )
        for sample in worst_samples(case)[:count]
    ]
    heading = worst_heading("Sample", len(rows), len(case.samples))
    return build_table([(heading, "name"), *figure_columns("Seed", *labels.values())], rows)


def layer_table(case: Case, count: int) -> Table:
    rows = [(layer.name, layer.scheme, figure(layer.error)) for layer in worst_layers(case)[:count]]
    heading = worst_heading("Layer", len(rows), len(case.layers))
    return build_table(
        [(heading, "name"), ("Scheme", "label"), *figure_columns("Relative error")], rows
    )


def case_facts(case: Case) -> list[tuple[str, str]]:
    return [(key, wording.setting(value)) for key, value in case.settings.items()]


def score_labels(case: Case) -> dict[str, str]:
    labels = {metric.key: metric.label for metric in case.metrics}
    return {key: labels.get(key, key) for sample in case.samples for key in sample.scores}


def worst_samples(case: Case) -> list[Sample]:
    return sorted(case.samples, key=lambda sample: -badness(sample.scores.get("lpips", math.nan)))


def worst_layers(case: Case) -> list[LayerError]:
    return sorted(case.layers, key=lambda layer: -badness(layer.error))


def badness(value: float) -> float:
    """A key for sorting, in which NaN is worst."""
    return math.inf if math.isnan(value) else value


def savings(case: Case) -> dict[str, float | None]:
    """The candidate's speed as a multiple of the reference's, and the shares of memory it saves."""
    old, new = case.reference_cost, case.candidate_cost
    if old is None or new is None:
        return dict.fromkeys(("speed_up", "peak_memory_saving", "weight_saving"))
    return {
        "speed_up": old.seconds / new.seconds if old.seconds and new.seconds else None,
        "peak_memory_saving": _share_saved(old.peak_bytes, new.peak_bytes),
        "weight_saving": _share_saved(old.weight_bytes, new.weight_bytes),
    }


def _share_saved(old: int | None, new: int | None) -> float | None:
    return 1 - new / old if old and new is not None else None


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:z.0%}"


def _less_or_more(share: float | None) -> str:
    return "" if share is None else f"{abs(share):.0%} {'more' if share < 0 else 'less'}"


def _deciding_metric(case: Case) -> Metric | None:
    """The first that failed, or else the first with a limit."""
    judged = (metric for metric in case.metrics if metric.limit is not None)
    return min(judged, key=lambda metric: metric.passed, default=None)


def worst_heading(noun: str, shown: int, total: int) -> str:
    return noun if shown == total else f"{noun} (worst {shown} of {total})"


def figure_columns(*headings: str) -> list[tuple[str, Kind]]:
    return [(heading, "figure") for heading in headings]


def build_table(columns: Sequence[tuple[str, Kind]], rows: Iterable[Sequence[str]]) -> Table:
    """Leaves out the empty columns, but for the first."""
    cells = [[wording.visible(cell) for cell in row] for row in rows]
    kept = [index for index in range(len(columns)) if not index or any(r[index] for r in cells)]
    return Table(
        tuple(wording.visible(columns[index][0]) for index in kept),
        tuple(columns[index][1] for index in kept),
        tuple(tuple(row[index] for index in kept) for row in cells),
    )
