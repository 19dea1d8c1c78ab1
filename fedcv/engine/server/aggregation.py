"""From the accepted training replies to the global model's step."""

import torch

from fedcv.engine.link import Sum
from fedcv.engine.message import BUFFERS, THAWED, UPDATE, Message, Tensors, find_fault, first_not_finite, from_wire
from fedcv.engine.roles import Aggregator
from fedcv.engine.server.interface import Server
from fedcv.engine.server.state import ServerState
from fedcv.engine.totals import KindTotal, RunningMean
from fedcv.engine.weights import Update, apply_change
from fedcv.errors import listing, require


class Aggregation:
    """Folds the replies of one training exchange into totals as they come, and applies the step.

    Args:
        with_sums: Whether a callback could ask for plain sums.
    """

    def __init__(self, state: ServerState, with_sums: bool) -> None:
        self._state, self._training, self._with_sums = state, state.training, with_sums
        self._thawed, self._weight = RunningMean(), 0.0
        for kind in self._training.expected:
            self._total(kind)

    def add(self, client_id: int, reply: Message) -> None:
        weight = self._training.weight(client_id, self._state.samples[client_id])
        self._weight += weight
        for kind, tensors in reply.items():
            (self._thawed if kind == THAWED else self._total(kind)).add(tensors, weight)

    def add_sum(self, replies: Sum) -> Tensors:
        """Add a stack's replies, and return their scores."""
        device = self._state.model.device
        self._weight += replies.weight
        for kind, weighted in replies.weighted.items():
            parts = (from_wire(part, device, copy=False) for part in (weighted, replies.plain.get(kind, {})))
            self._total(kind).add_sums(next(parts), replies.weight, next(parts), len(replies.clients))
        return from_wire(replies.scores, device)

    def aggregate(self, server: Server, aggregator: Aggregator) -> tuple[Tensors, Tensors]:
        """The change of the parameters, and that of the buffers."""
        changes, expected = aggregator.aggregate(server), self._training.expected
        name = type(aggregator).__name__
        require(isinstance(changes, dict), f"{name}.aggregate must return tensors by name, not {type(changes)}.")
        unknown = changes.keys() - expected[UPDATE].keys() - expected[BUFFERS].keys() - server.frozen
        require(not unknown, f"{name}.aggregate returned {listing(sorted(unknown))}, which clients did not upload.")
        update, buffers = ({n: t for n, t in changes.items() if n in expected[kind]} for kind in (UPDATE, BUFFERS))
        return Update(update, server.parameters, server.frozen), buffers

    def apply(self, update: Tensors, buffers: Tensors) -> None:
        """Take the step, whole or not at all."""
        versions, training = self._state.versions, self._training
        update = {name: change for name, change in update.items() if name not in versions.frozen}
        like = {
            UPDATE: {name: versions.parameters[name] for name in update},
            BUFFERS: {name: change.new_empty(versions.buffers[name].shape) for name, change in buffers.items()},
        }
        fault = find_fault({UPDATE: update, BUFFERS: buffers}, like)
        if not fault and (name := first_not_finite((n, versions.parameters[n] + step) for n, step in update.items())):
            fault = f"{name} overflows"
        require(not fault, f"Round {self._state.round}: the server's step was not applied, because {fault}.")
        for name, change in (update | buffers).items():
            apply_change(
                versions.weights[name], change * training.damping[name] if name in training.damping else change
            )
        versions.note_changed(name for name in versions.weights if name not in training.withheld)

    def thaw(self) -> None:
        """A frozen tensor that a module has changed is ordinary from now on. Its first step is the plain mean."""
        versions, changes = self._state.versions, self._thawed.result()
        versions.thaw(changes.keys())
        for name in changes.keys() - self._training.withheld:
            apply_change(versions.weights[name], changes[name] * (self._thawed.weights[name] / self._weight))
        versions.note_changed(changes)

    def _total(self, kind: str) -> KindTotal:
        totals = self._training.totals
        if kind not in totals:
            dtype = torch.float64 if kind == BUFFERS else torch.float32  # rounding must not turn a variance negative
            totals[kind] = KindTotal(
                self._training.expected.get(kind, {}), self._state.model.device, dtype, self._with_sums
            )
        return totals[kind]
