"""Multi-view data in memory, and the options for reading it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from fedcv import limits
from fedcv.data.tables import natural_key
from fedcv.errors import FedCVError, require, require_choice

NO_LABELS = "none"
Several = list[str | int | float] | str | int | float | None
"""A list, or its items joined by commas."""


@dataclass(frozen=True)
class Layout:
    """What the user says about a file. Whatever is left unset is inferred.

    Attributes:
        views: The variables, or the CSV files, that are views.
        labels: The variable or column that holds labels, or "none".
        mask: The variable [samples, views] that is 1 where a sample has a view.
        id_column: The variable or column that names the samples.
        samples_in: Whether a matrix has a sample in each row or in each column.
        skip_columns: Columns of tables that are not features, in lower case. A * stands for any text.
        keep_columns: Likewise, those that are features as they stand, even if they look like ids, labels or codes.
        skip_rows: Rows of tables that are not samples: a line such as 2, lines such as 2-3, or a row's first cell.
            "TABLE:" before one limits it to that table.
        missing_values: What stands in a cell that has no value. "COLUMN=" before one limits it to that column.
        categories: By a column's name in lower case, the categories that it may hold.
        trained: The description of a trained model's data, which settles how new samples are read.
        renamed: By a view's name in the new samples, its name in that model.
    """

    views: list[str] | None = None
    labels: str | None = None
    mask: str | None = None
    id_column: str | None = None
    samples_in: str | None = None
    skip_columns: tuple[str, ...] = ()
    keep_columns: tuple[str, ...] = ()
    skip_rows: tuple[str, ...] = ()
    missing_values: tuple[str, ...] = ()
    categories: dict[str, list[str]] = field(default_factory=dict)
    trained: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        views: list[str] | str | None = None,
        labels: str | None = None,
        mask: str | None = None,
        id_column: str | None = None,
        samples_in: str | None = None,
        skip_columns: Several = None,
        keep_columns: Several = None,
        skip_rows: Several = None,
        missing_values: Several = None,
        categories: Mapping[str, Sequence[str | int | float]] | None = None,
    ) -> "Layout":
        """From options as users give them."""
        require_choice("data", "samples_in", samples_in or "rows", ("rows", "columns"))
        skipped, kept, rows, missing = (
            tuple(item.casefold() for item in _items(given))
            for given in (skip_columns, keep_columns, skip_rows, missing_values)
        )
        listed = {name.casefold(): _items(list(values)) for name, values in (categories or {}).items()}
        return cls(_items(views) or None, labels, mask, id_column, samples_in, skipped, kept, rows, missing, listed)

    @property
    def known_widths(self) -> list[int]:
        return [view["width"] for view in self.trained.get("views", ())]


def _items(given: Sequence[object] | str | float | None) -> list[str]:
    items = [] if given is None else str(given).split(",") if isinstance(given, str | int | float) else given
    return [text for item in items if (text := str(item).strip())]


def is_among(name: str, patterns: Iterable[str]) -> bool:
    """Whether a column is one of those that an option lists."""
    return any(
        re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), name.casefold(), re.DOTALL) for pattern in patterns
    )


@dataclass
class View:
    """One view of all samples.

    Attributes:
        values: [N, D] in FP32, as an array or a sparse one. Empty cells are NaN, and absent rows are zeros.
        present: Which samples have it [N].
        kinds: By a table's column that did not hold numbers: "date", or the list of its categories.
        texts: By such a column of categories, each sample's own [N], or "". They never leave the site.
    """

    name: str
    values: Any
    present: np.ndarray
    columns: list[str] | None = None
    kinds: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def describe(self) -> dict[str, Any]:
        found = {"name": self.name, "width": self.width, "columns": self.columns}
        gaps = not scipy.sparse.issparse(self.values) and bool(np.isnan(self.values).any())
        return found | ({"kinds": self.kinds} if self.kinds else {}) | ({"gaps": True} if gaps else {})

    @property
    def width(self) -> int:
        return self.values.shape[1]


@dataclass
class MultiView:
    """A data set. Ids, labels and sites are text, and an empty label means none. ``notes`` says what was inferred."""

    views: list[View]
    ids: list[str]
    labels: list[str] | None = None
    sites: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    agreed_classes: list[str] | None = None
    notices: list[str] = field(default_factory=list)
    """What a run must say: how columns were changed, and what was left out."""
    reading: dict[str, Any] | None = None
    """If it came from tables, by view, what a model must remember to read new ones alike."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def classes(self) -> list[str]:
        if self.agreed_classes is not None:
            return self.agreed_classes
        return sorted(set(self.labels or ()) - {""}, key=natural_key)

    @property
    def present(self) -> np.ndarray:
        """[samples, views]"""
        return np.stack([view.present for view in self.views], 1)

    def label_numbers(self) -> np.ndarray:
        """Each sample's place in ``classes``, or −1."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers.get(label, -1) for label in self.labels or [""] * len(self)])


def require_size(path: Path, values: int) -> None:
    limits.VIEW_VALUES.check(str(path), values)


def make_view(
    path: object, name: str, values: Any, ids: list[str], present: np.ndarray | None = None, gaps: bool = False
) -> View:
    """A row that is all NaN is a sample without this view. Infinity is refused, as is any other NaN unless ``gaps``."""
    with np.errstate(over="ignore"):
        if scipy.sparse.issparse(values):
            has = np.ones(len(ids), bool) if present is None else present
            values = scipy.sparse.csr_array(values, dtype=np.float32)
            values.data[~np.repeat(has, np.diff(values.indptr))] = 0
            faults = np.stack(values.tocoo().coords, 1)[~np.isfinite(values.data)]
        else:
            values = np.array(values, dtype=np.float32, order="C")
            has = ~np.isnan(values).all(1) & (True if present is None else present)
            values[~has] = 0
            faults = np.argwhere(np.isinf(values) if gaps else ~np.isfinite(values))
    for row, column in faults:
        raise FedCVError(
            f"{path}: in view {name}, feature {column + 1} of sample {ids[row]} is empty, NaN or infinite. Fill it "
            "in, or leave out all of that sample's values in this view."
        )
    require(has.any(), f"{path}: no sample has view {name}.")
    return View(name, values, has)
