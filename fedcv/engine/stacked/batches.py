"""A cohort's batches: each client's own, in its own order, stacked wherever they have one form."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain, count, islice, repeat, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.data.loaders import OnDevice, TensorBatches
from fedcv.engine.client.lightning_api import batch_length
from fedcv.engine.seeds import Stream
from fedcv.engine.stacked.obstacles import OtherDraws
from fedcv.engine.stacked.trees import Unstackable, form, zip_trees

Part = tuple[list[int], int, Any]
"""Clients whose batches have one form: their numbers in the cohort, the size of each one's batch, and the stack."""

_JOINED_BYTES = {"cpu": 2**25}
_JOINED_ON_A_GPU = 2**30
_END = object()


class CohortBatches:
    """A loader whose batches are lists, with an entry for each client that still trains.

    Its epochs are those of the first client, which has the most batches. The others start their next epoch as soon
    as they end one. If all loaders cut their batches from tensors, an entry is just row numbers.

    Args:
        totals: The batches that each client takes in the round, in falling order.
    """

    def __init__(self, loaders: list[Any], streams: list[Stream], totals: list[int], draws: OtherDraws) -> None:
        self._loaders, self._streams, lengths = loaders, streams, list(map(len, loaders))
        ours = all(issubclass(kind, TensorBatches | OnDevice) for kind in set(map(type, loaders)))
        self._loading = nullcontext if ours else draws.allowed
        self._tensors, self._offsets = _joined(loaders)
        self._leaders = lengths.count(lengths[0])
        self._others = [
            islice(chain.from_iterable(map(self._counted_pass, repeat(number))), totals[number])
            for number in range(self._leaders, len(loaders))
        ]

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> Iterator[list[Any]]:
        leaders = zip_longest(*map(self._one_pass, range(self._leaders)), fillvalue=_END)
        while True:
            with self._loading():
                entries = list(next(leaders, ()))
                entries += [entry for other in self._others for entry in islice(other, 1)] if entries else ()
            if not entries:
                return
            if id(_END) in map(id, entries):
                raise Unstackable("a loader gives another number of batches than its length")
            yield entries

    def parts(self, entries: list[Any], kinds: Sequence[Hashable]) -> list[Part]:
        """Clients of different ``kinds`` are kept apart."""
        keys = list(zip(kinds, map(len if self._tensors else form, entries), strict=False))
        if keys.count(keys[0]) == len(keys):
            return [(everyone := list(range(len(keys))), *self._stacked(entries, everyone))]
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for number, key in enumerate(keys):
            groups[key].append(number)
        return [(members, *self._stacked(entries, members)) for members in groups.values()]

    def own(self, entries: list[Any], number: int) -> Any:
        """One client's batch."""
        return self._loaders[number].cut(entries[number]) if self._tensors else entries[number]

    def _stacked(self, entries: list[Any], members: list[int]) -> tuple[int, Any]:
        batches = [entries[number] for number in members]
        if not self._tensors:
            return batch_length(batches[0]), zip_trees(batches, _stack)
        places = np.concatenate(batches).reshape(len(members), -1) + self._offsets[members, None]
        rows = torch.from_numpy(places.ravel()).to(self._tensors[0].device, non_blocking=True)
        stacks = (tensor.index_select(0, rows).unflatten(0, places.shape) for tensor in self._tensors)
        return places.shape[1], self._loaders[0].container(stacks)

    def _counted_pass(self, number: int) -> Iterator[Any]:
        given = count()
        yield from (entry for entry, _ in zip(self._one_pass(number), given, strict=False))
        if next(given) != len(self._loaders[number]):
            raise Unstackable("a loader gives another number of batches than its length")

    def _one_pass(self, number: int) -> Iterator[Any]:
        loader, stream = self._loaders[number], self._streams[number]
        if not isinstance(loader, TensorBatches):
            return _any_pass(loader, stream)
        if loader.fixed_order is None:
            with stream:
                order = loader.order()
        else:
            order = loader.fixed_order
            stream.owe(loader.draw_seed)
        return iter(order) if self._tensors else map(loader.cut, order)


def _stack(parts: Sequence[Tensor]) -> Tensor:
    """A GPU may hold only some clients' data."""
    device = next((part.device for part in parts if not part.is_cpu), None)
    return torch.stack([part.to(device, non_blocking=True) for part in parts] if device else list(parts))


def _any_pass(loader: Any, stream: Stream) -> Iterator[Any]:
    swap = (lambda: stream) if isinstance(loader, OnDevice) else stream.whole
    with swap():
        batches = iter(loader)
    while True:
        with swap():
            batch = next(batches, _END)
        if batch is _END:
            return
        yield batch


def _joined(loaders: list[Any]) -> tuple[list[Tensor], np.ndarray]:
    """All loaders' tensors end to end, and where each loader's rows start. None if that cannot be, or is too large."""
    none: Any = [], None
    if not all(isinstance(loader, TensorBatches) for loader in loaders):
        return none
    sources = {loader.source: loader for loader in loaders}
    held = [loader.tensors() for loader in sources.values()]
    if len({(loader.form, tensors[0].device) for loader, tensors in zip(sources.values(), held, strict=True)}) > 1:
        return none
    if len(held) == 1:
        return list(held[0]), np.zeros(len(loaders), np.int64)
    if sum(loader.bytes for loader in sources.values()) > _JOINED_BYTES.get(held[0][0].device.type, _JOINED_ON_A_GPU):
        return none
    starts = dict(zip(sources, accumulate((tensors[0].shape[0] for tensors in held), initial=0), strict=False))
    return [torch.cat(column) for column in zip(*held, strict=True)], np.array([starts[x.source] for x in loaders])
