"""From a survey to the plan that answers the request, confirmed by the gate."""

import dataclasses
import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from narrowbit._calibration import Progress
from narrowbit._calibration.memo import Memo
from narrowbit._plan import Plan
from narrowbit._quality.reports import Report, wording
from narrowbit._quality.results import Case, Metric
from narrowbit._quality.tuning_results import PlanPoint, Sensitivity, Tuning
from narrowbit._tune.frontier import Frontier, Picks
from narrowbit._tune.request import Request
from narrowbit._tune.search import search, tightened
from narrowbit._tune.subject import Subject
from narrowbit._tune.survey import Survey
from narrowbit._tune.work_folder import remembered_json

# A tensor's line in a file's header. With room for it, the files fit a budget as the model does.
_HEADER_BYTES = 128


class UnmetLimitError(ValueError):
    """No plan meets the limit. `plan` is the closest, and `plan.report` has its figures."""

    def __init__(self, plan: Plan) -> None:
        reasons = ", ".join(wording.reasons(plan.report.cases[0]))
        super().__init__(f"no plan meets the limit; in the closest, {reasons}")
        self.plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plan,)


@dataclass(frozen=True)
class Outcome:
    plan: Plan  # with its report
    candidate: Any


class Tuner:
    def __init__(
        self, subject: Subject, request: Request, survey: Survey, memo: Memo, progress: Progress
    ) -> None:
        self._subject, self._request, self._survey = subject, request, survey
        self._memo, self._progress = memo, progress
        self._frontier = Frontier(survey.parts, request.goal)
        self._searched: list[tuple[Picks, float]] = []  # with the metric's value
        self._gated: list[tuple[Picks, float]] = []
        if not self._frontier:
            better = "smaller" if request.goal == "size" else "faster on this device"
            raise ValueError(f"no scheme makes any layer of {subject.name} {better} than in float")

    def run(self) -> Outcome:
        request, frontier = self._request, self._frontier
        if request.max_bytes is not None:
            reserved = self._survey.fixed_bytes + _HEADER_BYTES * self._survey.tensors
            return self._gate(frontier.best_within(request.max_bytes - reserved))
        assert request.limit is not None
        limit = request.score(request.limit)
        first_harm = limit if self._subject.harm_is_score else None
        index = search(frontier, limit, first_harm, self._try)
        failures: dict[int, float] = {}
        while True:
            outcome = self._gate(frontier[index])
            if outcome.plan.report.passed or index == len(frontier) - 1:
                return outcome
            is_sound = not outcome.plan.report.cases[0].faults
            failures[index] = request.score(self._gated[-1][1]) if is_sound else math.nan
            index = tightened(frontier, limit, failures)
            del outcome  # the next candidate needs its memory

    def _try(self, index: int) -> float:
        picks = self._frontier[index]
        plan = self._survey.plan(picks)
        advance = self._stage(f"Trying plan {len(self._searched) + 1}")

        def measure() -> float:
            return self._subject.measure(self._subject.candidate(plan, self._survey.study), advance)

        step = f"{self._request.metric} {plan.rules} {plan.attention}"
        self._searched.append((picks, remembered_json(self._memo, step, measure)))
        return self._request.score(self._searched[-1][1])

    def _gate(self, picks: Picks) -> Outcome:
        subject, plan = self._subject, self._survey.plan(picks)
        advance = self._stage(f"Gating plan {len(self._searched) + len(self._gated) + 1}")
        candidate = subject.candidate(plan, self._survey.study)
        case = subject.gate(candidate, advance)
        value = next(one.value for one in case.metrics if one.key == self._request.metric)
        self._gated.append((picks, value))
        report = Report([self._described(case, picks)])
        plan = dataclasses.replace(plan, inputs=subject.plan_inputs(), report=report)
        return Outcome(plan, candidate)

    def _stage(self, name: str) -> Progress:
        self._progress(name, 0, 1)
        return lambda _, done, total: self._progress(name, done, total)

    def _described(self, case: Case, picks: Picks) -> Case:
        request, name = self._request, self._subject.name
        metrics = case.metrics
        if request.limit is None:  # the gate's default has no say
            metrics = tuple(dataclasses.replace(metric, limit=None) for metric in metrics)
        if request.max_bytes is not None:
            size = self._survey.size(picks)
            metrics += (Metric("weight_bytes", "Size", size, limit=request.max_bytes),)
        return dataclasses.replace(
            case,
            id="tune",
            reference=name,
            candidate=f"{name} in its plan",
            metrics=metrics,
            settings={**case.settings, "calibration": self._survey.calibration.source},
            tuning=self._findings(picks),
        )

    def _findings(self, picks: Picks) -> Tuning:
        request, parts = self._request, self._survey.parts
        chosen = list(zip(parts, picks, strict=True))
        weights: Counter[str] = Counter()
        for part, choice in chosen:
            weights[choice.scheme] += part.weights
        return Tuning(
            goal=request.goal,
            metric=request.metric,
            max_bytes=request.max_bytes,
            float_model=self._point(tuple(part.in_float for part in parts), request.value(0)),
            estimates=self._estimates(),
            searched=tuple(self._point(*one) for one in self._searched),
            gated=tuple(self._point(*one) for one in self._gated),
            harm=self._subject.harm,
            sensitivities=tuple(
                Sensitivity(part.kind, part.modules, part.harms, choice.scheme)
                for part, choice in chosen
            ),
            shares={name: count / weights.total() for name, count in weights.items() if count},
        )

    def _estimates(self) -> tuple[PlanPoint, ...]:
        """Where harms only grow with the metric, they are scaled to fit its measurements."""
        scale = 1.0
        if not self._subject.harm_is_score:
            pairs = (
                (sum(one.harm for one in picks), value)
                for picks, value in self._searched + self._gated
            )
            ratios = [value / harm for harm, value in pairs if harm > 0 and 0 < value < math.inf]
            scale = statistics.geometric_mean(ratios) if ratios else math.nan
        return tuple(
            self._point(self._frontier[index], self._request.value(scale * harm))
            for index, harm in enumerate(self._frontier.harms)
        )

    def _point(self, picks: Picks, value: float) -> PlanPoint:
        is_timed = self._request.goal == "speed"
        seconds = sum(choice.seconds for choice in picks) if is_timed else None
        return PlanPoint(self._survey.size(picks), seconds, value)
