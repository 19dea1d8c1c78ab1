"""One table of a multi-view data set: its header if it has one, its text columns, and its numbers."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedclust.data.readers.columns import DECIMAL_COMMA, MISSING, NUMBER, Columns
from fedclust.data.readers.grids import Grid, Source, as_text, used_width
from fedcv.data.tables import from_text_cell
from fedcv.errors import FedCVError, require

ROLES = {
    "id": r"(sample|subject|patient|record|row)?ids?|sample|index|unnamed:0",
    "label": r"labels?|class|target",
    "site": r"(site|client)(id)?",
}
_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}


@dataclass
class Sheet:
    """``text`` has the columns that play a role, such as "id". ``values`` [rows, features] has all the others."""

    path: Source
    text: dict[str, list[str]]
    values: np.ndarray
    columns: list[str] | None
    gaps: tuple[int, ...]
    """The rows that come after an empty line."""
    has_header: bool = False
    kinds: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def read_sheet(
    path: Source,
    chosen: dict[str, str],
    only: str | None = None,
    transposed: bool = False,
    known: Mapping[str, Any] | None = None,
    skipped: tuple[str, ...] = (),
) -> Sheet:
    """``chosen`` names columns by role. A file that is ``only`` for one role has it in its last column by default.

    ``known`` has the kinds of a trained model's columns, and ``skipped`` the names of columns to leave out.
    """
    grid = Grid(path if isinstance(path, Source) else Source(path), transposed)
    top = [(0, grid.top[0]), *enumerate(grid.top[1:2], 1)] if grid.has_header else _without_titles(grid.top)[:2]
    require(top, f"{path} is empty.")
    first, second = top[0][1], top[-1][1]
    width = max(used_width(first), used_width(second))
    first, second = first[:width], second[:width]
    runs = _numbered(first, second)
    named = [name.casefold() for name in chosen.values()]
    header = first if grid.has_header or runs or _is_header(first, second, named, bool(only)) else None
    roles, guessed = _find_roles(path, header, second, width, chosen, only)

    start = top[0][0] + bool(header)
    frame = _samples(path, grid.body(start, roles.values()), header, width)
    texts = (as_text(frame[column].head(1000)) for column in frame if frame[column].dtype.kind not in "fiub")
    if any(DECIMAL_COMMA.fullmatch(cell) for column in texts for cell in column):
        frame = _samples(path, grid.body(start, None), header, width)  # so that a decimal point shows too
    if guessed and header and header[0] and 2 * frame[0].nunique() <= len(frame):
        del roles["id"]  # a category
    if runs[1:] == [1] and "label" not in roles and 2 * frame[width - 1].nunique() <= len(frame):
        roles["label"] = width - 1  # as pandas.concat([features, labels], axis=1) leaves it
    text = {role: list(map(from_text_cell, as_text(frame[column]))) for role, column in roles.items()}
    for row, name in zip(frame.index, text.get("id", ()), strict=False):
        require(name, f"{path}, line {row + 1}: the id is empty.")
        advice = "looks like a row of totals, not a sample. Remove it"
        require(name.casefold() not in _TOTALS, f"{path}, line {row + 1} {advice}.")
    gaps = tuple((np.flatnonzero(np.diff(frame.index) > 1) + 1).tolist())
    if only:
        return Sheet(path, text, np.empty((len(frame), 0)), None, gaps, bool(header))

    columns = Columns(str(path), known or {})
    for column in (column for column in range(width) if column not in roles.values()):
        if (name := header[column] if header else str(column + 1)).casefold() in skipped:
            columns.notices.append(f"{name} is left out, as asked")
        else:
            columns.add(name, frame[column])
    values, names = columns.finish(), columns.names if header or columns.kinds else None
    return Sheet(path, text, values, names, gaps, bool(header), columns.kinds, columns.notices)


def _samples(path: Source, frame: Any, header: list[str] | None, width: int) -> Any:
    """Without empty rows, comments and repeats of the header."""
    filled = frame.notna()
    for column in (column for column in frame if frame[column].dtype.kind not in "fiub"):
        filled[column] = as_text(frame[column]) != ""
    firsts, kept = as_text(frame[0]), filled.any(axis=1)
    kept &= ~firsts.str.startswith("#") | (filled.sum(axis=1) > 1)
    for row in frame.index[kept & (firsts == header[0])] if header else ():
        kept[row] = as_text(frame.loc[row].iloc[:width]).tolist() != header
    for row in frame.index[kept & filled.iloc[:, width:].any(axis=1)]:
        raise FedCVError(f"{path}, line {row + 1}: {used_width(filled.loc[row].tolist())} cells under {width} columns.")
    require(kept.any(), f"{path} has a header and no rows.")
    return frame.loc[kept].iloc[:, :width]


def _without_titles(rows: list[list[str]]) -> list[tuple[int, list[str]]]:
    """The numbered rows from the header on, without empty ones and comments."""
    kept = [(n, cells) for n, cells in enumerate(rows) if any(cells[1:]) or cells[0][:1] not in ("", "#")]
    widths = Counter(used_width(cells) for _, cells in reversed(kept))
    for place, (_, cells) in enumerate(kept):
        if sum(map(bool, cells)) + (not cells[0]) >= widths.most_common(1)[0][0] or all(map(_is_value, cells)):
            return kept[place:]
    return kept


def _numbered(first: list[str], second: list[str]) -> list[int]:
    """If the first row only numbers the columns, as pandas and R do, the lengths of its counting runs."""
    counted = first[not first[0] :]  # pandas leaves its index unnamed
    if not all(cell.isdecimal() for cell in counted) or len(first) <= 2 - (not first[0]):
        return []
    numbers = list(map(int, counted))
    starts = [place for place, number in enumerate(numbers) if number == numbers[0]]
    runs = np.diff([*starts, len(numbers)]).tolist()
    counts = numbers[0] < 2 and numbers == [numbers[0] + step for length in runs for step in range(length)]
    sure = runs[0] > 5 or (runs[0] > 2 and any("." in cell for cell in second))  # a row of small counts is a sample
    return runs if counts and (sure or (len(runs) == 1 and not numbers[0])) else []


def _is_header(first: list[str], second: list[str], chosen: list[str], only_text: bool) -> bool:
    """A first row of numbers with one bad cell must not pass for a header, or a sample would silently be lost."""
    if any(_role(cell) or cell.casefold() in chosen for cell in first):
        return True
    above_numbers = [above for above, below in zip(first, second, strict=False) if above and NUMBER.fullmatch(below)]
    if not above_numbers and not only_text:
        return not any(map(NUMBER.fullmatch, first)) and not all(map(_is_value, first))
    return 2 * sum(not _is_value(cell) for cell in above_numbers) > len(above_numbers)


def _is_value(cell: str) -> bool:
    return cell.casefold() in (*MISSING, "true", "false") or bool(NUMBER.fullmatch(cell))


def _role(cell: str) -> str | None:
    plain = re.sub(r"[\s_-]", "", cell.casefold())
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, plain)), None)


def _find_roles(
    path: Source, header: list[str] | None, row: list[str], width: int, chosen: dict[str, str], only: str | None
) -> tuple[dict[str, int], bool]:
    """Each role's column, and whether the first is taken as the id only because it is text."""
    roles: dict[str, int] = {}
    for role in ROLES:
        columns = [i for i, name in enumerate(header or ()) if name.casefold() == chosen.get(role, "\0").casefold()]
        columns = columns or [i for i, name in enumerate(header or ()) if _role(name) == role]
        option = {"id": " Choose with the option id_column.", "label": " Choose with the option labels."}.get(role, "")
        if len(columns) > 1 and header:
            raise FedCVError(f"{path}: {header[columns[0]]} and {header[columns[1]]} could each be the {role}.{option}")
        if columns:
            roles[role] = columns[0]
    if only and only not in roles:
        roles[only] = width - 1
    if header and "id" in roles and not header[0]:
        roles["row number"] = 0
    elif (
        "id" not in roles and 0 not in roles.values() and (only or not _is_value(row[0]) or (header and not header[0]))
    ):
        return roles | {"id": 0}, not only
    return roles, False
