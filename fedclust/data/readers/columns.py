"""A table's columns as numbers: what is done with categories, dates and empty cells."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedclust.data.readers.grids import as_text
from fedcv.data.tables import natural_key, read_number, spelling_key
from fedcv.errors import FedCVError, listing, require

DATE = "date"
MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "?", "<na>", "nat"}
NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_WITH_UNIT = re.compile(r"[<>$€£ ]*[+-]?\d[\d., ]*\D{0,8}")
_MONTH = r"\b(?i:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
_DATE = re.compile(rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}([ T].+)?|(?=.*\b\d{{4}}\b).*{_MONTH}.*")
_FEW_CATEGORIES, _MOST_CATEGORIES = 10, 50


@dataclass
class Columns:
    """Turns a table's columns, one by one, into columns of numbers with NaN for an empty cell.

    Attributes:
        where: The table, for messages.
        known: By name in lower case, the kinds of a trained model's columns.
        kinds: By name, ``DATE`` or the list of categories, for the columns that did not hold numbers.
        notices: What was done with any column that was not simply read.
    """

    where: str
    known: Mapping[str, Any]
    names: list[str] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)
    kinds: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    _marks: dict[str, int] = field(default_factory=dict)
    _doubtful: tuple[str, str] | None = None

    def add(self, name: str, column: Any) -> None:
        """``column`` is a pandas Series, whose index is the rows' numbers."""
        is_category = isinstance(known := self.known.get(name.casefold()), list)
        if known == DATE and column.dtype.kind in "fiub":
            require(column.isna().all(), f"{self.where}: {name} holds numbers, where the model had dates.")
        if column.dtype.kind in "fiub" and not is_category:
            return self._append(name, column.to_numpy(float, na_value=np.nan))
        cells = as_text(column)
        filled = cells[~cells.str.casefold().isin(MISSING)]
        firsts = filled.drop_duplicates()
        if is_category:
            return self._categories(name, cells, filled)
        if all(map(_DATE.fullmatch, firsts)) and len(firsts):
            return self._dates(name, cells, filled)
        many = len(firsts) > _FEW_CATEGORIES
        numeric = [cell for cell in firsts if _is_number(cell) or (many and _WITH_UNIT.fullmatch(cell))]
        if 2 * filled.isin(numeric).sum() >= len(filled):
            numbers = {cell: self._number(row + 1, name, cell) for row, cell in firsts.items()}
            return self._append(name, cells.map(numbers).to_numpy(float))
        for row, cell in firsts.items() if 2 * sum(bool(_DATE.fullmatch(c)) for c in firsts) > len(firsts) else ():
            require(_DATE.fullmatch(cell), f"{self._at(row + 1, name)}: {cell!r} is not a date.")
        if len(firsts) > _MOST_CATEGORIES or (many and 2 * len(firsts) > len(filled)):
            return self.notices.append(
                f"{name} is left out, because its {len(firsts)} texts are too many for categories"
            )
        return self._categories(name, cells, filled)

    def finish(self) -> np.ndarray:
        """[rows, columns]. A file has one decimal mark, and 1,234 counts as 1.234 only if another cell shows it."""
        if self._doubtful and "comma" not in self._marks:
            read_number(*self._doubtful)
        require(
            len(self._marks) < 2,
            f"{self.where} has a decimal point on line {self._marks.get('point')} and a decimal comma on line "
            f"{self._marks.get('comma')}. Use one of them, and no thousands separator.",
        )
        require(self.values, f"{self.where} has no column of features. {'; '.join(self.notices)}".strip())
        values = np.stack(self.values, 1)
        empty = np.isnan(values[~np.isnan(values).all(1)]).sum(0)
        gaps = {self._source_of(name): count for name, count in zip(self.names, empty, strict=True) if count}
        if gaps:
            counted = listing(f"{name} ({count})" for name, count in gaps.items())
            self.notices.append(f"empty cells take their column's mean over all clients, in {counted}")
        return values

    def _source_of(self, name: str) -> str:
        return next((source for source in self.kinds if name.startswith(f"{source}=")), name)

    def _append(self, name: str, values: np.ndarray) -> None:
        self.names.append(name)
        self.values.append(values)

    def _categories(self, name: str, cells: Any, filled: Any) -> None:
        keys = filled.map(_category).reindex(cells.index)
        self.kinds[name] = values = sorted(keys.dropna().unique(), key=natural_key)
        for value in values:
            self._append(f"{name}={value}", np.where(keys.isna(), np.nan, keys == value))
        self.notices.append(f"{name} holds categories, and each of {listing(values)} is a column of 0 and 1")

    def _dates(self, name: str, cells: Any, filled: Any) -> None:
        import pandas as pd

        def parsed(texts: Any, **options: Any) -> Any:
            return pd.to_datetime(texts, errors="coerce", utc=True, **{"format": "mixed", **options})

        ends = filled.str.extract(r"^(\d{1,2})([-/.])(\d{1,2})\2").dropna()
        firsts, seconds = (ends[column].astype(int) for column in (0, 2))
        day_first, month_first = (firsts > 12).any() or (ends[1] == ".").any(), (seconds > 12).any()
        require(
            day_first != month_first or (firsts == seconds).all(),
            f"{self.where}, column {name}: it is unclear whether the day or the month comes first. "
            "Write dates as 2024-03-31.",
        )
        dates = parsed(filled).mask(filled.index.isin(ends.index), parsed(filled, dayfirst=bool(day_first)))
        for row, cell in filled[dates.isna()].items():
            raise FedCVError(f"{self._at(row + 1, name)}: {cell!r} is not a date.")
        days = (dates - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)
        self.kinds[name] = DATE
        self._append(name, days.reindex(cells.index).to_numpy(float))
        self.notices.append(f"{name} holds dates, which count as days since 1970")

    def _number(self, line: int, name: str, cell: str) -> float:
        if cell.casefold() in ("true", "false"):
            return float(cell.casefold() == "true")
        cell = cell.replace("\u2212", "-")
        if "." in cell:
            self._marks.setdefault("point", line)
        if _PLAIN.fullmatch(cell):
            return float(cell)
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell):
            self._doubtful = self._doubtful or (cell.lstrip("+-"), self._at(line, name))
        elif DECIMAL_COMMA.fullmatch(cell):
            self._marks.setdefault("comma", line)
        return read_number(cell.replace(",", ".") if DECIMAL_COMMA.fullmatch(cell) else cell, self._at(line, name))

    def _at(self, line: int, name: str) -> str:
        return f"{self.where}, line {line}, column {name}"


def _category(cell: str) -> str:
    return spelling_key(unicodedata.normalize("NFKC", cell).rstrip(".") or cell)


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.replace("\u2212", "-"))) or cell.casefold() in ("true", "false")


def expanded(sources: list[str], kinds: Mapping[str, Any]) -> list[str]:
    """The names of the columns of numbers that these columns of a table become."""
    lists = {name: kind for name, kind in kinds.items() if kind != DATE}
    return [
        n for source in sources for n in ([f"{source}={v}" for v in lists[source]] if source in lists else [source])
    ]


def sources_of(columns: list[str], kinds: Mapping[str, Any]) -> list[str]:
    """For each column of numbers, the table's column that it came from."""
    lists = {f"{name}={value}": name for name, kind in kinds.items() if kind != DATE for value in kind}
    return [lists.get(column, column) for column in columns]
