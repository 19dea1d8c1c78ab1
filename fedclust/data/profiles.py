"""The columns that set each cluster apart."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from fedclust.data.readers.dataset import MultiView

_SHOWN, _ROWS_AT_ONCE, _LEAST = 5, 8192, 0.2


def describe_clusters(data: MultiView, present: np.ndarray, clusters: np.ndarray, count: int) -> list[dict[str, Any]]:
    """``rank_columns`` for data that is at hand, whose samples have the views in ``present`` [N, V]."""
    held = ((view, np.flatnonzero(has)) for view, has in zip(data.views, present.T, strict=True) if has.any())
    views = [(view.describe(), *_sums(view.values, rows, clusters, count)) for view, rows in held]
    return rank_columns(views, np.bincount(clusters, minlength=count).tolist())


def rank_columns(views: Iterable[tuple[Any, ...]], sizes: list[int]) -> list[dict[str, Any]]:
    """For each cluster, its size, and the columns whose means in it are furthest from their means in all samples.

    A column is given as its view, its name, and that difference in the column's standard deviations.

    Args:
        views: For each its description; and by cluster and column [K, D] the filled cells, their sum, and their sum of
            squares. The squares may be those of all clusters together [1, D].
    """
    candidates: list[list[tuple[str, str, float]]] = [[] for _ in sizes]
    for view, filled, sums, squares in views:
        total = filled.sum(0).clip(min=1)
        mean = sums.sum(0) / total
        deviation = np.sqrt((squares.sum(0) / total - mean**2).clip(min=0))
        usable = (filled > 1) & (deviation > 1e-6 * np.abs(mean))
        shifts = np.divide(sums / filled.clip(min=1) - mean, deviation, out=np.zeros_like(sums), where=usable)
        names = view["columns"] or [f"column {column + 1}" for column in range(view["width"])]
        for found, own in zip(candidates, shifts, strict=True):
            found += [(view["name"], names[c], round(float(own[c]), 2)) for c in np.argsort(-np.abs(own))[:_SHOWN]]
    ranked = [sorted((c for c in found if abs(c[2]) >= _LEAST), key=lambda c: -abs(c[2])) for found in candidates]
    return [{"size": size, "columns": columns[:_SHOWN]} for size, columns in zip(sizes, ranked, strict=True)]


def _sums(values: Any, rows: np.ndarray, clusters: np.ndarray, count: int) -> np.ndarray:
    """[3, clusters, columns]: the filled cells, their sum, and their sum of squares."""
    total = np.zeros((3, count, values.shape[1]))
    for part in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)):
        members = scipy.sparse.csr_array((np.ones(len(part)), (clusters[part], range(len(part)))), (count, len(part)))
        own = values[part].astype(float)
        if scipy.sparse.issparse(own):
            total[0] += members.sum(1)[:, None]
            total[1:] += [(members @ own).toarray(), (members @ own.power(2)).toarray()]
        else:
            total += [members @ one for one in (~np.isnan(own), np.nan_to_num(own), np.nan_to_num(own) ** 2)]
    return total
