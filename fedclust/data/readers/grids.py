"""Tables in CSV files, workbooks and Parquet files, as pandas reads them."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcv.data.tables import HEADER_WITHIN, TABLE_SUFFIXES, read_text, visible_entries
from fedcv.errors import FedCVError, listing, require

WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
SUFFIXES = (*TABLE_SUFFIXES, *WORKBOOKS, *PARQUET)


@dataclass(frozen=True)
class Source:
    """A file, or one sheet of a workbook that has several."""

    path: Path
    sheet: str | None = None

    def __str__(self) -> str:
        return f"{self.path}" + (f", sheet {self.sheet}" if self.sheet else "")

    def as_csv(self) -> str:
        import pandas as pd

        suffix = self.path.suffix.lower()
        if suffix in PARQUET:
            return _read_parquet(self.path).to_csv(index=False)
        if suffix not in WORKBOOKS:
            return read_text(self.path)
        with _reading(self.path):
            sheet = self.sheet or _sheets(self.path)[0]
            cells = pd.read_excel(self.path, sheet, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
        return cells.to_csv(index=False, header=False, lineterminator="\n")


def files_in(path: Path) -> list[Path]:
    return [entry for entry in visible_entries(path) if entry.is_file()]


def list_tables(path: Path) -> dict[str, Source]:
    """The tables in a folder or a file, by name. A workbook with several sheets gives each under its own."""
    found: list[tuple[str, Source]] = []
    for file in (file for file in files_in(path) if file.suffix.lower() in SUFFIXES):
        sheets = _sheets(file) if file.suffix.lower() in WORKBOOKS else []
        found += [(name, Source(file, name)) for name in sheets] if len(sheets) > 1 else [(file.stem, Source(file))]
    repeated = [name for name, count in Counter(name for name, _ in found).items() if count > 1]
    require(not repeated, f"{path} has two tables named {listing(repeated)}.")
    return dict(found)


class Grid:
    """A table before anything is known of its header. Rows and columns are numbered from 0.

    Attributes:
        top: The first rows, as trimmed text.
        has_header: True if the format says that the first row is the header.
    """

    def __init__(self, source: Source, transposed: bool = False) -> None:
        self._source, self._frame, self.has_header = source, None, source.path.suffix.lower() in PARQUET
        if self.has_header and not transposed:
            self._frame = _read_parquet(source.path)
            self.top = [list(map(str, self._frame.columns)), *as_text(self._frame.head(HEADER_WITHIN)).values.tolist()]
            return
        self._take(source.as_csv())
        if transposed:
            cells = as_text(self._parse(dtype=str))
            filled = cells != ""
            cells = cells.loc[filled.sum(axis=1) > 1, filled.any()]  # without titles
            self._take(cells.T.to_csv(index=False, header=False, lineterminator="\n"))

    def body(self, start: int, text_columns: Collection[int] | None) -> Any:
        """The rows from ``start`` on. Those columns, or all if it is None, stay text. Others may be numbers."""
        if self._frame is not None:
            frame = self._frame.set_axis(range(self._frame.shape[1]), axis=1)
        else:
            types = str if text_columns is None else dict.fromkeys(text_columns, str)
            frame = self._parse(skiprows=start, dtype=types, float_precision="round_trip", low_memory=False)
        frame.index = range(start, start + len(frame))
        return frame

    def _take(self, text: str) -> None:
        """The delimiter is the first under which most rows have several cells. A comma may be a decimal mark."""
        require(text.strip(), f"{self._source} is empty.")
        for delimiter in ";\t|,":
            # Spaces between a closing quote and the delimiter are padding.
            self._text, self._delimiter = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.M), delimiter
            with suppress(FedCVError):
                widths = Counter(width for row in reversed(self._first_rows()) if (width := used_width(row)))
                if widths and widths.most_common(1)[0][0] > 1:
                    break
        self.top = self._first_rows()

    def _first_rows(self) -> list[list[str]]:
        blank = len(self._text) - len(self._text.lstrip("\n"))
        return as_text(self._parse(dtype=str, nrows=blank + HEADER_WITHIN)).values.tolist()

    def _parse(self, **options: Any) -> Any:
        import pandas as pd

        width = 1 + max(line.count(self._delimiter) for line in io.StringIO(self._text))
        options |= {"header": None, "names": range(width), "index_col": False, "skip_blank_lines": False}
        options |= {"skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
        try:
            return pd.read_csv(io.StringIO(self._text), sep=self._delimiter, **options)
        except pd.errors.ParserError as error:
            reason = str(error).strip().removeprefix("Error tokenizing data. C error: ")
            raise FedCVError(f"{self._source}: a quote is misplaced or never closed ({reason}).") from error


def used_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def as_text(cells: Any) -> Any:
    """A frame or a column as trimmed text, with nothing in its empty cells."""

    def text(cell: Any) -> str:
        cell = int(cell) if isinstance(cell, float) and cell.is_integer() else cell
        return unicodedata.normalize("NFC", str(cell).strip().strip("\ufeff\u200b"))

    plain = cells.to_numpy(object, na_value="", copy=True)
    plain.flat[:] = [text(cell) for cell in plain.flat]
    return type(cells)(plain, index=cells.index, dtype=object)


def _read_parquet(path: Path) -> Any:
    import pandas as pd

    with _reading(path):
        frame = pd.read_parquet(path, engine="pyarrow")
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    for name, column in frame.items():
        nested = column.dtype == object and column.map(pd.api.types.is_list_like).any()
        require(not nested, f"{path}: the column {name} holds lists. Give each of their values a column.")
    return frame


def _sheets(path: Path) -> list[str]:
    """Those that hold anything."""
    import pandas as pd

    with _reading(path):
        sheets = pd.read_excel(path, None, header=None, nrows=HEADER_WITHIN, engine="openpyxl")
    require(names := [str(name) for name, top in sheets.items() if top.size], f"{path} is empty.")
    return names


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise FedCVError(f"Reading {path} needs the extra: pip install '.[tables]'.") from error
    except FedCVError:
        raise
    except Exception as error:  # both libraries raise many types for a damaged file
        raise FedCVError(f"Cannot read {path}: it is damaged, or is not a {path.suffix} file ({error}).") from error
