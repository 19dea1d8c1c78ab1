"""The options that a study's grids vary, with the score at each of their values."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from fedcv.report.results import Results
from fedcv.report.statistics import Interval, mean_interval
from fedcv.study.cases import Case
from fedcv.study.words import as_text, label

_MOST_LEVELS = 3


@dataclass(frozen=True)
class Point:
    """A row's mean score and bytes for each client. With one run it has no ``interval``."""

    score: float
    interval: Interval | None
    sent: float
    runs: int


@dataclass(frozen=True)
class Sweep:
    """``lines`` has each method's points by the option's value as text. ``levels`` are rows without that option.

    ``numbers`` has the values themselves, unless one of them is no number.
    """

    option: str
    values: list[str]
    numbers: dict[str, float]
    lines: dict[str, dict[str, Point]]
    levels: dict[str, Point]


def swept_rows(results: Results) -> dict[str, list[Case]]:
    """By option, a case of each row to which a grid gave a value of it. Named sets of options are no sweep."""
    found: dict[str, list[Case]] = {}
    for case in {case.row: case for case in results.design.cases}.values():
        for option, text in _from_grids(case, results).items():
            if f"--{option}={text}" in case.arguments:
                found.setdefault(option, []).append(case)
    return found


def sweep_of(option: str, cases: list[Case], results: Results, score: str) -> Sweep | None:
    """Rows that differ in this option alone form a line. There is a sweep once some line has two points."""
    lines: dict[str, dict[str, Point]] = {}
    for case in cases:
        settings = _from_grids(case, results)
        value = settings.pop(option)
        others = (f"{axis}={text}" if f"--{axis}={text}" in case.arguments else text for axis, text in settings.items())
        if point := _point(results, case.row, score):
            lines.setdefault(label(case.method, *others), {})[value] = point
    if max(map(len, lines.values()), default=0) < 2:
        return None
    given = {as_text(case.settings[option]): case.settings[option] for case in cases}
    numbers = given if all(type(value) in (int, float) for value in given.values()) else {}
    values = sorted(numbers, key=numbers.__getitem__) or list(given)
    lines = {name: {value: line[value] for value in values if value in line} for name, line in lines.items()}
    levels = {row: point for row in _beside(cases, results) if (point := _point(results, row, score))}
    return Sweep(option, values, numbers, lines, levels)


def _from_grids(case: Case, results: Results) -> dict[str, str]:
    tuned = results.design.chosen.get(case.row, {})
    return {axis: as_text(value) for axis, value in case.settings.items() if axis not in tuned}


def _beside(cases: list[Case], results: Results) -> Iterator[str]:
    """The other rows of the tables that these are in; or, if those are many, their baselines and references."""
    swept = {case.row for case in cases}
    for table in results.design.comparisons:
        others = [row for row in table.rows if row not in swept]
        if not swept.isdisjoint(table.rows):
            yield from (r for r in others if len(others) <= _MOST_LEVELS or r in (table.baseline, *table.references))


def _point(results: Results, row: str, score: str) -> Point | None:
    runs = [] if results.fault(row) else list(results.rows.get(row, {}).values())
    if not (values := [value for run in runs if (value := run.score(score)) is not None]):
        return None
    sent = fmean(run.summary["bytes_per_client"] for run in runs)
    return Point(fmean(values), mean_interval(values), sent, len(values))
