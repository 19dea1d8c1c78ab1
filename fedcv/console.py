"""What the user sees while work runs. All of it goes to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 5.0

quiet = False
"""Set in every process of a run but the first."""


def say(text: str) -> None:
    if not quiet:
        print(text, file=sys.stderr, flush=True)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, total: int, done: int = 0, enabled: bool = True) -> Iterator[Callable[..., None]]:
    """Yield ``advance(steps=1, status=None)``. A terminal gets a bar, and a log file a line every few seconds."""
    console = Console(stderr=True)
    columns = (TextColumn(title), BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    live = enabled and console.is_terminal and not quiet
    bar = Progress(*columns, TextColumn("{task.description}", markup=False), console=console)
    task = bar.add_task("", total=total, completed=done)
    last_line = -float("inf")

    def advance(steps: int = 1, status: str | None = None) -> None:
        nonlocal last_line
        bar.update(task, advance=steps, description=status)
        now = bar.tasks[0]
        if enabled and not live and steps and (now.finished or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            say(f"{title} {now.completed:.0f}/{total}  {now.description}".rstrip())
            last_line = time.monotonic()

    if live:
        with bar:
            yield advance
    else:
        yield advance
