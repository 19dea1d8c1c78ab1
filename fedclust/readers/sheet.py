"""One CSV of a multi-view folder: its header if it has one, its text columns, and its numbers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fedcv.data.tables import HEADER_WITHIN, read_number, read_text, split_rows
from fedcv.errors import FedCVError, require

ROLES = {
    "id": r"(sample|subject|patient|record|row)?ids?|sample|index|unnamed:0",
    "label": r"labels?|class|target",
    "site": r"(site|client)(id)?",
}
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null"}
_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")


@dataclass
class Sheet:
    """``text`` has the columns that play a role, such as "id". ``values`` [rows, features] has all the others."""

    path: Path
    text: dict[str, list[str]]
    values: np.ndarray
    columns: list[str] | None
    gaps: tuple[int, ...]
    """The rows that come after an empty line."""


def read_sheet(path: Path, chosen: dict[str, str], only: str | None = None) -> Sheet:
    """``chosen`` names columns by role. A file that is ``only`` for one role has it in its last column by default."""
    rows = _split(path, read_text(path))
    top = list(islice(rows, 2))
    require(top, f"{path} is empty.")
    first, second = top[0][1], top[-1][1]
    has_header = _is_header(first, second, [name.casefold() for name in chosen.values()])
    width = max(index for cells in (first, second) for index, cell in enumerate(cells) if cell) + 1
    header = (first + [""] * width)[:width] if has_header else None
    roles = _find_roles(path, header, second, width, chosen, only)
    features = [] if only else [column for column in range(width) if column not in roles.values()]
    require(features or only, f"{path} has no column of features.")

    text: dict[str, list[str]] = {role: [] for role in roles}
    numbers = _Numbers(path, [header[column] if header else str(column + 1) for column in features])
    values, lines = [], []
    for line, cells in chain(top[has_header:], rows):
        if has_header and cells == first:
            continue
        require(not any(cells[width:]), f"{path}, line {line}: {len(cells)} cells under {width} columns.")
        cells += [""] * (width - len(cells))
        for role, column in roles.items():
            text[role].append(cells[column])
        require("id" not in roles or text["id"][-1], f"{path}, line {line}: the id is empty.")
        require(
            "id" not in roles or text["id"][-1].casefold() not in _TOTALS,
            f"{path}, line {line} looks like a row of totals, not a sample. Remove it.",
        )
        lines.append(line)
        values.append(numbers.read(line, [cells[column] for column in features]))
    require(values, f"{path} has a header and no rows.")
    numbers.finish()
    gaps = tuple(row for row in range(1, len(lines)) if lines[row] > lines[row - 1] + 1)
    return Sheet(path, text, np.stack(values), numbers.names if header else None, gaps)


def _is_header(first: list[str], second: list[str], chosen: list[str]) -> bool:
    """A first row of numbers with one bad cell must not pass for a header, or a sample would silently be lost."""
    if any(_role(cell) or cell.casefold() in chosen for cell in first):
        return True
    counted = first[not first[0] :]  # pandas numbers its columns, and leaves its index unnamed
    if len(first) > 2 - (not first[0]) and counted == [str(number) for number in range(len(counted))]:
        return True
    above_numbers = [above for above, below in zip(first, second, strict=False) if above and _NUMBER.fullmatch(below)]
    return 2 * sum(not _is_value(cell) for cell in above_numbers) > len(above_numbers)


def _is_value(cell: str) -> bool:
    return cell.casefold() in _MISSING or bool(_NUMBER.fullmatch(cell))


def _role(cell: str) -> str | None:
    plain = re.sub(r"[\s_-]", "", cell.casefold())
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, plain)), None)


def _split(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """The rows from the header on, without empty ones and comments."""
    top = "\n".join(text.lstrip("\n").split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
    delimiter, width = ",", 1
    for candidate in ";\t|,":  # the comma is last, because it may be a decimal mark
        rows = [cells for _, cells in split_rows(path, top, candidate, strict=False) if any(cells)]
        widths = Counter(max(i for i, cell in enumerate(cells) if cell) + 1 for cells in reversed(rows))
        if widths and (usual := widths.most_common(1)[0][0]) > 1:
            delimiter, width = candidate, usual
            break
    started = False
    for line, cells in split_rows(path, text, delimiter, strict=True):
        if not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        filled = sum(map(bool, cells)) + (not cells[0])
        started = started or filled >= width or all(map(_is_value, cells))  # anything before is a title
        if started:
            yield line, cells


def _find_roles(
    path: Path, header: list[str] | None, row: list[str], width: int, chosen: dict[str, str], only: str | None
) -> dict[str, int]:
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
        roles["id"] = 0
    return roles


class _Numbers:
    """Reads rows of numbers. A file has one decimal mark, and 1,234 counts as 1.234 only if another cell shows it."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.names = path, names
        self._doubtful: tuple[str, str] | None = None
        self._seen: dict[str, int] = {}

    def read(self, line: int, cells: list[str]) -> np.ndarray:
        joined = " ".join(cells)
        if "." in joined:
            self._seen.setdefault("point", line)
        if "," in joined and "comma" not in self._seen:
            for name, cell in zip(self.names, cells, strict=True):
                if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell):
                    self._doubtful = self._doubtful or (cell.lstrip("+-"), self._where(line, name))
                elif re.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?", cell):
                    self._seen["comma"] = line
        if "_" not in joined:
            try:
                return np.array([cell.replace(",", ".") for cell in cells] if "," in joined else cells, dtype=float)
            except ValueError:
                pass
        return np.array([self._read_cell(line, name, cell) for name, cell in zip(self.names, cells, strict=True)])

    def finish(self) -> None:
        if self._doubtful and "comma" not in self._seen:
            read_number(*self._doubtful)
        require(
            len(self._seen) < 2,
            f"{self.path} has a decimal point on line {self._seen.get('point')} and a decimal comma on line "
            f"{self._seen.get('comma')}. Use one of them, and no thousands separator.",
        )

    def _read_cell(self, line: int, name: str, cell: str) -> float:
        if cell.casefold() in _MISSING:
            return np.nan
        if cell.casefold() in ("true", "false"):
            return float(cell.casefold() == "true")
        cell = cell.replace("\u2212", "-")
        plain = cell.count(",") == 1 and "." not in cell
        return read_number(cell.replace(",", ".") if plain else cell, self._where(line, name))

    def _where(self, line: int, name: str) -> str:
        return f"{self.path}, line {line}, column {name}"
