"""A client's loader, made to give at least one batch, and to cut batches straight from tensors where it can."""

import copy
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

_BYTES_AT_ONCE = 2**18


def with_a_batch(loader: Any) -> Any:
    """The loader; or, if ``drop_last`` would drop its only batch, one that keeps that."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.batch_sampler, BatchSampler) or len(loader):
        return loader
    loader, batches = copy.copy(loader), copy.copy(loader.batch_sampler)
    batches.drop_last = False
    vars(loader)["batch_sampler"] = batches  # a DataLoader refuses to have it assigned
    return loader


def fast_loader(loader: Any) -> Any:
    """A faster loader with the same batches, if this is a plain DataLoader over a TensorDataset, or else itself."""
    if type(loader) is not DataLoader or not isinstance(loader.batch_sampler, BatchSampler):
        return loader
    if type(loader.batch_sampler.sampler) not in (RandomSampler, SequentialSampler, range):
        return loader
    if loader.collate_fn is not default_collate or loader.num_workers or loader.pin_memory:
        return loader
    dataset: Any = loader.dataset
    rows = list(range(len(dataset))) if type(dataset) in (Subset, TensorDataset) else []
    while type(dataset) is Subset:
        dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
    plain = type(dataset) is TensorDataset and all(tensor.device.type == "cpu" for tensor in dataset.tensors)
    return TensorBatches(loader, dataset.tensors, [row % len(dataset) for row in rows]) if plain and rows else loader


class TensorBatches:
    """A pass draws all its random numbers before its first batch."""

    def __init__(self, loader: DataLoader, tensors: tuple[Tensor, ...], rows: list[int]) -> None:
        self._sampler: Any = loader.batch_sampler
        self._generator, self._tensors, self._rows = loader.generator, tensors, np.array(rows)
        self._small = len(rows) * sum(tensor[0].nbytes for tensor in tensors) <= _BYTES_AT_ONCE

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[Tensor]]:
        torch.empty((), dtype=torch.int64).random_(generator=self._generator)  # a DataLoader draws its workers' seed
        batches = list(self._sampler)
        rows, sizes = torch.from_numpy(self._rows[list(chain(*batches))]), list(map(len, batches))
        if self._small:
            parts = [tensor.index_select(0, rows).split_with_sizes(sizes) for tensor in self._tensors]
            return map(list, zip(*parts, strict=True))
        return ([tensor.index_select(0, part) for tensor in self._tensors] for part in rows.split_with_sizes(sizes))
