"""Views that a program already holds: arrays, sparse matrices and data frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from fedclust.data.readers.categories import sources_of
from fedclust.data.readers.columns import Columns
from fedclust.data.readers.dataset import Layout, MultiView, View, make_view
from fedclust.data.readers.folder import table_view
from fedclust.data.readers.names import is_like_id, may_be_measured
from fedcv.errors import FedCVError, listing, require


def as_views(given: Any) -> list[Any]:
    """A list of views as it is, or else one matrix as the only view. ``None`` is a view that no sample has."""
    several = isinstance(given, list | tuple) and any(view is None or np.ndim(view) == 2 for view in given[:2])
    views = list(given) if several else [given]
    return [
        view if (several and view is None) or isinstance(view, pd.DataFrame) else _matrix(view, f"X[{number}]")
        for number, view in enumerate(views)
    ]


def read_views(views: Sequence[Any], trained: Sequence[dict[str, Any]] = ()) -> MultiView:
    """Row i of every view is sample i. ``trained`` describes a model's views, of which these may lack some."""
    given = {f"X[{number}]": view for number, view in enumerate(views) if view is not None}
    require(given and (trained or len(given) == len(views)), "X has None for a view. Leave that out of the list.")
    lengths = {name: view.shape[0] for name, view in given.items()}
    require(
        len(set(lengths.values())) == 1 and all(0 not in view.shape for view in given.values()),
        f"Every view needs columns, and a row for each sample, but their shapes are "
        f"{listing(view.shape for view in given.values())}. A row of NaN says that a sample lacks a view.",
    )
    indexes = [view.index for view in given.values() if isinstance(view, pd.DataFrame)]
    require(
        all(index.equals(indexes[0]) for index in indexes),
        "Rows are matched by position, but the data frames' indexes differ. Give them the same, as with "
        "first.align(second, axis=0), which also adds a row of NaN for a sample that one lacks.",
    )
    ids, known = list(map(str, range(max(lengths.values())))), {view["name"]: view for view in trained}
    found = []
    for name, view in given.items():
        if isinstance(view, pd.DataFrame):
            found += [_frame_view(name, view, ids, known.get(name))] if view.notna().any(axis=None) or not known else []
        elif (present := _present(view)).any() or not known:
            found.append(make_view("X", name, view, ids, present, gaps=True))
    bare = np.flatnonzero(~np.any([np.zeros(len(ids), bool), *(view.present for view in found)], 0))
    require(not len(bare), f"Row {listing(bare, 5)} of X is NaN in every view, so nothing says where it belongs.")
    return MultiView(found, ids)


def _matrix(values: Any, name: str) -> Any:
    """Always a copy if it is sparse, since a view's absent rows are cleared in place."""
    sparse = scipy.sparse.issparse(values)
    values = check_array(values, accept_sparse="csr", copy=sparse, ensure_all_finite=False, input_name=name)
    return scipy.sparse.csr_array(values) if sparse else values


def _present(values: Any) -> np.ndarray:
    """A sparse row is absent if it stores NaN and nothing else."""
    if not scipy.sparse.issparse(values):
        return ~np.isnan(values).all(1)
    stored = np.diff(values.indptr)
    empty = np.bincount(np.repeat(np.arange(len(stored)), stored), np.isnan(values.data), len(stored))
    return (empty == 0) | (empty < stored)


def _frame_view(name: str, frame: pd.DataFrame, ids: list[str], trained: dict[str, Any] | None) -> View:
    """Its columns are read as those of a table are. A categorical one has categories, even if those are numbers."""
    kinds = trained.get("kinds", {}) if trained else {}
    known = {s.casefold(): kinds.get(s) for s in sources_of(trained["columns"] or [], kinds)} if trained else {}
    columns = Columns("line", name, Layout(), dict(known), {})
    for label, cells in frame.reset_index(drop=True).items():
        column = str(label)
        if known and column.casefold() not in known:
            continue
        require(
            trained or not is_like_id(column) or may_be_measured(column),
            f"{name} has the column {column}, which looks like an id. Make it the index, or drop or rename it.",
        )
        if isinstance(cells.dtype, pd.CategoricalDtype) and not trained:
            columns.known[column.casefold()] = []
        try:
            columns.add(column, cells)
        except FedCVError as error:
            raise FedCVError(
                f"In {name}, the column {column} cannot be read as numbers, or as dates in one clear order. Convert "
                "it with pandas.to_numeric, pandas.to_datetime or astype('category'), or drop it."
            ) from error
    require(columns.values, f"{name} has none of the columns that it had in fit.")
    return table_view("X", name, columns.values, columns.dates, ids, np.arange(len(ids)))
