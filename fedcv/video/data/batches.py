"""Batches of cached latents."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedcv.data.loaders import DeviceData, OnDevice, TensorBatches
from fedcv.engine.client.interface import Client

_VALUES_AT_ONCE = 2**21


def each_clip(client: Client) -> Iterator[tuple[Tensor, Tensor]]:
    """A client's training clips as (latents, labels): each once and whole, however its training batches are drawn."""
    loader: Any = client.site.train
    if isinstance(loader, IdentityBatches):
        rows = Rows(loader.dataset, [loader.labels])
    elif isinstance(loader, DataLoader) and isinstance(loader.dataset, Rows):
        rows = loader.dataset
    else:
        yield from client.batches()
        return
    for part in torch.arange(len(rows)).split(max(1, _VALUES_AT_ONCE // rows[0][0].numel())):
        latents, labels = rows.__getitems__(part.tolist())
        yield latents.to(client.model.device), labels.to(client.model.device)


class Rows(Dataset[tuple[Tensor, ...]]):
    """Latents, and tensors with a row for each. A batch is cut from the cache in one step."""

    def __init__(self, latents: list[np.ndarray], columns: list[Tensor]) -> None:
        self.latents, self._columns = latents, columns

    def __len__(self) -> int:
        return len(self.latents)

    def __getitem__(self, row: int) -> tuple[Tensor, ...]:
        return tuple(part[0] for part in self.__getitems__([row]))

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return torch.from_numpy(np.stack([self.latents[row] for row in rows])), *(c[rows] for c in self._columns)


class RowBatches(DataLoader, OnDevice):
    """Shuffled training batches. On the host they are cut from the cache's files, which need not fit in memory."""

    dataset: Rows

    def __init__(self, rows: Rows, batch_size: int) -> None:
        super().__init__(rows, batch_size, shuffle=True, collate_fn=as_is)

    def on_device(self, data: DeviceData) -> Any:
        everything = list(range(len(self.dataset)))
        if not data.reserve(len(everything) * sum(part.nbytes for part in self.dataset[0])):
            return self
        tensors = tuple(tensor.to(data.device) for tensor in self.dataset.__getitems__(everything))
        return TensorBatches(self, tensors, everything, container=tuple)


def as_is(batch: Any) -> Any:
    return batch


class IdentityBatches:
    """Batches of P identities with K draws each. An epoch draws every tracklet at least once.

    An identity with too few tracklets repeats them, each time with other tokens.
    """

    def __init__(self, latents: list[np.ndarray], labels: Tensor, identities: int, instances: int, tokens: int) -> None:
        self.dataset, self.labels, self._instances = latents, labels, instances
        self._tokens = min(tokens, len(latents[0]))
        self._members = list(labels.argsort(stable=True).split(labels.unique(return_counts=True)[1].tolist()))
        self._identities = min(identities, len(self._members))
        self._groups = torch.tensor([math.ceil(len(rows) / instances) for rows in self._members])

    def __len__(self) -> int:
        return max(math.ceil(int(self._groups.sum()) / self._identities), int(self._groups.max()))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        # Each identity's groups lie side by side and are dealt to the batches in turn, so no batch gets two.
        groups = [group for person in torch.randperm(len(self._members)).tolist() for group in self._draw(person)]
        for batch in torch.randperm(len(self)).tolist():
            chosen = groups[batch :: len(self)]
            if spare := self._identities - len(chosen):
                taken = {person for person, _ in chosen}
                others = [person for person in torch.randperm(len(self._members)).tolist() if person not in taken]
                chosen += [self._draw(person)[0] for person in others[:spare]]
            rows = torch.cat([rows for _, rows in chosen])
            length = len(self.dataset[0])
            edges = torch.arange(self._tokens + 1) * length // self._tokens
            tokens = (edges[:-1] + torch.rand(len(rows), self._tokens) * edges.diff()).long().clamp(max=length - 1)
            drawn = [self.dataset[row][picked] for row, picked in zip(rows.tolist(), tokens.numpy(), strict=True)]
            yield torch.from_numpy(np.stack(drawn)), self.labels[rows]

    def _draw(self, person: int) -> list[tuple[int, Tensor]]:
        rows = self._members[person]
        order = torch.randperm(len(rows))[torch.arange(int(self._groups[person]) * self._instances) % len(rows)]
        return [(person, group) for group in rows[order].split(self._instances)]
