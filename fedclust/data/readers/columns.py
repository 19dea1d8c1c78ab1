"""A table's columns as numbers, dates or categories."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedclust.data.readers.categories import DATE, category_of
from fedclust.data.readers.dataset import Layout, is_among
from fedclust.data.readers.doubts import find_codes
from fedclust.data.readers.names import MISSING, as_mark, is_number
from fedcv.data.tables import as_text, read_number
from fedcv.errors import FedCVError, listing, require

DECIMAL_COMMA = re.compile(r"[+\u2212-]?\d*,\d+([eE][+-]?\d+)?")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_WITH_UNIT = re.compile(r"[<>$€£( ]*[+-]?\d[\d.,'’\s]*\D{0,8}")
_MONTH = r"\b(?i:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
_DATE = re.compile(rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}([ T].+)?|(?=.*\b\d{{4}}\b).*{_MONTH}.*|\d\d?-{_MONTH}-\d\d")
_FEW_CATEGORIES = 10


@dataclass
class Columns:
    """Reads a table's columns one by one.

    Attributes:
        where: How a message names a row, without its number.
        table: The table's name, for advice.
        known: By name in lower case, the kinds of a trained model's columns. That of a column of numbers is None.
        formats: The ``decimal`` mark, if it is a comma, and by column whether the day comes first, as ``day_first``.
            It starts as the model remembers them, which settles a table that could be read in two ways.
        values: Each column's name, and its numbers with NaN for an empty cell, or its categories with "".
    """

    where: str
    table: str
    layout: Layout
    known: dict[str, Any]
    formats: dict[str, Any]
    values: list[tuple[str, np.ndarray]] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)
    _marks: dict[str, int] = field(default_factory=dict)
    _doubtful: tuple[str, str] | None = None

    def add(self, name: str, column: Any) -> None:
        """``column`` is a pandas Series, whose index is the rows' lines."""
        known = self.known.get(name.casefold(), self.layout.categories.get(name.casefold()))
        marks = missing_marks(self.layout, name)
        if column.dtype.kind in "fiub" and not isinstance(known, list):
            values = column.to_numpy(float, na_value=np.nan)
            values = np.where(np.isin(values, [float(m) for m in marks if _PLAIN.fullmatch(m)]), np.nan, values)
            require(
                known != DATE or np.isnan(values).all(),
                f"{self._at(column.index[0], name)} holds a number, where the model had dates.",
            )
            return self.values.append((name, values))
        cells = as_text(column)
        marks -= {as_mark(category) for category in known} if isinstance(known, list) else set()
        filled = cells[~cells.isin([cell for cell in cells.unique() if as_mark(cell) in marks])]
        firsts = filled.drop_duplicates()
        many = len(firsts) > _FEW_CATEGORIES
        numeric = [cell for cell in firsts if is_number(cell) or (many and _WITH_UNIT.fullmatch(cell))]
        dated = 2 * sum(bool(_DATE.fullmatch(cell)) for cell in firsts) > len(firsts)
        numbers = 2 * filled.isin(numeric).sum() >= len(filled) or (many and 2 * len(numeric) > len(firsts))
        if isinstance(known, list) or not (name.casefold() in self.known or dated or numbers):
            categories = cells.map({cell: category_of(cell) for cell in firsts})
            return self.values.append((name, categories.to_numpy(object, na_value="")))
        if known == DATE or (dated and name.casefold() not in self.known):
            return self.values.append((name, self._days(name, filled).reindex(cells.index).to_numpy(float)))
        read = {cell: self._number(line, name, cell) for line, cell in firsts.items()}
        return self.values.append((name, cells.map(read).to_numpy(float)))

    def check(self) -> None:
        """A file has one decimal mark, and 1,234 counts as 1.234 only if another cell shows it. Codes are refused."""
        if self._doubtful and "comma" not in self._marks and ("point" in self._marks or "decimal" not in self.formats):
            read_number(*self._doubtful)
        require(
            len(self._marks) < 2,
            f"{self.where} {self._marks.get('comma')} has a decimal comma, but there is a decimal point on line "
            f"{self._marks.get('point')}. Use one of them, and no thousands separator.",
        )
        if "comma" in self._marks:
            self.formats["decimal"] = ","
        names, values = self.numbers()
        found = [
            (names[c], f"{code:.12g}")
            for c, code in find_codes(values)
            if not is_among(names[c], self.layout.keep_columns)
        ]
        if found:
            columns, codes = (list(dict.fromkeys(part)) for part in zip(*found, strict=True))
            marks, kept = (
                ",".join([*self.layout.missing_values, *codes]),
                ",".join(columns) if len(columns) < 9 else "*",
            )
            raise FedCVError(
                f"{self.where.rpartition(',')[0]}: {listing(codes)} in {listing(columns, 5)} looks like a code for a "
                f"missing value. If it is, set --data.missing_values={marks}, or '{'='.join(found[0])}' for one "
                f"column. If it is a real value, set --data.keep_columns '{kept}'."
            )

    def numbers(self) -> tuple[list[str], np.ndarray]:
        """The columns that hold plain numbers, and those [rows, columns]."""
        found = [(name, own) for name, own in self.values if own.dtype != object and name not in self.dates]
        return [name for name, _ in found], np.stack([own for _, own in found], 1) if found else np.empty((0, 0))

    def _days(self, name: str, filled: Any) -> Any:
        import pandas as pd

        def parsed(texts: Any, **options: Any) -> Any:
            return pd.to_datetime(texts, errors="coerce", utc=True, **{"format": "mixed", **options})

        ends = filled.str.extract(r"^(\d{1,2})([-/.])(\d{1,2})\2").dropna()
        firsts, seconds = (ends[column].astype(int) for column in (0, 2))
        day_first, month_first = bool((firsts > 12).any() or (ends[1] == ".").any()), bool((seconds > 12).any())
        if day_first != month_first:
            self.formats["day_first"] = self.formats.get("day_first", {}) | {name.casefold(): day_first}
        order = None if day_first and month_first else self.formats.get("day_first", {}).get(name.casefold())
        require(
            order is not None or (firsts == seconds).all(),
            f"{self._at(next(iter(ends.index), 0), name)}: it is unclear whether the day or the month comes first. "
            "Write dates as 2024-03-31.",
        )
        dates = parsed(filled).mask(filled.index.isin(ends.index), parsed(filled, dayfirst=bool(order)))
        for line, cell in filled[dates.isna() | ~filled.str.fullmatch(_DATE).astype(bool)].items():
            raise self._unreadable(line, name, cell, "a date")
        self.dates.append(name)
        return (dates - pd.Timestamp(0, tz="UTC").as_unit("s")) / pd.Timedelta(days=1)

    def _number(self, line: int, name: str, cell: str) -> float:
        if cell.casefold() in ("true", "false"):
            return float(cell.casefold() == "true")
        cell = cell.replace("\u2212", "-")
        if _PLAIN.fullmatch(cell):
            if "." in cell:
                self._marks.setdefault("point", line)
            return float(cell)
        if not DECIMAL_COMMA.fullmatch(cell):
            raise self._unreadable(line, name, cell, "a number")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell):
            self._doubtful = self._doubtful or (cell.lstrip("+-"), self._at(line, name))
        else:
            self._marks.setdefault("comma", line)
        return float(cell.replace(",", "."))

    def _unreadable(self, line: int, name: str, cell: str, what: str) -> FedCVError:
        plainly = "Write numbers without units or thousands separators. " * bool(
            _WITH_UNIT.fullmatch(cell) and what == "a number"
        )
        row = f"the row with --data.skip_rows '{self.table}:{line}', or " * self.where.endswith("line")
        return FedCVError(
            f"{self._at(line, name)}: {cell!r} is not {what}. {plainly}If it means that the value is missing, set "
            f"--data.missing_values '{cell}'. Otherwise leave out {row}the column with --data.skip_columns '{name}'."
        )

    def _at(self, line: int, name: str) -> str:
        return f"{self.where} {line}, {'column' if self.where.endswith('line') else 'row'} {name}"


def missing_marks(layout: Layout, column: str) -> set[str]:
    """What stands for a missing value in this column."""
    given = (mark.rpartition("=") for mark in layout.missing_values)
    return MISSING | {as_mark(mark) for name, _, mark in given if not name or is_among(column, [name])}
