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


class _Placed(list[np.ndarray]):
    """Entries of equal length, with their rows' places among the joined tensors."""

    places: Tensor


class Joint:
    """What holds for some clients' loaders in every round.

    Attributes:
        ours: Whether all draw only from PyTorch's generator.
        epoch: Its entries, if the loaders' tensors can be joined, and their batches are alike and always the same.
    """

    def __init__(self, loaders: list[Any]) -> None:
        self.loaders, self.lengths, self.everyone = loaders, list(map(len, loaders)), list(range(len(loaders)))
        self.ours = all(isinstance(loader, TensorBatches | OnDevice) for loader in loaders)
        self._sources, self.epoch = _joinable(loaders), list[_Placed]()
        if not self._sources:
            return
        held = [source.tensors()[0] for source in self._sources]
        starts = dict(zip((s.source for s in self._sources), accumulate(map(len, held), initial=0), strict=False))
        self._device, self._offsets = held[0].device, np.array([starts[loader.source] for loader in loaders])
        orders = [loader.fixed_order for loader in loaders]
        if all(orders) and len({tuple(map(len, order)) for order in orders}) == 1:
            self.epoch = list(map(_Placed, zip(*orders, strict=True)))
            for entries in self.epoch:
                entries.places = self.places(entries, self.everyone)

    def tensors(self) -> list[Tensor]:
        """All loaders' tensors end to end, as they are now; or none, if they cannot be joined."""
        held = [source.tensors() for source in self._sources]
        return list(held[0]) if len(held) == 1 else [torch.cat(column) for column in zip(*held, strict=True)]

    def places(self, batches: list[np.ndarray], members: list[int]) -> Tensor:
        """Where in those the rows of these clients' batches are."""
        places = np.concatenate(batches).reshape(len(members), -1) + self._offsets[members, None]
        return torch.from_numpy(places.ravel()).to(self._device, non_blocking=True)


class CohortBatches:
    """A loader whose batches are lists, with an entry for each client that still trains.

    Its epochs are those of the first client, which has the most batches. The others start their next epoch as soon
    as they end one. If all loaders cut their batches from tensors, an entry is just row numbers.

    Args:
        totals: The batches that each client takes in the round, in falling order.
    """

    def __init__(self, joint: Joint, streams: list[Stream], totals: list[int], draws: OtherDraws) -> None:
        self._joint, self._loaders, self._streams = joint, joint.loaders, streams
        loaders, lengths = joint.loaders, joint.lengths
        self._loading = nullcontext if joint.ours else draws.allowed
        self._tensors = joint.tensors()
        self._leaders = lengths.count(lengths[0])
        self._others = [
            islice(chain.from_iterable(map(self._counted_pass, repeat(number))), totals[number])
            for number in range(self._leaders, len(loaders))
        ]

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> Iterator[list[Any]]:
        if self._joint.epoch:
            for loader, stream in zip(self._loaders, self._streams, strict=True):
                stream.owe(loader.draw_seed)
            yield from self._joint.epoch
            return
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
        if type(entries) is _Placed and kinds.count(kinds[0]) == len(kinds):
            return [(self._joint.everyone, *self._gathered(entries.places, len(entries)))]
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
        return self._gathered(self._joint.places(batches, members), len(members))

    def _gathered(self, places: Tensor, clients: int) -> tuple[int, Any]:
        size = places.shape[0] // clients
        stacks = [tensor.index_select(0, places).view(clients, size, *tensor.shape[1:]) for tensor in self._tensors]
        return size, self._loaders[0].container(stacks)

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


def _joinable(loaders: list[Any]) -> list[TensorBatches]:
    """One loader for each set of tensors, if all of those can be laid end to end, and are not too large for that."""
    if not all(isinstance(loader, TensorBatches) for loader in loaders):
        return []
    sources = list({loader.source: loader for loader in loaders}.values())
    if len({(source.form, source.tensors()[0].device) for source in sources}) > 1:
        return []
    room = _JOINED_BYTES.get(sources[0].tensors()[0].device.type, _JOINED_ON_A_GPU)
    return sources if len(sources) == 1 or sum(source.bytes for source in sources) <= room else []
