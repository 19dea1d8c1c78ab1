"""Batches of multi-view samples."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedclust.readers.dataset import MultiView


class Batch(NamedTuple):
    """Samples of one site.

    Attributes:
        rows: Their places among that site's samples [B].
        views: By view number, values [B, D] of the views that the site holds. Absent rows are zeros.
        present: Which views each sample has [B, V].
        labels: Class numbers [B], or −1. They are always −1 in training, except in the supervised mode.
    """

    rows: Tensor
    views: dict[int, Tensor]
    present: Tensor
    labels: Tensor


def select(data: MultiView, rows: np.ndarray, present: np.ndarray) -> Batch:
    """Some samples of a data set, without labels, and with only the views that ``present`` marks."""
    views = {
        number: torch.from_numpy(view.values[rows] * present[:, number, None])
        for number, view in enumerate(data.views)
        if present[:, number].any()
    }
    return Batch(torch.arange(len(rows)), views, torch.from_numpy(present), torch.full((len(rows),), -1))


class Batches:
    """A loader over tensors that are already in memory. It may be limited to some of them."""

    def __init__(self, samples: Batch, size: int, shuffle: bool = False, rows: Tensor | None = None) -> None:
        self._samples, self._size, self._shuffle = samples, size, shuffle
        self.dataset = samples.rows if rows is None else rows

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self._size)

    def __iter__(self) -> Iterator[Batch]:
        samples = self._samples
        if len(self) == 1 and len(self.dataset) == len(samples.rows):
            yield samples
            return
        order = self.dataset[torch.randperm(len(self.dataset))] if self._shuffle else self.dataset
        for rows in order.split(self._size):
            views = {number: values[rows] for number, values in samples.views.items()}
            yield Batch(rows, views, samples.present[rows], samples.labels[rows])
