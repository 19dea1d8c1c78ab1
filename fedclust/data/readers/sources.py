"""Where tables are kept: CSV files, the sheets of workbooks, and Parquet files."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcv.data.tables import HEADER_WITHIN, TABLE_SUFFIXES, Grid, as_text, read_text, visible_entries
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

    def grid(self) -> Grid:
        suffix = self.path.suffix.lower()
        return (
            ParquetGrid(self) if suffix in PARQUET else Grid(self, self.as_csv(), "," if suffix in WORKBOOKS else None)
        )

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


class ParquetGrid(Grid):
    """Its first row is the header, and its numbers never become text."""

    def __init__(self, source: Source) -> None:
        frame = _read_parquet(source.path)
        self.where, self.delimiter = source, ","
        self._frame = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(2, len(frame) + 2))
        rows = [list(map(str, frame.columns)), *as_text(frame.head(HEADER_WITHIN)).values.tolist()]
        self.top = dict(enumerate(rows, 1))
        self.lengths = dict.fromkeys(self.top, frame.shape[1])

    def body(self, line: int, text_columns: Collection[int] | None = None) -> Any:
        return self._frame.loc[line:]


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
