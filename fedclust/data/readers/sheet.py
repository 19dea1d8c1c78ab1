"""One table of a multi-view data set: its ids, labels and sites, and its features."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedclust.data.readers.categories import sources_of
from fedclust.data.readers.columns import DECIMAL_COMMA, Columns, missing_marks
from fedclust.data.readers.dataset import Layout
from fedclust.data.readers.doubts import ENOUGH, ends_in_totals
from fedclust.data.readers.header import Header, find_header
from fedclust.data.readers.names import ROLES, as_mark, is_value
from fedclust.data.readers.roles import Roles
from fedclust.data.readers.rows import TOTALS, SkippedRows, sample_rows, turned
from fedclust.data.readers.sources import Source
from fedcv.data.tables import as_text, from_text_cell
from fedcv.errors import FedCVError, require


@dataclass
class Sheet:
    """A table that has been read.

    Attributes:
        rows: How many samples it has.
        names: All its columns, as the file has them.
        text: By role, such as "id", the column that plays it.
        gaps: Without ids, the rows that come after an empty line.
        keys: The columns, in lower case, that could be ids with an unusual name.
        values: The features by name, as numbers or as categories.
        dates: The names of those that held dates.
        reading: What a model must remember to read such a table again.
    """

    path: Source
    rows: int = 0
    has_header: bool = False
    names: list[str] = field(default_factory=list)
    text: dict[str, list[str]] = field(default_factory=dict)
    gaps: tuple[int, ...] = ()
    keys: list[str] = field(default_factory=list)
    values: list[tuple[str, np.ndarray]] = field(default_factory=list)
    dates: list[str] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def read_sheet(path: Source, table: str, layout: Layout, chosen: dict[str, str], only: str | None = None) -> Sheet:
    """``chosen`` names columns by role. A file that is ``only`` for one role has it in its last column by default."""
    grid, where = path.grid(), f"{path}, line"
    skipped = SkippedRows(layout.skip_rows, table, unnamed_too=not only)
    lines = [line for line, cells in grid.top.items() if skipped.has(line, cells[0])]
    header = find_header(grid, lines, [name.casefold() for name in chosen.values()], bool(only))
    sheet = Sheet(path, names=header.names or [])
    if not only and _has_samples_in_columns(layout, header):
        grid, skipped = turned(grid, header, skipped, layout, sheet.notices), SkippedRows((), table, False)
        header, where, chosen = find_header(grid, (), ()), f"{path}, column", {"id": "id"} | chosen
    names = header.names or [str(column + 1) for column in range(len(header.first))]
    known, reading, is_whole = ({}, {}, False) if only else _trained_view(layout, table, names, bool(header.names))
    roles = Roles(path, header, names, layout, known, {r: reading[r] for r in ROLES if r in reading} | chosen, only)

    frame = grid.body(header.start, roles.text_columns())
    texts = (as_text(frame[column].head(1000)) for column in frame if frame[column].dtype.kind not in "fiub")
    if any(DECIMAL_COMMA.fullmatch(cell) for column in texts for cell in column):
        frame = grid.body(header.start)  # so that a decimal point shows too
    frame = sample_rows(path, frame, header, skipped, sheet.notices)
    roles.settle(frame)
    sheet.rows, sheet.has_header, sheet.names = len(frame), bool(header.names), [*names, *sheet.names]
    sheet.text = {role: list(map(from_text_cell, as_text(frame[column]))) for role, column in roles.columns.items()}
    if "label" in sheet.text:
        marks = missing_marks(layout, names[roles.columns["label"]])
        sheet.text["label"] = ["" if as_mark(label) in marks else label for label in sheet.text["label"]]
    sheet.gaps, sheet.keys = tuple((np.flatnonzero(np.diff(frame.index) > 1) + 1).tolist()), roles.keys(frame)

    columns = Columns(where, table, layout, known, {key: how for key, how in reading.items() if key not in ROLES})
    for column in () if only else roles.others(frame):
        if reason := roles.why_not_a_feature(column, frame[column], is_whole):
            sheet.notices.append(f"{'' if header.names else 'column '}{names[column]} is left out, {reason}")
        else:
            columns.add(names[column], frame[column])
    _check_rows(where, table, frame.index.tolist(), sheet.text.get("id", []), columns.numbers()[1])
    columns.check()
    require(only or columns.values, f"{path} has no column of features. {'; '.join(sheet.notices)}".strip())
    sheet.values, sheet.dates, sheet.reading = columns.values, columns.dates, columns.formats | roles.unusual()
    return sheet


def _check_rows(where: str, table: str, lines: list[int], ids: list[str], values: np.ndarray) -> None:
    totals = [line for line, name in zip(lines, ids, strict=False) if TOTALS.fullmatch(name)]
    if len(ids) >= ENOUGH and values.size and all(any(map(str.isdigit, name)) for name in ids[:-5]):
        ends = zip(lines[-5:], ids[-5:], np.isnan(values[-5:]).mean(1), strict=True)  # such as "Rows:,90"
        totals += [
            line
            for line, name, empty in ends
            if 0.5 <= empty < 1 and not any(map(str.isdigit, name)) and line not in totals
        ]
    if totals := totals or lines[-1:] * ends_in_totals(values):
        rows = ",".join(f"{table}:{line}" for line in totals)
        way = f"--data.skip_rows '{rows}'" if where.endswith("line") else "--data.skip_columns"
        raise FedCVError(f"{where} {totals[0]} looks like a row of totals, not a sample. Remove it, or set {way}.")
    for line, name in zip(lines, ids, strict=False):
        require(name, f"{where} {line}: the id is empty. Fill it in, or set --data.skip_rows '{table}:{line}'.")
        require(
            "E+" not in name.upper() or not is_value(name),
            f"{where} {line}: a spreadsheet has rounded the id {name}. Export the table again, with the ids as text.",
        )


def _has_samples_in_columns(layout: Layout, header: Header) -> bool:
    """As the user says, or as in the training data unless the header has the model's columns."""
    if layout.samples_in or layout.trained.get("reading", {}).get("samples_in") != "columns":
        return layout.samples_in == "columns"
    return not any(set(view["columns"] or ()) & set(header.names or ()) for view in layout.trained["views"])


def _trained_view(
    layout: Layout, table: str, names: list[str], has_header: bool
) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Of the model's view that has this name, or else most of these columns and no others: the kinds of its columns,
    how it was read, and whether other columns are certain not to be features."""
    name, held = layout.renamed.get(table, table).casefold(), set(map(str.casefold, names))
    fitting = []
    for view in layout.trained.get("views", ()):
        kinds = view.get("kinds", {})
        known = {source.casefold(): kinds.get(source) for source in sources_of(view["columns"] or [], kinds)}
        if (named := view["name"].casefold() == name) or (known and known.keys() <= held):
            reading = layout.trained.get("reading", {}).get("views", {}).get(view["name"], {})
            fitting.append((known, reading, named and has_header and bool(known.keys() & held)))
    return max(fitting, key=lambda found: (found[2], len(found[0])), default=({}, {}, False))
