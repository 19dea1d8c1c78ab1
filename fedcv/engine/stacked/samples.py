"""DP-SGD's samples as the rows of a stack: one pass gives each its own gradient of the weights that they share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.data.loaders import TensorBatches
from fedcv.engine.client.batchless import fetch, isolation_of
from fedcv.engine.client.frozen import address
from fedcv.engine.client.interface import Client
from fedcv.engine.client.loop import ClientLoop
from fedcv.engine.client.resident import Resident
from fedcv.engine.message import Tensors
from fedcv.engine.seeds import RandomState, Stream
from fedcv.engine.stacked.inputs import Members
from fedcv.engine.stacked.obstacles import OtherDraws
from fedcv.engine.stacked.passes import Passes
from fedcv.engine.stacked.stack import Stack
from fedcv.engine.stacked.trees import Unstackable, Unsuited, form, reason_for, zip_trees
from fedcv.engine.stacked.workspace import Workspace
from fedcv.system.console import say
from fedcv.system.devices import exact_products


class Samples:
    """Under ``vmap`` no row can read another's values. The module's code runs in isolation, and a replay runs none.

    Args:
        most: Samples in one pass.
    """

    def __init__(self, resident: Resident, loop: ClientLoop, workspace: Workspace, most: int) -> None:
        self._resident, self._loop, self._workspace, self._most = resident, loop, workspace, most
        self._stacks: dict[int, Stack] = {}
        self._held: list[Any] = []
        self._unsaid: str | None = None

    def clipped_gradients(self, client: Client, rows: list[int], limit: float) -> Tensors | None:
        """See ``Client.clipped_gradients``. None leaves these rows to it, which knows what to do if one fails."""
        while self._most > 1:
            try:
                return self._together(client, rows, limit)
            except torch.OutOfMemoryError:
                self._most //= 2
            except Unsuited:
                self._most, self._unsaid = 1, "a step writes to a frozen weight"
            except Exception as error:
                self._most, self._unsaid = 1, reason_for(error)
            self._stacks = {}
            self._workspace.release()
        return None

    def explain(self) -> None:
        if self._unsaid:
            say(f"Training one sample at a time, because {self._unsaid}.")
        self._unsaid = None

    def _together(self, client: Client, rows: list[int], limit: float) -> Tensors | None:
        """None if the samples differ in form, or a gradient is not finite."""
        resident, total = self._resident, Tensors()
        self._open(client)
        random = RandomState(resident.model.device)
        try:
            with resident.recorder.aside(), torch.enable_grad():
                for part in np.array_split(rows, -(-len(rows) // self._most)):
                    if (sums := self._clipped(client, part.tolist(), limit)) is None:
                        return None
                    total = {name: total[name] + own for name, own in sums.items()} if total else sums
        finally:
            random.restore()
        trainable = {name: own for name, own in resident.parameters.items() if own.requires_grad}
        return {name: total[name] if name in total else torch.zeros_like(own) for name, own in trainable.items()}

    def _open(self, client: Client) -> None:
        resident, workspace = self._resident, self._workspace
        workspace.open()
        workspace.share(n for n in resident.intact(client.frozen) if not resident.parameters[n].requires_grad)
        held = [*workspace.shared, *((address(own), own.requires_grad) for own in resident.parameters.values())]
        if held != self._held:
            workspace.graphs.clear()
        if held != self._held or len(workspace.tensors) > len(resident.parameters):  # buffers may have been replaced
            self._held, self._stacks = held, {}

    def _clipped(self, client: Client, rows: list[int], limit: float) -> Tensors | None:
        count, rows = len(rows), rows * 2 if len(rows) == 1 else rows  # a lone row could write into the weights
        streams = [Stream(client.secret_bytes(8), device=self._resident.model.device) for _ in rows]
        if (batch := self._batch(client, rows, streams)) is None:
            return None
        stack = self._stack(len(rows))
        passes = Passes(self._resident, self._loop.step, stack, self._workspace, partial(self._isolated, client))
        members = Members([client] * len(rows), streams, keep=False)
        found = passes.run(members, slice(0, len(rows)), 0, 1, self._resident.to_device(batch), None).gradients
        flat = [gradient.reshape(len(rows), -1) for gradient in found.values()]
        norms = torch.stack([torch.linalg.vector_norm(gradient, dim=1) for gradient in flat]).norm(dim=0)
        if not norms.isfinite().all():
            return None
        factors = limit / norms.clamp(min=limit)
        factors[count:].zero_()
        with exact_products():
            sums = [factors.to(gradient.dtype) @ gradient for gradient in flat]
        return {name: total.view(found[name].shape[1:]) for name, total in zip(found, sums, strict=True)}

    def _stack(self, count: int) -> Stack:
        """Rows of parameters are views of the module's. Those of buffers are copies, which a pass may change."""
        workspace = self._workspace

        def memory(name: str, own: Tensor, count: int) -> Tensor:
            if name in self._resident.parameters:
                return own.detach().expand(count, *own.shape)
            return workspace.rows(name, own, self._most)[:count]

        if count not in self._stacks:
            self._stacks[count] = Stack(self._resident.model, count, memory, False, workspace.shared)
            self._stacks[count].follow_module()
        stack = self._stacks[count]
        for name in stack.leaves.keys() - stack.parameters.keys():
            stack.leaves[name].copy_(workspace.tensors[name].detach())
        return stack

    def _batch(self, client: Client, rows: list[int], streams: list[Stream]) -> Any:
        """A batch of one sample for each row."""
        loader = self._loop.loader(client)
        if isinstance(loader, TensorBatches):
            return loader.container(tensor.unsqueeze(1) for tensor in loader.cut(loader.rows[rows]))
        isolation, batches = isolation_of(self._resident, client), []
        for row, stream in zip(rows, streams, strict=True):
            with stream.whole(), isolation:
                batches.append(zip_trees([fetch(client.site.train, row)], lambda parts: parts[0].clone()))
        return zip_trees(batches, lambda parts: torch.stack(list(parts))) if len(set(map(form, batches))) == 1 else None

    @contextmanager
    def _isolated(self, client: Client) -> Iterator[None]:
        parameters = self._resident.parameters
        with isolation_of(self._resident, client):
            versions, draws = [own._version for own in parameters.values()], OtherDraws()
            with draws.suspected():
                yield
            draws.check()
            self._workspace.check_unchanged()
            if versions != [own._version for own in parameters.values()]:
                raise Unstackable("a step writes to a weight")
