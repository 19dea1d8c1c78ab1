"""Replaying a stacked pass, as a CUDA graph or from a tape, which spares the host its Python and its launches."""

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fedcv.engine.message import Tensors, payload_bytes
from fedcv.engine.stacked import tape
from fedcv.engine.stacked.inputs import Inputs, Members, Source
from fedcv.system import devices

_MOST_GRAPHS, _MOST_KEYS = 64, 1024
PATHS = PLAIN, STACKED, REPLAYED, GRAPHED = "plain", "stacked", "replayed", "graphed"


class Result(NamedTuple):
    """Of one pass, by client: the gradients, and the sums and weights of what was logged."""

    gradients: Tensors
    sums: Tensors
    weights: dict[str, int]


Compute = Callable[[list[Tensor], Inputs], Result]


class _Seen(NamedTuple):
    sources: list[Source]
    gradient_bytes: int


class _Graph(NamedTuple):
    replay: Callable[[list[Tensor]], list[Tensor]]
    inputs: Inputs
    names: tuple[list[str], list[str], dict[str, int]]


class Graphs:
    """A pass runs as code when its key first comes, is recorded the second time, and is replayed from then on.

    Attributes:
        obstacle: Why the latest pass is never replayed, if it is not.
        path: How the latest pass ran: stacked, replayed or graphed. ``fastest`` is that of any since it was set.
        proven: The keys whose replay has given the plain step's result.
        captured: How many graphs have been recorded, and ``seconds`` how long that took.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device, self.enabled = device, enabled and device.type in ("cpu", "cuda")
        self.on_gpu = self.enabled and device.type == "cuda"
        self.obstacle: str | None = None
        self.captured, self.replays, self.trials, self.seconds = 0, 0, 0, 0.0
        self.path = self.fastest = STACKED
        self._proofs: Counter[Hashable] = Counter()
        self.clear()

    def clear(self) -> None:
        self._pool: devices.GraphPool | None = None
        self._seen: dict[Hashable, _Seen | str] = {}
        self._graphs: dict[Hashable, _Graph] = {}
        self.proven: set[Hashable] = set()
        self._held = 0

    def needs_trial(self, name: Hashable, code: Hashable) -> bool:
        """Whether the next pass with this key, which is not proven, must be held to the plain one.

        That is a graph's first replay, and the first pass of some ``code``. In that one all clients still have the
        same weights, so where no replay will follow, it is also the second.
        """
        recorded = isinstance(seen := self._seen.get(name), _Seen) and self._has_room(seen)
        replayable = self.enabled and not self.obstacle
        return name in self._graphs or (recorded and self.on_gpu) or self._proofs[code] < 2 - replayable

    def prove(self, name: Hashable, code: Hashable) -> None:
        """After a pass that has stood its trial."""
        self._proofs[code] += 1
        if self.path != STACKED:
            self.proven.add(name)

    def run(self, name: Hashable, compute: Compute, arguments: list[Tensor], members: Members) -> Result:
        """The key ``name`` must cover all that the code of ``compute`` depends on, but for the values of tensors.

        A replay's result is overwritten by the next pass.
        """
        self.path = STACKED
        if not self.enabled:
            return _as_code(compute, arguments, Inputs(members))
        self.obstacle, seen = None, self._seen.get(name)
        if graph := self._graphs.get(name):
            graph.inputs.refill(members)
            self.path = self.fastest = GRAPHED if self.on_gpu else REPLAYED
            self.replays += 1
            return _finish(graph.inputs, graph.names, graph.replay(arguments))
        if isinstance(seen, _Seen) and self._has_room(seen):
            return self._record(name, compute, arguments, members, seen)
        result = _as_code(compute, arguments, inputs := Inputs(members))
        if len(self._seen) > _MOST_KEYS:
            self._seen.clear()
        self.obstacle = seen if isinstance(seen, str) else inputs.obstacle
        self._seen[name] = self.obstacle or _Seen(inputs.sources, payload_bytes(result.gradients))
        return result

    def _has_room(self, seen: _Seen) -> bool:
        room = devices.GRAPH_SHARE * devices.memory_of(self._device)
        return len(self._graphs) < _MOST_GRAPHS and (not self.on_gpu or self._held + seen.gradient_bytes <= room)

    def _record(
        self, name: Hashable, compute: Compute, arguments: list[Tensor], members: Members, seen: _Seen
    ) -> Result:
        inputs, started, names = Inputs(members, seen.sources), time.perf_counter(), []

        def flat(given: list[Tensor]) -> list[Tensor]:
            gradients, sums, weights = compute(given, inputs)
            names.append((list(gradients), list(sums), weights))
            return [*gradients.values(), *sums.values()]

        self._pool = self._pool or (devices.GraphPool(self._device) if self.on_gpu else None)
        inputs.capturing = True
        results, replay, self.obstacle = (self._pool or tape).record(flat, arguments)
        inputs.capturing = False
        self.seconds += time.perf_counter() - started
        self._seen[name] = self.obstacle or seen
        if results is None:  # a mistake of the module's will be raised again
            inputs.rewind()
            return _as_code(compute, arguments, inputs)
        if replay is not None:
            self._graphs[name] = _Graph(replay, inputs, names[0])
            self.captured, self._held = self.captured + 1, self._held + seen.gradient_bytes
        return _finish(inputs, names[0], results)


def _finish(inputs: Inputs, names: tuple[list[str], list[str], dict[str, int]], results: list[Tensor]) -> Result:
    inputs.write_back()
    found = iter(results)
    return Result(dict(zip(names[0], found, strict=False)), dict(zip(names[1], found, strict=False)), names[2])


def _as_code(compute: Compute, arguments: list[Tensor], inputs: Inputs) -> Result:
    result = compute(arguments, inputs)
    inputs.write_back()
    return result
