"""What `narrowbit.gate` returns."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rich.console import Console

from narrowbit._atomic_file import check_writable, write_atomically
from narrowbit._quality.reports import json_report, junit, markdown, page, terminal, wording
from narrowbit._quality.reports.environment import Environment, describe_environment
from narrowbit._quality.results import Case

_Renderer = Callable[[Sequence[Case], Environment], str]
_FORMATS: dict[str, _Renderer] = {
    ".md": markdown.render,
    ".json": json_report.render,
    ".xml": junit.render,
    ".html": page.render,
}


class Report:
    """The findings of a quality gate. It is true if every case passed, so `assert report` works.

    `report["kl_mean"]` is a figure of the only case, `report["id", "kl_mean"]` one of the case
    with that id, and `str(report)` the table that the command prints.
    """

    # Without this, Python would take `__getitem__` for a way to iterate.
    __iter__ = None

    def __init__(self, cases: Iterable[Case]) -> None:
        self.cases = tuple(cases)
        if not self.cases:
            raise ValueError("a report needs at least one case")
        self._environment = describe_environment(self.cases)

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    def to_json(self) -> str:
        return json_report.render(self.cases, self._environment)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the format that the suffix names: .md, .json, .xml (JUnit) or .html."""
        write_atomically("report", path, _renderer(path)(self.cases, self._environment) + "\n")

    def __bool__(self) -> bool:
        return self.passed

    def __getitem__(self, key: str | tuple[str, str]) -> float:
        case_id, name = key if isinstance(key, tuple) else (None, key)
        matches = [case for case in self.cases if case_id in (None, case.id)]
        if len(matches) != 1:
            ids = [case.id for case in self.cases]
            raise KeyError(f"write report[ID, {name!r}], with one of the ids {ids}")
        (case,) = matches
        values = {metric.key: metric.value for metric in case.metrics}
        if name not in values:
            cause = f"it has {list(values)}" if values else "; ".join(wording.reasons(case))
            raise KeyError(f"case {case.id!r} has no figure {name!r}: {cause}")
        return float(values[name])

    def __str__(self) -> str:
        return terminal.render(self.cases, self._environment).plain

    def __repr__(self) -> str:
        # One line, with the cause first: pytest shows only both ends of a long one.
        failed = [case for case in self.cases if not case.passed]
        causes = [f"{', '.join(wording.reasons(case))} (case {case.id})" for case in failed]
        if len(self.cases) > 1 or not failed:
            causes.append(wording.tally(self.cases))
        return wording.visible(f"<Report {wording.verdict(self.passed)}: {'; '.join(causes)}>")


def check_report_path(path: str | os.PathLike[str]) -> None:
    """Raises what `Report.save` would, so that a long run need not start."""
    _renderer(path)
    check_writable("report", path)


def print_report(report: Report) -> None:
    """Prints the table, fitted to a terminal and in colour there."""
    is_terminal = sys.stdout.isatty()
    console = Console(file=sys.stdout, force_terminal=is_terminal)
    width = console.width if is_terminal else terminal.UNLIMITED
    with console.capture() as captured:
        console.print(terminal.render(report.cases, report._environment, width), soft_wrap=True)
    text = captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding)
    print(text, end="", flush=True)


def _renderer(path: str | os.PathLike[str]) -> _Renderer:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(
            f"the report {os.fspath(path)!r} must end in one of {', '.join(_FORMATS)}, "
            "which picks its format"
        )
    return _FORMATS[suffix]
