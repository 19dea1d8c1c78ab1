"""Multi-view data in memory, and the options for reading it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedcv import limits
from fedcv.data.tables import natural_key
from fedcv.errors import require, require_choice

NO_LABELS = "none"


@dataclass(frozen=True)
class Layout:
    """What the user says about a file. Whatever is left unset is inferred.

    Attributes:
        views: The variables, or the CSV files, that are views.
        labels: The variable or column that holds labels, or "none".
        mask: The variable [samples, views] that is 1 where a sample has a view.
        id_column: The variable or column that names the samples.
        samples_in: Whether a matrix has a sample in each row or in each column.
        known_widths: The widths of a trained model's views, which settle the orientation of new samples.
    """

    views: list[str] | None = None
    labels: str | None = None
    mask: str | None = None
    id_column: str | None = None
    samples_in: str | None = None
    known_widths: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        views: list[str] | str | None = None,
        labels: str | None = None,
        mask: str | None = None,
        id_column: str | None = None,
        samples_in: str | None = None,
    ) -> "Layout":
        """From options as users give them."""
        require_choice("data", "samples_in", samples_in or "rows", ("rows", "columns"))
        names = [name.strip() for name in views.split(",")] if isinstance(views, str) else views
        return cls(names, labels, mask, id_column, samples_in)


@dataclass
class View:
    """One view of all samples: ``values`` [N, D] in FP32, with zeros in the rows where ``present`` [N] is false."""

    name: str
    values: np.ndarray
    present: np.ndarray
    columns: list[str] | None = None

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

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def classes(self) -> list[str]:
        return self.agreed_classes or sorted(set(self.labels or ()) - {""}, key=natural_key)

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


def make_view(path: Path, name: str, values: np.ndarray, ids: list[str], present: np.ndarray | None = None) -> View:
    """A row that is all NaN is a sample without this view. Any other value that is not finite is refused."""
    with np.errstate(over="ignore"):
        values = np.array(values, dtype=np.float32, order="C")
    has = ~np.isnan(values).all(1)
    has = has if present is None else has & present
    values[~has] = 0
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        require(
            False,
            f"{path}: in view {name}, feature {column + 1} of sample {ids[row]} is empty, NaN or infinite. Fill it "
            "in, or leave out all of that sample's values in this view.",
        )
    require(has.any(), f"{path}: no sample has view {name}.")
    return View(name, values, has)
