"""Working out which variables of a .mat or .npz file are views and labels, and which way round they lie."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from fedclust.data.readers.containers import Opaque, Variables, read_variables
from fedclust.data.readers.dataset import NO_LABELS, Layout, MultiView, make_view, require_size
from fedcv.data.tables import natural_key
from fedcv.errors import FedCVError, listing, require, suggestion

_LABELS = r"y|gt|gnd|g?truth|groundtruth|(true|gt|real|class|data|y)?(labels?|lab|lbls?)|ytrue|class(es|id)?|targets?"
_IDS = r"(sample)?ids?"
_SITES = r"(site|client)(s|ids?)?"
_MASKS = r"ind|index|indicators?|masks?|present|available|observed|sn|[mw]"


def read_arrays(path: Path, layout: Layout) -> MultiView:
    return _Reading(path, read_variables(path), layout).result()


class _Reading:
    """Takes variables out of ``left`` as it finds what they are."""

    def __init__(self, path: Path, variables: Variables, layout: Layout) -> None:
        self.path, self.variables, self.layout = path, variables, layout
        self.left = {name: value for name, value in variables.items() if name not in (layout.views or ())}
        self.notes: list[str] = []

    def result(self) -> MultiView:
        layout = self.layout
        unlabelled = layout.labels == NO_LABELS
        self._refuse_objects()
        labels = self._vector("labels", _LABELS, None if unlabelled else layout.labels, "labels")
        ids = self._vector("ids", _IDS, layout.id_column, "id_column")
        sites = self._vector("sites", _SITES, None, "sites")
        mask = self._mask()
        matrices = self._views(len(labels) if labels else None)
        count = self._count(matrices, next((len(known) for known in (labels, ids, sites) if known), None))
        if not labels and not unlabelled:
            labels = self._unnamed_labels(count)
        for what, vector in (("ids", ids), ("sites", sites)):
            require(not vector or len(vector) == count, f"{self.path}: the {what} are not one for each sample.")
        require(not ids or len(set(ids)) == count, f"{self.path}: two samples have the same id.")
        require_size(self.path, sum(matrix.size for matrix in matrices.values()))  # of a sparse one, what it stores

        ids, views = ids or [str(row) for row in range(count)], []
        if mask is not None:
            shape = count, len(matrices)
            require(shape in (mask.shape, mask.T.shape), f"{self.path}: the mask is {_shape(mask)}, not {shape}.")
            mask = (mask if mask.shape == shape else mask.T) > 0
        by_columns = all(m.shape[0] != count or len(set(m.shape)) == 1 for m in matrices.values()) and any(
            m.shape[0] != count for m in matrices.values()
        )
        for number, (name, matrix) in enumerate(matrices.items()):
            rows = matrix.shape[0] == count and not (matrix.shape[-1] == count and by_columns)
            rows = rows if layout.samples_in is None else layout.samples_in == "rows"
            if scipy.sparse.issparse(matrix):
                values = matrix if rows else matrix.T
            else:
                values = (matrix if rows else np.moveaxis(matrix, -1, 0)).reshape(count, -1)
            present = None if mask is None else mask[:, number]
            views.append(make_view(self.path, name, values, ids, present))
            self.notes.append(f"{name} is {_shape(matrix)}, with samples in {'rows' if rows else 'columns'}")
        if self.left:
            self.notes.append(f"not used: {listing(self.left)}")
        spare = [
            name
            for name, value in self.left.items()
            if not layout.views and any(_is_numeric(v) and count in v.shape for v in _elements(name, value).values())
        ]
        notices = [f"not taken as a view: {listing(spare)}; the option views chooses"] if spare else []
        return MultiView(views, ids, None if unlabelled else labels, sites, self.notes, notices=notices)

    def _refuse_objects(self) -> None:
        """A MATLAB object may hold the labels, unless the user has said where those are."""
        layout = self.layout
        asked = {layout.labels, layout.id_column, layout.mask, *(layout.views or ())}
        objects = {name: value for name, value in self.variables.items() if isinstance(value, Opaque)}
        labelled = any(_is_called(name, _LABELS) for name in self.variables if name not in objects)
        for name, value in objects.items():
            require(
                name not in asked and (layout.labels or labelled),
                f"{self.path}: {name} is a MATLAB {value.kind}, which only MATLAB can read. Save it as cellstr({name}) "
                f"or double({name}), or a table with writetable. To do without it, set --data.labels none.",
            )

    def _get(self, name: str, option: str) -> Any:
        """A variable, or an element of a cell, such as X{2}."""
        known = {**self.variables, **{k: v for n in self.variables for k, v in _elements(n, self.variables[n]).items()}}
        require(
            name in known,
            f"{option}: {self.path} has no variable {name}.{suggestion(name, known)} It has {listing(self.variables)}.",
        )
        self.left.pop(name, None)
        return known[name]

    def _vector(self, what: str, pattern: str, chosen: str | None, option: str) -> list[str] | None:
        """The variable with a value for each sample that the user chose, or that has one of the usual names."""
        names = [chosen] if chosen else [name for name in self.left if _is_called(name, rf"(?:{pattern})\d?")]
        found: dict[str, list[str]] = {}
        for name in names:
            elements = _elements(name, self._get(name, option) if chosen else self.left[name])
            texts = {key: text for key, value in elements.items() if (text := _as_text(value))}
            require(texts or not chosen, f"{option}: {name} in {self.path} does not hold one value for each sample.")
            if texts:
                self.left.pop(name, None)
            found |= texts
        if not found:
            return None
        longest = max(map(len, found.values()))  # a shorter one names the classes
        found = {name: text for name, text in found.items() if len(text) == longest}
        name, first = next(iter(found.items()))
        if what == "labels" and self.layout.labels == NO_LABELS:
            return first
        require(
            all(
                len(set(zip(first, text, strict=True))) == len(set(first)) == len(set(text)) for text in found.values()
            ),
            f"{self.path}: {listing(found)} could each be the {what}, and they differ. Set the option {option}.",
        )
        self.notes.append(f"the {what} are {name}")
        return first

    def _unnamed_labels(self, count: int) -> list[str] | None:
        """Labels under an unusual name: the only vector that sorts the samples into a few groups."""
        texts = {name: _as_text(value) or [] for name, value in self.left.items()}
        names = [name for name, text in texts.items() if len(text) == count and 1 < len(set(text)) <= count // 2]
        require(
            len(names) < 2,
            f"{self.path}: {listing(names)} could each be the labels. Set the option labels to one, or to none.",
        )
        return self._vector("labels", "", names[0], "labels") if names else None

    def _mask(self) -> np.ndarray | None:
        names = [self.layout.mask] if self.layout.mask else []
        names = names or [
            name
            for name, value in self.left.items()
            if _is_called(name, _MASKS) and _is_matrix(value) and np.isin(_dense(value), (0, 1)).all()
        ]
        require(len(names) < 2, f"{self.path}: {listing(names)} could each be the mask. Choose with the option mask.")
        if not names:
            return None
        mask = self._get(names[0], "mask")
        require(_is_matrix(mask), f"mask: {names[0]} in {self.path} is not a matrix of samples by views.")
        self.notes.append(f"{names[0]} marks the views that each sample has")
        return _dense(mask)

    def _views(self, count: int | None) -> Variables:
        if self.layout.views:
            views = {k: v for name in self.layout.views for k, v in _elements(name, self._get(name, "views")).items()}
            for name, value in views.items():
                require(_is_numeric(value), f"views: {name} in {self.path} does not hold numbers.")
            return views
        cells = {
            name: value
            for name, value in self.left.items()
            if isinstance(value, list) and all(map(_is_numeric, value)) and any(map(_is_matrix, value))
        }
        loose = {name: self.left[name] for name in sorted(self.left, key=natural_key) if _is_matrix(self.left[name])}
        if count:  # set aside what has nothing to do with the samples, unless nothing else is left
            stems = {name.rstrip("0123456789") for name, value in loose.items() if count in value.shape}
            fitting = (
                {name: cell for name, cell in cells.items() if any(count in value.shape for value in cell)},
                {name: value for name, value in loose.items() if name.rstrip("0123456789") in stems},
            )
            cells, loose = fitting if any(fitting) else (cells, loose)
        require(
            len(cells) < 2,
            f"{self.path}: the cells {listing(cells)} could each hold the views. Choose with the option views.",
        )
        require(cells or loose, f"{self.path} holds no numeric matrix. It has {listing(self.variables) or 'nothing'}.")
        for name in cells or loose:
            del self.left[name]
        return _elements(*cells.popitem()) if cells else loose

    def _count(self, matrices: Variables, known: int | None) -> int:
        """The number of samples: the length of the first or last axis that every view has."""
        axes = {"rows": (0,), "columns": (-1,), None: (0, -1)}[self.layout.samples_in]
        shared = set.intersection(*({matrix.shape[axis] for axis in axes} for matrix in matrices.values()))
        shapes = listing(f"{name} is {_shape(matrix)}" for name, matrix in matrices.items())
        if not shared or (known and known not in shared):
            wanted = f"the {known} samples that the file labels or names" if known else "the same samples"
            raise FedCVError(
                f"{self.path}: the views do not each have a row, or a column, for {wanted}: {shapes}. "
                "If some of these are not views, list those that are in the option views."
            )
        if known or len(shared) == 1:
            return known or shared.pop()
        first = next(iter(matrices.values()))
        fitting = [count for count in shared if math.prod(first.shape) // count in self.layout.known_widths]
        if len(fitting) == 1:
            return fitting[0]
        require(
            first.shape[0] > first.shape[-1] or self.path.suffix.lower() == ".npz",
            f"{self.path}: {shapes}, and without labels the samples could be the rows or the columns. "
            "Set the option samples_in to rows or columns.",
        )
        return first.shape[0]


def _is_called(name: str, pattern: str) -> bool:
    return re.fullmatch(pattern, name.rpartition(".")[2].replace("_", "").casefold()) is not None


def _elements(name: str, value: Any) -> Variables:
    return {f"{name}{{{i}}}": item for i, item in enumerate(value, 1)} if isinstance(value, list) else {name: value}


def _is_numeric(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind in "biuf" and value.ndim > 0 and 0 not in value.shape


def _is_matrix(value: Any) -> bool:
    return _is_numeric(value) and sum(length > 1 for length in value.shape) > 1


def _dense(value: Any) -> np.ndarray:
    return value.astype(np.float32).toarray() if scipy.sparse.issparse(value) else value


def _shape(value: Any) -> str:
    return " x ".join(map(str, value.shape))


def _as_text(value: Any) -> list[str] | None:
    """A vector of text or whole numbers, or a one-hot matrix, as one string a sample. NaN gives an empty one."""
    if _is_matrix(value):
        dense = _dense(value) if value.ndim == 2 and min(value.shape) <= 1000 else np.zeros((1, 1))
        dense = dense if dense.shape[0] >= dense.shape[1] else dense.T
        one_hot = np.isin(dense, (-1, 0, 1)).all() and ((dense == 1).sum(1) == 1).all()
        return [str(column) for column in dense.argmax(1)] if one_hot else None
    if not hasattr(value, "dtype") or math.prod(value.shape) < 2:
        return None
    if value.dtype.kind in "US":
        return [(text.decode(errors="replace") if isinstance(text, bytes) else text).strip() for text in value.flat]
    numbers = _dense(value).ravel().tolist() if _is_numeric(value) else [0.5]
    if any(number == number and number % 1 != 0 for number in numbers):
        return None
    return [str(int(number)) if number == number else "" for number in numbers]
