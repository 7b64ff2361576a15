"""The report as strict JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from narrowbit._quality.reports import tables, wording
from narrowbit._quality.reports.environment import Environment
from narrowbit._quality.results import Case, Metric, Sample

_VERSION = 1


def render(cases: Sequence[Case], environment: Environment) -> str:
    content = {"version": _VERSION, "passed": all(case.passed for case in cases)}
    rest = {**dataclasses.asdict(environment), "cases": [_case(case) for case in cases]}
    shortcuts = {metric.key: metric.value for metric in cases[0].metrics} if len(cases) == 1 else {}
    # `content` comes twice: to lead the file, and so that no metric can take one of its keys.
    return json.dumps(_strict(content | shortcuts | content | rest), indent=2, allow_nan=False)


def _case(case: Case) -> dict[str, Any]:
    return {
        "id": case.id,
        "task": case.task,
        "reference": case.reference,
        "candidate": case.candidate,
        "passed": case.passed,
        "error": case.error,
        "reasons": wording.reasons(case),
        "settings": case.settings,
        "metrics": {metric.key: _metric(metric) for metric in case.metrics},
        "reference_cost": case.reference_cost,
        "candidate_cost": case.candidate_cost,
        **tables.savings(case),
        "samples": [_sample(sample) for sample in case.samples],
        "passages": case.passages,
        "layers": case.layers,
        "tuning": case.tuning,
    }


def _metric(metric: Metric) -> dict[str, Any]:
    fields = ("label", "value", "interval", "worst", "limit", "passed")
    return {field: getattr(metric, field) for field in fields}


def _sample(sample: Sample) -> dict[str, Any]:
    return {field: getattr(sample, field) for field in ("name", "seed", "scores", "frame_lpips")}


def _strict(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        # Not null, which jq and JavaScript both find to be below any limit.
        return json.dumps(value)
    if isinstance(value, str):
        # Many parsers refuse a lone surrogate, even as an escape.
        return value.encode(errors="backslashreplace").decode()
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {_strict(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value
