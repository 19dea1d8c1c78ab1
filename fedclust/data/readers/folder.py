"""A folder with one table for each view, joined on an id column if there is one."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedclust.data.readers.dataset import NO_LABELS, Layout, MultiView, make_view, require_size
from fedclust.data.readers.grids import SUFFIXES, Source, files_in, list_tables
from fedclust.data.readers.sheet import Sheet, read_sheet
from fedcv.errors import listing, require, suggestion

SITES_FILE = "sites"
_LABEL_FILES = ("labels", "label", "y", "gt", "truth", "classes", "target", "targets")
_NOT_VIEWS = (SITES_FILE, "assignments", "predictions", *_LABEL_FILES)


def read_folder(path: Path, layout: Layout) -> MultiView:
    tables = list_tables(path)
    names = [name if name in tables else Path(name).stem for name in layout.views or ()]
    for name in names:
        require(name in tables, f"views: {path} has no table {name}.{suggestion(name, tables)}")
    label_file = Path(layout.labels or "").stem
    label_files = [label_file] if label_file in tables else [n for n in tables if n.casefold() in _LABEL_FILES]
    notices = [] if names else _unread(path)
    names = names or [name for name in tables if name.casefold() not in _NOT_VIEWS and name not in label_files]
    require(names, f"{path} holds no table with a view.")
    require(not layout.mask, f"{path}: tables have no mask. A sample that a table lacks is without that view.")

    chosen = {"id": layout.id_column, "label": None if label_file in (NO_LABELS, *tables) else layout.labels}
    columns, transposed = {role: name for role, name in chosen.items() if name}, layout.samples_in == "columns"

    def read_views() -> dict[str, Sheet]:
        return {
            n: read_sheet(tables[n], columns, None, transposed, layout.known_kinds, layout.skip_columns) for n in names
        }

    sheets = read_views()
    if not layout.id_column and (key := _shared_key(list(sheets.values()))):
        columns["id"] = key
        sheets = read_views()
    extras = [read_sheet(tables[name], columns, only="label") for name in label_files if layout.labels != NO_LABELS]
    extras = [_less_header(sheet, next(iter(sheets.values()))) for sheet in extras]
    if layout.samples_in is None:
        _refuse_transposed(path, list(sheets.values()))
    ids, places = _join(list(sheets.values()), extras)
    require_size(path, len(ids) * sum(sheet.values.shape[1] for sheet in sheets.values()))
    joined = all("id" in sheet.text for sheet in sheets.values())
    require(joined or not layout.id_column, f"id_column: not every view in {path} has a column {layout.id_column}.")

    views = []
    for name, sheet in sheets.items():
        values = np.full((len(ids), sheet.values.shape[1]), np.nan)
        values[places[sheet.path]] = sheet.values
        views.append(
            replace(make_view(sheet.path, name, values, ids, gaps=True), columns=sheet.columns, kinds=sheet.kinds)
        )
        notices += [f"in {name}, {notice}" for notice in sheet.notices]
    for name in () if layout.known_widths else layout.skip_columns:
        require(any(f", {name} is left out" in n.casefold() for n in notices), f"skip_columns: no view has {name}.")
    labels, sites = (_gather(role, [*sheets.values(), *extras], ids, places) for role in ("label", "site"))
    require(labels or layout.labels in (None, NO_LABELS), f"labels: {path} has no file or column {layout.labels}.")
    notes = [f"{name} has {'a' if sheet.has_header else 'no'} header" for name, sheet in sheets.items()]
    notes.append("rows are joined on their ids" if joined else "rows are matched by position")
    notes += [f"the labels are in {s.path.path.name}" for s in (*sheets.values(), *extras) if "label" in s.text]
    return MultiView(views, ids, None if layout.labels == NO_LABELS else labels, sites, notes, notices=notices)


def _unread(path: Path) -> list[str]:
    """A notice of the files beside the tables, any of which may have been meant as a view."""
    others = [file for file in files_in(path) if file.suffix.lower() not in (*SUFFIXES, ".md", ".yaml", ".yml")]
    for file in others:
        advice = "Save it as .xlsx or CSV, or name the views with the option views"
        require(file.suffix.lower() not in (".xls", ".ods"), f"{file} is a workbook that fedcv cannot read. {advice}.")
    return [f"not read, as they are not CSV, xlsx or Parquet: {listing(file.name for file in others)}"] * bool(others)


def _less_header(labels: Sheet, view: Sheet) -> Sheet:
    """A column of text shows its header by having one row too many, with a first cell that no other has."""
    cells = labels.text["label"]
    if labels.has_header or len(cells) != len(view.values) + 1 or cells[0] in cells[1:]:
        return labels
    if "id" in labels.text and "id" in view.text:  # a row for no known sample is ignored anyway
        return labels
    return replace(labels, text={role: column[1:] for role, column in labels.text.items()}, values=labels.values[1:])


def _refuse_transposed(path: Path, sheets: list[Sheet]) -> None:
    if len(sheets) > 1 and all(sheet.columns and "id" in sheet.text for sheet in sheets):
        one, other = sheets[:2]
        names = set(one.columns or ()), set(other.columns or ())
        require(
            set(one.text["id"]) & set(other.text["id"]) or 2 * len(names[0] & names[1]) <= min(map(len, names)),
            f"{path}: {one.path.path.name} and {other.path.path.name} share their columns' names, and none of their "
            "rows' ids. If each column is a sample, set the option samples_in to columns.",
        )


def _shared_key(sheets: list[Sheet]) -> str | None:
    """An id column with an unusual name: it is the first of every view, and gives each row its own whole number."""
    firsts = {sheet.columns[0].casefold() if sheet.columns and "id" not in sheet.text else "" for sheet in sheets}
    if len(sheets) < 2 or len(firsts) > 1 or not (name := firsts.pop()) or name[-1].isdigit():
        return None
    if any(sheet.kinds.keys() & {(sheet.columns or [""])[0]} for sheet in sheets):
        return None
    keys = [sheet.values[:, 0] for sheet in sheets]
    return name if all((key % 1 == 0).all() and len(np.unique(key)) == len(key) for key in keys) else None


def _join(views: list[Sheet], extras: list[Sheet]) -> tuple[list[str], dict[Source, np.ndarray]]:
    """All samples' ids, and for each file the sample in each of its rows. A row for no known sample has −1."""
    named = [sheet for sheet in views + extras if "id" in sheet.text]
    for sheet in named:
        repeated = [name for name, count in Counter(sheet.text["id"]).items() if count > 1]
        require(not repeated, f"{sheet.path}: the id {listing(repeated, 5)} is on more than one row.")
    if len(named) < len(views + extras):
        bare = next(sheet for sheet in views + extras if "id" not in sheet.text)
        ids = named[0].text["id"] if named else [str(row) for row in range(len(bare.values))]
        for sheet in views + extras:
            require(
                len(sheet.values) == len(bare.values) and sheet.text.get("id", ids) == ids,
                f"{bare.path} has no id column, so rows are matched by position, but its {len(bare.values)} rows do "
                f"not line up with the {len(sheet.values)} of {sheet.path}. Give every file a column named id.",
            )
        require(
            len({sheet.gaps for sheet in views} - {()}) < 2,
            f"{bare.path} has no id column, and the files have empty rows in different places, which could be samples "
            "without that view. Write NaN in such rows, or remove them.",
        )
        return ids, {sheet.path: np.arange(len(ids)) for sheet in views + extras}
    counts = Counter(name for sheet in views for name in sheet.text["id"])
    numbers = {name: number for number, name in enumerate(counts)}
    for sheet in extras:
        require(numbers.keys() & set(sheet.text["id"]), f"{sheet.path} has none of the views' ids.")
    return list(counts), {s.path: np.array([numbers.get(name, -1) for name in s.text["id"]]) for s in named}


def _gather(role: str, sheets: list[Sheet], ids: list[str], places: dict[Source, np.ndarray]) -> list[str] | None:
    """A text column, from whichever files have it. They must agree."""
    found = [""] * len(ids)
    for sheet in sheets:
        for place, text in zip(places[sheet.path], sheet.text.get(role, ()), strict=False):
            if place >= 0 and text:
                require(
                    found[place] in ("", text),
                    f"{sheet.path}: sample {ids[place]} has the {role} {text}, but {found[place]} in another file.",
                )
                found[place] = text
    return found if any(found) else None
