"""A folder with one table for each view, joined on an id column if there is one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedclust.data.readers.categories import DATE, category_of, common_categories, expanded, one_hot, places_of
from fedclust.data.readers.dataset import NO_LABELS, Layout, MultiView, View, is_among, make_view, require_size
from fedclust.data.readers.doubts import is_same_grouping
from fedclust.data.readers.roles import KEEP
from fedclust.data.readers.sheet import Sheet, read_sheet
from fedclust.data.readers.sources import SUFFIXES, Source, files_in, list_tables
from fedcv.data.tables import spelling_key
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
    trained = [view["name"] for view in layout.trained.get("views", ())]
    others = [name for name in tables if name.casefold() not in _NOT_VIEWS and name not in label_files]
    names = names or (trained if trained and set(trained) <= set(others) else others)
    require(names, f"{path} holds no table with a view.")
    require(not layout.mask, f"{path}: tables have no mask. A sample that a table lacks is without that view.")

    chosen = {"id": layout.id_column, "label": None if label_file in (NO_LABELS, *tables) else layout.labels}
    columns = {role: name for role, name in chosen.items() if name}
    sheets = {name: read_sheet(tables[name], name, layout, columns) for name in names}
    if not layout.id_column and (key := _shared_key(list(sheets.values()))):
        columns["id"] = key
        sheets = {name: read_sheet(tables[name], name, layout, columns) for name in names}
    extras = [
        read_sheet(tables[n], n, layout, columns, only="label") for n in label_files if layout.labels != NO_LABELS
    ]
    extras = [_less_header(sheet, next(iter(sheets.values()))) for sheet in extras]
    if layout.samples_in is None:
        _refuse_transposed(path, list(sheets.values()))
    ids, places = _join(list(sheets.values()), extras)
    require_size(path, len(ids) * sum(len(sheet.values) for sheet in sheets.values()))
    joined = all("id" in sheet.text for sheet in sheets.values())
    require(joined or not layout.id_column, f"id_column: not every view in {path} has a column {layout.id_column}.")
    labels, sites = (_gather(role, [*sheets.values(), *extras], ids, places) for role in ("label", "site"))
    require(labels or layout.labels in (None, NO_LABELS), f"labels: {path} has no file or column {layout.labels}.")
    for sheet in sheets.values() if labels and not layout.trained else ():
        _leave_out_labels(sheet, np.array(labels, object)[places[sheet.path]], layout)

    views = [_as_view(name, sheet, ids, places[sheet.path]) for name, sheet in sheets.items()]
    notices += [f"in {name}, {notice}" for name, sheet in sheets.items() for notice in sheet.notices]
    notices += [f"in {sheet.path.path.name}, {notice}" for sheet in extras for notice in sheet.notices]
    held = {name for sheet in sheets.values() for name in sheet.names}
    for option in () if layout.trained else ("skip_columns", "keep_columns"):
        for name in getattr(layout, option):
            require(
                any(is_among(column, [name]) for column in held),
                f"{option}: no view has {name}.{suggestion(name, held)}",
            )
    notes = [f"{name} has {'a' if sheet.has_header else 'no'} header" for name, sheet in sheets.items()]
    notes.append("rows are joined on their ids" if joined else "rows are matched by position")
    notes += [f"the labels are in {s.path.path.name}" for s in (*sheets.values(), *extras) if "label" in s.text]
    reading = {name: sheet.reading for name, sheet in sheets.items() if sheet.reading}
    labels = None if layout.labels == NO_LABELS else labels
    return MultiView(views, ids, labels, sites, notes, notices=notices, reading=reading)


def table_view(
    where: object, name: str, values: list[tuple[str, np.ndarray]], dates: list[str], ids: list[str], rows: np.ndarray
) -> View:
    """A table's columns, whose cells belong to the samples in ``rows``.

    It has a column for every category. A run pools the rare ones before it uses any.
    """
    kinds: dict[str, Any] = {}
    texts, parts, sources = {}, [], [source for source, _ in values]
    for source, cells in values:
        own = np.full(len(ids), "" if cells.dtype == object else np.nan, cells.dtype)
        own[rows] = cells
        if cells.dtype == object:
            require(sources.count(source) == 1, f"{where} has two columns named {source}. Rename one.")
            texts[source], kinds[source] = own, common_categories(own, 1)
            parts.append(one_hot(places_of(own, kinds[source]), len(kinds[source])))
        else:
            parts.append(own[:, None])
            kinds |= {source: DATE} if source in dates else {}
    numbers = np.concatenate(parts, 1)
    if numbers.size:
        view = make_view(where, name, numbers, ids, gaps=True)
    else:
        view = View(name, numbers, np.any([cells != "" for cells in texts.values()], 0))
    return replace(view, columns=expanded(sources, kinds), kinds=kinds, texts=texts)


def _as_view(name: str, sheet: Sheet, ids: list[str], rows: np.ndarray) -> View:
    view = table_view(sheet.path, name, sheet.values, sheet.dates, ids, rows)
    sheet.notices += [f"{source} holds dates, which count as days since 1970" for source in sheet.dates]
    empty = {n: (c == "" if c.dtype == object else np.isnan(c))[view.present[rows]].sum() for n, c in sheet.values}
    if counted := listing(f"{n} ({count})" for n, count in empty.items() if count and view.kinds.get(n) != []):
        sheet.notices.append(f"empty cells take their column's mean over all clients, in {counted}")
    return view if sheet.has_header or view.kinds else replace(view, columns=None)


def _leave_out_labels(sheet: Sheet, labels: np.ndarray, layout: Layout) -> None:
    """A column that has the labels under another name, word for word or as numbers."""
    known, kept = labels != "", []
    keys = np.array([category_of(label) for label in labels[known]], object)
    for name, cells in sheet.values:
        own = cells[known]
        alike = (own == keys).all() if own.dtype == object else (own == own.round()).all()
        if alike and is_same_grouping(own, keys) and not is_among(name, layout.keep_columns) and len(sheet.values) > 1:
            sheet.notices.append(f"{name} is left out, because it repeats the labels ({KEEP})")
        else:
            kept.append((name, cells))
    sheet.values = kept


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
    if labels.has_header or len(cells) != view.rows + 1 or cells[0] in cells[1:]:
        return labels
    if "id" in labels.text and "id" in view.text:  # a row for no known sample is ignored anyway
        return labels
    return replace(labels, text={role: column[1:] for role, column in labels.text.items()}, rows=labels.rows - 1)


def _refuse_transposed(path: Path, sheets: list[Sheet]) -> None:
    if len(sheets) > 1 and all(sheet.has_header and "id" in sheet.text for sheet in sheets):
        one, other = sheets[:2]
        names = {name for name, _ in one.values}, {name for name, _ in other.values}
        require(
            set(map(_id_key, one.text["id"])) & set(map(_id_key, other.text["id"]))
            or 2 * len(names[0] & names[1]) <= min(map(len, names)),
            f"{path}: {one.path.path.name} and {other.path.path.name} share their columns' names, and none of their "
            "rows' ids. If each column is a sample, set the option samples_in to columns.",
        )


def _shared_key(sheets: list[Sheet]) -> str | None:
    """An id column with an unusual name: every view has it, and it gives each row its own text or whole number."""
    if len(sheets) < 2 or all("id" in sheet.text and sheet.names[0] for sheet in sheets):
        return None
    shared = [name for name in sheets[0].keys if all(name in sheet.keys for sheet in sheets)]
    return next((name for name in shared if not name[-1].isdigit()), None)


def _join(views: list[Sheet], extras: list[Sheet]) -> tuple[list[str], dict[Source, np.ndarray]]:
    """All samples' ids, and for each file the sample in each of its rows. A row for no known sample has −1."""
    named = [sheet for sheet in views + extras if "id" in sheet.text]
    for sheet in named:
        repeated = [name for name, count in Counter(sheet.text["id"]).items() if count > 1]
        require(not repeated, f"{sheet.path}: the id {listing(repeated, 5)} is on more than one row.")
    seen: dict[str, None] = {}
    for sheet in named:
        given, sheet.text["id"] = sheet.text["id"], respelled(sheet.text["id"], seen)
        if changed := sum(one != other for one, other in zip(given, sheet.text["id"], strict=True)):
            sheet.notices.append(
                f"{changed} ids are joined to others that differ only in case, punctuation or leading zeros"
            )
        seen |= dict.fromkeys(sheet.text["id"])
    if len(named) < len(views + extras):
        bare = next(sheet for sheet in views + extras if "id" not in sheet.text)
        ids = named[0].text["id"] if named else [str(row) for row in range(bare.rows)]
        for sheet in views + extras:
            require(
                sheet.rows == bare.rows and sheet.text.get("id", ids) == ids,
                f"{bare.path} has no id column, so rows are matched by position, but its {bare.rows} rows do "
                f"not line up with the {sheet.rows} of {sheet.path}. Give every file a column named id.",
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


def respelled(ids: list[str], known: Collection[str]) -> list[str]:
    """The ids, with the known spelling of any that a spreadsheet, R or a typist has changed, as from 007 to 7."""
    unmatched: dict[str, list[str]] = {}
    for name in set(known) - set(ids):
        unmatched.setdefault(_id_key(name), []).append(name)
    keys = {name: _id_key(name) for name in ids if unmatched and name not in known}
    counts, found = Counter(keys.values()), {}
    for name, key in keys.items():
        twins = unmatched.get(key, [name])
        require(
            twins == [name] or len(twins) == counts[key] == 1,
            f"The id {name} of one table nearly matches {listing(sorted(twins))} of another, and so does a second. "
            "Spell the ids alike in all tables.",
        )
        found[name] = twins[0]
    return [found.get(name, name) for name in ids]


def _id_key(name: str) -> str:
    plain = re.sub(r"^X(?=\d)|(?<=\d)[.,]0+$|^'", "", unicodedata.normalize("NFKC", name)).casefold()
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"^-|\d+|[^\W\d_]+", plain)) or plain


def _gather(role: str, sheets: list[Sheet], ids: list[str], places: dict[Source, np.ndarray]) -> list[str] | None:
    """A text column, from whichever files have it. They must agree."""
    found, spellings = [""] * len(ids), dict[str, str]()
    for sheet in sheets:
        for place, text in zip(places[sheet.path], sheet.text.get(role, ()), strict=False):
            if place >= 0 and text:
                text = spellings.setdefault(spelling_key(text), text) if role == "label" else text
                require(
                    found[place] in ("", text),
                    f"{sheet.path}: sample {ids[place]} has the {role} {text}, but {found[place]} in another file.",
                )
                found[place] = text
    return found if any(found) else None
