"""Batches of multi-view samples."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from fedclust.data.readers.dataset import MultiView
from fedcv import limits
from fedcv.data.loaders import DeviceData, OnDevice


class Batch(NamedTuple):
    """Samples of one site.

    Attributes:
        rows: Their places among that site's samples [B].
        views: By view number, values [B, D] of the views that the site holds. Absent rows are zeros, and
            empty cells are NaN.
        present: Which views each sample has [B, V].
        labels: Class numbers [B], or −1. They are always −1 in training, except in the supervised mode.
    """

    rows: Tensor
    views: dict[int, Tensor]
    present: Tensor
    labels: Tensor


def select(data: MultiView, rows: np.ndarray, present: np.ndarray, sparse: bool = False) -> Batch:
    """Some samples of a data set, without labels, and with only the views that ``present`` marks.

    With ``sparse``, a view that is stored as a sparse matrix stays one.
    """
    views = {}
    for number in np.flatnonzero(present.any(0)).tolist():
        values, has = data.views[number].values[rows], present[:, number, None]
        if not scipy.sparse.issparse(values):
            views[number] = torch.from_numpy(np.where(has | ~np.isnan(values), values * has, np.float32(0)))
        elif sparse:
            kept = values.multiply(has).tocoo()
            places = torch.from_numpy(np.stack([kept.row, kept.col])).long()
            views[number] = torch.sparse_coo_tensor(places, kept.data, kept.shape, check_invariants=True).coalesce()
        else:
            what = f"{data.views[number].name}, which only method/cca keeps sparse"
            limits.VIEW_VALUES.check(what, len(data) * values.shape[1])
            views[number] = torch.from_numpy(values.toarray() * has)
    return Batch(torch.arange(len(rows)), views, torch.from_numpy(present), torch.full((len(rows),), -1))


def in_order(loader: Any) -> Iterable[Batch]:
    """A client's training batches, in the same order every time."""
    return loader.unshuffled() if isinstance(loader, Batches) else loader


class Batches(OnDevice):
    """A loader over tensors that are already in memory. It may be limited to some of them.

    Attributes:
        keys: Where samples are joined across sites, the hash of each one's id [N].
    """

    keys: Tensor

    def __init__(self, samples: Batch, size: int, shuffle: bool = False, rows: Tensor | None = None) -> None:
        self._samples, self._size, self._shuffle = samples, size, shuffle
        self.dataset = samples.rows if rows is None else rows

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self._size)

    @property
    def samples(self) -> Batch:
        """All of the site's, whichever of them it is limited to."""
        return self._samples

    def unshuffled(self) -> "Batches":
        return Batches(self._samples, self._size, rows=self.dataset)

    def on_device(self, data: DeviceData) -> "Batches":
        samples = self._samples
        size = sum((values.values() if values.is_sparse else values).nbytes for values in samples.views.values())
        if not data.reserve(size):
            return self
        return Batches(move_data_to_device(samples, data.device), self._size, self._shuffle, self.dataset)

    def __iter__(self) -> Iterator[Batch]:
        samples = self._samples
        if len(self) == 1 and len(self.dataset) == len(samples.rows):
            yield samples
            return
        order = self.dataset[torch.randperm(len(self.dataset))] if self._shuffle else self.dataset
        for rows in order.to(samples.rows.device, non_blocking=True).split(self._size):
            views = {number: _rows_of(values, rows) for number, values in samples.views.items()}
            yield Batch(rows, views, samples.present[rows], samples.labels[rows])


def _rows_of(values: Tensor, rows: Tensor) -> Tensor:
    return values.index_select(0, rows).coalesce() if values.is_sparse else values[rows]


def fingerprint(samples: Batch) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for tensor in (samples.present, *samples.views.values()):
        for part in (tensor.indices(), tensor.values()) if tensor.is_sparse else (tensor,):
            digest.update(part.contiguous().numpy().data)
    return digest.hexdigest()
