"""What the user sees while work runs. All of it goes to standard error, which leaves standard output to results."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_SECONDS_BETWEEN_LINES = 5.0
_COUNTS = ("queries", "skipped", "clips", "samples")

quiet = False
"""Set in every process of a run but the first."""
_stamps = False


def say(text: str) -> None:
    if _stamps:
        text = f"{datetime.now().astimezone().isoformat(timespec='seconds')} {text}"
    if not quiet:
        print(text, file=sys.stderr, flush=True)


class _Saying(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


@contextmanager
def time_stamps() -> Iterator[None]:
    """For a process that runs unattended: inside, each notice and warning starts with the time."""
    global _stamps
    (log := logging.getLogger("fedcv")).addHandler(handler := _Saying())
    _stamps = True
    try:
        yield
    finally:
        _stamps = False
        log.removeHandler(handler)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Plain columns, never wrapped or cut. The first is set left, and the others right."""
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(Text(title), justify="right" if number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(file=(text := io.StringIO()), width=10_000, color_system=None, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def score_table(rows: Mapping[str, Mapping[str, float]]) -> str:
    """A row for each group, and a column for each score."""

    def cell(row: Mapping[str, float], name: str) -> str:
        return "" if name not in row else f"{row[name]:.{0 if name in _COUNTS else 4}f}"

    names = list({name: None for row in rows.values() for name in row})
    return text_table(["", *names], ([group, *(cell(row, name) for name in names)] for group, row in rows.items()))


def scores_by_group(scores: Mapping[str, float]) -> str:
    """The table of scores with names such as seen/top1."""
    rows: dict[str, dict[str, float]] = {}
    for name, value in scores.items():
        group, _, score = name.rpartition("/")
        rows.setdefault(group, {})[score] = value
    return score_table(rows) if scores else "There are no scores."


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
        if (
            enabled
            and not live
            and steps
            and (now.completed == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES)
        ):
            say(f"{title} {now.completed:.0f}/{total}  {now.description}".rstrip())
            last_line = time.monotonic()

    if live:
        with bar:
            yield advance
    else:
        yield advance
