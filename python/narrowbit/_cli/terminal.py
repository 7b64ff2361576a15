"""Notes and progress on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 60
_LEAST_SHARE = 0.02  # from which the time left is worth a guess


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_display(*, is_overall: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Yields `progress(stage, done, total)`: a bar in a terminal, and a line a stage in a log.

    If it `is_overall`, the counts are of all the stages together, and the time left is shown.
    """
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    current, started, logged = None, time.monotonic(), 0.0

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal current, started, logged
        now = time.monotonic()
        started = started if done else now
        left = _time_left(now - started, done, total) if is_overall else ""
        is_due = stage != current or (left and now - logged > _SECONDS_BETWEEN_LINES)
        if is_due and not console.is_terminal:
            note(f"{stage}... {left}".rstrip())
            logged = now
        if stage != current and not (is_overall and bar.task_ids):
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(stage, total=None, left="")
        current = stage
        task = bar.task_ids[0]
        bar.update(task, description=stage, completed=done, total=total or None, left=left)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield progress


def _time_left(elapsed: float, done: int, total: int) -> str:
    if not _LEAST_SHARE * total < done < total:
        return ""
    seconds = elapsed * (total - done) / done
    amount = f"{round(seconds / 60)} min" if seconds >= 90 else f"{round(seconds) or 1} s"
    return f"about {amount} left"
