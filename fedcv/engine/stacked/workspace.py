"""What one cohort leaves for the next: the stack's memory, the checks of the module, and graphs."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from fedcv.engine.client.frozen import address
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.stacked.batches import Joint
from fedcv.engine.stacked.graphs import Graphs
from fedcv.engine.stacked.obstacles import aliases, check_module, check_tensors
from fedcv.engine.stacked.trees import SHARED, Unstackable, Unsuited
from fedcv.engine.stacked.view import Reads
from fedcv.system import devices

_MOST_JOINTS = 16


class Workspace:
    """It also watches what all clients share, which none of them may change.

    Attributes:
        tensors: The module's parameters and buffers.
        joint: Gives that of some loaders, which must be ``TensorBatches``.
        own: The ids of the module's own tensors, which the stacks stand in for.
        shared: The frozen tensors that no stack stands in for, with their addresses.
    """

    def __init__(self, resident: Resident) -> None:
        self._resident = resident
        self.graphs = Graphs(resident.model.device, resident.plan.replay)
        self.reads: Reads = {}
        self.shared: dict[str, int] = {}
        self.joint = lru_cache(_MOST_JOINTS)(lambda *loaders: Joint(list(loaders)))
        self._memory: dict[str, Tensor] = {}
        self._lasting: Snapshot | None = None
        self._snapshots: tuple[Snapshot, ...] = ()

    def open(self) -> None:
        """Before each cohort. Buffers and metrics are new in each. Any other change ends the graphs."""
        resident, model, self._snapshots = self._resident, self._resident.model, ()
        if self._lasting is None or self._lasting.opaque or self._lasting.changed():
            self._lasting = None
            self.graphs.clear()
            modules = list(model.modules())
            self._renewed: list[tuple[str, Any]] = [(type(m).__name__, m) for m in modules if isinstance(m, Metric)]
            self._renewed += [(f"{type(m).__name__}._buffers", m._buffers) for m in modules if m._buffers]
            self._others = [module for module in modules if not isinstance(module, Metric)]
            roots = ((type(shared).__name__, shared) for shared in (model, *resident.callbacks))
            lasting = Snapshot(roots, apart_from=[value for _, value in self._renewed])
            check_module(resident, lasting)
            self._lasting = lasting
        self._snapshots = self._lasting, Snapshot(self._renewed, apart_from=self._others)
        tensors = resident.parameters | dict(model.named_buffers() if self._renewed else ())
        check_tensors(tensors)
        self.tensors = tensors

    def share(self, names: Iterable[str]) -> None:
        """Once the cohort's clients are known: let these of the module's tensors serve them all."""
        if (shared := {name: address(self.tensors[name]) for name in names}) != self.shared:
            self.shared = shared
            self.graphs.clear()
        own = [tensor for name, tensor in self.tensors.items() if name not in shared]
        self.own = aliases(own, [tensor for each in self._snapshots for tensor in each.tensors])

    def check_unchanged(self) -> None:
        if any(address(own := self.tensors[n]) != at or own.requires_grad for n, at in self.shared.items()):
            raise Unsuited(SHARED)
        for snapshot in self._snapshots:
            if name := snapshot.changed():
                raise Unstackable(f"{name} changes while a client trains")

    def holds(self, value: object) -> bool:
        return any(snapshot.holds(value) for snapshot in self._snapshots)

    def restore(self) -> None:
        for snapshot in self._snapshots:
            snapshot.restore()

    def rows(self, name: str, like: Tensor, count: int) -> Tensor:
        """Memory for a tensor's stack. It is the same in every cohort, because graphs know it by its address."""
        held = self._memory.get(name)
        if held is None or held.shape[0] < count or (held.shape[1:], held.dtype) != (like.shape, like.dtype):
            self.graphs.clear()
            held = self._memory[name] = torch.empty(count, *like.shape, dtype=like.dtype, device=like.device)
        return held[:count]

    def release(self) -> None:
        self._memory.clear()
        self.graphs.clear()
        devices.free_memory(self._resident.model.device)
