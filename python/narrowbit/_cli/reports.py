"""Prints and saves the report of `narrowbit gate` and `narrowbit tune`."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from narrowbit._file_names import REPORT_FILES, is_checkpoint_file
from narrowbit._quality.reports import Report, check_report_path, print_report


def check_report_paths(paths: Iterable[Path], *inputs: str | Path | None) -> None:
    for path in paths:
        check_report_path(path)
        if any(own and _is_same_file(path, own) for own in inputs):
            raise ValueError(f"the report {path} would replace a file that the gate reads")
        if is_checkpoint_file(path.name) and path.name not in REPORT_FILES:
            raise ValueError(f"the report {path} has the name of one of a checkpoint's files")


def save_report(report: Report, paths: Iterable[Path]) -> None:
    with contextlib.ExitStack() as files:  # each is tried, whatever becomes of the others
        for path in paths:
            files.callback(report.save, path)


def deliver(report: Report, paths: Iterable[Path], *, as_json: bool) -> None:
    try:
        if as_json:
            print(report.to_json())
        else:
            print_report(report)
    finally:  # a closed pipe must not cost the files
        save_report(report, paths)


def _is_same_file(first: Path, second: str | Path) -> bool:
    return first.expanduser().resolve() == Path(second).expanduser().resolve()
