"""Which of a table's rows are samples, and turning a table that has its samples in columns."""

import re
from typing import Any

from fedclust.data.readers.dataset import Layout, is_among
from fedclust.data.readers.header import Header
from fedclust.data.readers.names import is_like_id, is_number, is_value
from fedcv.data.tables import Grid, as_text, used_width
from fedcv.errors import FedCVError, listing, require

TOTALS = re.compile(r"(grand |sub-? ?)?totals?(\W.*)?|(sum|mean|average|median|std|sd)\W*", re.IGNORECASE)


class SkippedRows:
    """Those that the option skip_rows names in one table. ``line in rows`` asks about a line."""

    def __init__(self, given: tuple[str, ...], table: str, unnamed_too: bool) -> None:
        prefix = f"{table.casefold()}:"
        own = [
            row.removeprefix(prefix) for row in given if row.startswith(prefix) or unnamed_too or not row[0].isdigit()
        ]
        spans = [span for row in own if (span := re.fullmatch(r"(\d+)(?:-(\d+))?", row))]
        self._lines = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans]
        self._names = set(own) - {span[0] for span in spans}

    def has(self, line: int, first_cell: str) -> bool:
        return first_cell.casefold() in self._names or any(line in lines for lines in self._lines)


def sample_rows(where: object, frame: Any, header: Header, skipped: SkippedRows, notices: list[str]) -> Any:
    """The frame without empty rows, comments, repeats of the header, footnotes, and the rows that are skipped."""
    names, width = header.names, len(header.first)
    filled = frame.notna()
    for column in (column for column in frame if frame[column].dtype.kind not in "fiub"):
        filled[column] = as_text(frame[column]) != ""
    firsts, counts = as_text(frame[0]), filled.sum(axis=1)
    asked = [line for line, cell in firsts.items() if skipped.has(line, cell)]
    kept = (counts > 0) & ~frame.index.isin(asked)

    hashed = [line for line, cell in firsts[kept].items() if cell.startswith("#") and not is_value(cell)]
    for line in hashed if 2 * len(hashed) < kept.sum() or (counts[hashed] == 1).all() else ():
        kept[line] = any(map(is_number, as_text(frame.loc[line]).iloc[1:])) and not firsts[line].startswith("# ")
    for line in frame.index[kept & (firsts == names[0])] if names else ():
        kept[line] = as_text(frame.loc[line].iloc[:width]).tolist() != names
    notes = list(header.notes)
    for line in reversed(frame.index[kept]):
        if width == 1 or counts[line] > 1 or not re.search(r"[^\W\d].*[ :]|[ :].*[^\W\d]|^[-=_*]{3}", firsts[line]):
            break
        kept[line] = False
        notes.append(line)
    for line in frame.index[kept & filled.iloc[:, width:].any(axis=1)]:
        raise FedCVError(
            f"{where}, line {line}: {used_width(filled.loc[line].tolist())} cells under {width} columns. Quote a cell "
            "that holds the delimiter, or leave the row out with --data.skip_rows."
        )
    require(kept.any(), f"{where} has a header and no rows.")
    notices += [f"line {listing(sorted(notes))} is left out, because it holds notes and no sample"] * bool(notes)
    notices += [f"line {listing(asked)} is left out, as asked"] * bool(asked)
    return frame.loc[kept].iloc[:, :width]


def turned(grid: Grid, header: Header, skipped: SkippedRows, layout: Layout, notices: list[str]) -> Grid:
    """The table with its samples in rows, and without the columns that only annotate the features."""
    if header.names is None and not is_value(header.first[0]) and is_like_id(header.first[0]):
        header = Header(header.first, header.start + 1, header.first, [], [])
    cells = as_text(sample_rows(grid.where, grid.body(header.start), header, skipped, notices))
    if (names := header.names) is None:
        return Grid(grid.where, cells.T.to_csv(index=False, header=False, lineterminator="\n"), ",")
    rows_named = not names[0] or is_like_id(names[0]) or not all(map(is_value, cells[0]))
    numbered = sum(any(map(str.isdigit, name)) for name in names)
    numeric = sum(any(map(is_number, cells[column])) for column in cells)
    doubtful = []
    for column, name in list(enumerate(names))[rows_named:]:
        if is_among(name, layout.keep_columns):
            continue
        odd = not any(map(str.isdigit, name)) and numbered > max(10, len(names) / 2)
        words = (
            2 * numeric > len(names)
            and not any(map(is_number, cells[column]))
            and not all(map(is_value, cells[column]))
        )
        if is_among(name, layout.skip_columns):
            notices.append(f"{name} is left out, as asked")
        elif words or (odd and is_like_id(name)):
            notices.append(f"{name} is left out, because it describes the features, and is no sample")
        else:
            doubtful += [name] * (odd or (is_like_id(name) and not name[-1].isdigit()) or bool(TOTALS.fullmatch(name)))
            continue
        del cells[column]
    require(
        not doubtful,
        f"{grid.where}: {listing(doubtful)} is not named like the samples, and may describe the features. Set "
        f"--data.skip_columns '{','.join([*layout.skip_columns, *doubtful])}', or "
        "--data.keep_columns if it is a sample.",
    )
    cells.columns = [names[column] for column in cells]
    rows = (
        cells.set_axis(cells.iloc[:, 0].tolist()).iloc[:, 1:]
        if rows_named
        else cells.set_axis(range(1, len(cells) + 1))
    )
    corner = "" if "id" in (str(name).casefold() for name in rows.index) else "id"
    return Grid(grid.where, rows.T.to_csv(index_label=corner, lineterminator="\n"), ",")
