"""A client's loader, made to give at least one batch, and to cut batches straight from tensors where it can."""

import copy
from collections.abc import Iterator
from typing import Any, cast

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

from fedcv.system import devices

_BYTES_AT_ONCE = 2**18


def with_a_batch(loader: Any) -> Any:
    """The loader; or, if ``drop_last`` would drop its only batch, one that keeps that."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.batch_sampler, BatchSampler) or len(loader):
        return loader
    loader, batches = copy.copy(loader), copy.copy(loader.batch_sampler)
    batches.drop_last = False
    vars(loader)["batch_sampler"] = batches  # a DataLoader refuses to have it assigned
    return loader


class DeviceData:
    """Training data that stays on a GPU between rounds, up to a share of its memory. The rest goes batch by batch."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._free = device, devices.DATA_SHARE * devices.memory_of(device)
        self._copies: dict[tuple[int, ...], tuple[list[int], tuple[Tensor, ...]]] = {}

    def reserve(self, size: int) -> bool:
        """Whether so many bytes more may stay there."""
        if fits := 0 < size <= self._free:
            self._free -= size
        return fits

    def mirror(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Their copies there, made anew if they have been changed; or themselves, if there is no room."""
        if not self._copies and not self._free:
            return tensors
        key, versions = tuple(map(id, tensors)), [0 if t.is_inference() else t._version for t in tensors]
        if key not in self._copies and not self.reserve(sum(t.nbytes for t in tensors if t.device != self.device)):
            return tensors
        if key not in self._copies or self._copies[key][0] != versions:
            self._copies[key] = versions, tuple(tensor.to(self.device) for tensor in tensors)
        return self._copies[key][1]


def fast_loader(loader: Any, data: DeviceData | None = None) -> Any:
    """A faster loader with the same batches, if this is a plain DataLoader over a TensorDataset, or else itself."""
    if data is not None and isinstance(loader, OnDevice):
        return loader.on_device(data)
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
    if type(dataset) is not TensorDataset or not rows or len({tensor.device for tensor in dataset.tensors}) > 1:
        return loader
    return TensorBatches(loader, dataset.tensors, [row % len(dataset) for row in rows], data)


class OnDevice:
    """A loader of fedcv's own, which draws only from PyTorch's generator, and whose data can move to a device once."""

    def on_device(self, data: DeviceData) -> Any:
        """A loader with the same batches and draws, from data that stays there; or itself, if there is no room."""
        raise NotImplementedError


class TensorBatches:
    """A pass draws all its random numbers before its first batch.

    Attributes:
        fixed_order: The rows of each batch, if they are the same in every pass.
        source: Equal for loaders that cut from the same tensors, and ``form`` for those whose batches look alike.
    """

    def __init__(
        self,
        loader: DataLoader,
        tensors: tuple[Tensor, ...],
        rows: list[int],
        data: DeviceData | None = None,
        container: type = list,
    ) -> None:
        self._sampler = cast("Any", loader.batch_sampler)
        self._generator, self._tensors, self.rows, self._data = loader.generator, tensors, np.array(rows), data
        self._small = len(rows) * sum(tensor[0].nbytes for tensor in tensors) <= _BYTES_AT_ONCE
        self._length, self.container, self.bytes = len(self._sampler), container, sum(t.nbytes for t in tensors)
        self.source, self.form = tuple(map(id, tensors)), (container, *((t.shape[1:], t.dtype) for t in tensors))
        fixed = type(self._sampler) is BatchSampler and not isinstance(self._sampler.sampler, RandomSampler)
        self.fixed_order = self._batches() if fixed and self._generator is None else None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        order, tensors = self.order(), self.tensors()
        rows, sizes = _index(np.concatenate(order), tensors[0]), list(map(len, order))
        if self._small:
            parts = [tensor.index_select(0, rows).split_with_sizes(sizes) for tensor in tensors]
            return map(self.container, zip(*parts, strict=True))
        return (self.container(t.index_select(0, part) for t in tensors) for part in rows.split_with_sizes(sizes))

    def tensors(self) -> tuple[Tensor, ...]:
        return self._tensors if self._data is None else self._data.mirror(self._tensors)

    def order(self) -> list[np.ndarray]:
        """The rows of each batch of a new pass."""
        self.draw_seed()
        return self.fixed_order or self._batches()

    def draw_seed(self) -> None:
        """A DataLoader draws a seed for its workers, even if it has none."""
        torch.empty((), dtype=torch.int64).random_(generator=self._generator)

    def cut(self, rows: np.ndarray) -> Any:
        index = _index(rows, (tensors := self.tensors())[0])
        return self.container(tensor.index_select(0, index) for tensor in tensors)

    def _batches(self) -> list[np.ndarray]:
        return [self.rows[batch] for batch in self._sampler]


def _index(rows: np.ndarray, beside: Tensor) -> Tensor:
    return torch.from_numpy(rows).to(beside.device, non_blocking=True)
