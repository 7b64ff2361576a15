"""Progress on standard error, and figures as people read them."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `progress(stage, done, total)`: a bar in a terminal, and a line a stage in a log."""
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    current = None

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal current
        if stage != current:
            current = stage
            if not console.is_terminal:
                note(f"{stage}...")
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(stage, total=None)
        bar.update(bar.task_ids[0], completed=done, total=total or None)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield progress
