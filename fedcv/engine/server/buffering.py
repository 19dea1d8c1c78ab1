"""The server's side of asynchronous training: who is under way, and whose replies a round collects."""

from collections.abc import Callable
from typing import Any

from fedcv.engine.asynchronous import Asynchronous
from fedcv.engine.link import Arrivals
from fedcv.engine.message import BUFFERS, TRAIN, Message
from fedcv.engine.server.interface import Server
from fedcv.engine.server.state import ServerState
from fedcv.engine.server.transport import Transport
from fedcv.errors import require


class Buffering:
    """Starts clients, and waits for the first to finish.

    Attributes:
        started: For each client whose reply has not been collected, the round in which it began, and its factors then.
    """

    def __init__(
        self, server: Server, state: ServerState, transport: Transport, arrivals: Arrivals, rule: Asynchronous
    ) -> None:
        self._server, self._state, self._transport, self._arrivals = server, state, transport, arrivals
        self._rule = rule
        self.started: dict[int, Any] = {}

    def exclude_busy(self) -> int:
        """Keep the sites that are under way from being sampled, and return how many of their clients are."""
        under_way, sites = self._arrivals.under_way(), self._state.sites
        self.started = {i: turn for i, turn in self.started.items() if i in under_way}
        busy = {sites[client_id] for client_id in self.started}
        self._server.exclude(client_id for client_id, site in sites.items() if site in busy)
        return len(self.started)

    def fill(self, message_for: Callable[[int], Message]) -> Callable[[int], Message]:
        """Start the sampled clients, and put in their place the first to finish. Return the message that collects."""
        state, server, rule, training = self._state, self._server, self._rule, self._state.training
        name = type(rule).__name__
        require(not server.phase.in_turn, f"{name} cannot run the phase {server.phase.name}, where clients take turns.")
        require(
            training.withheld == state.local,
            f"{name} needs the same tensors to travel in every round, and a callback withholds some for this one.",
        )
        for i, _ in self._transport.deliver(TRAIN, ((i, message_for(i)) for i in training.sampled), lambda *_: {}):
            self.started[i] = [state.round, training.factors.get(i, [])]

        size, finished = rule.buffer_size(server), list[int]()
        while len(finished) < size or (state.plan.summed and len({state.sites[i] for i in finished}) < 2):
            if not (more := self._arrivals.next_finished()):
                break
            finished += more
        turns = {client_id: self.started.pop(client_id) for client_id in sorted(finished)}
        training.sampled, training.factors = list(turns), {i: list(factors) for i, (_, factors) in turns.items()}
        state.caller = rule
        rule.on_buffer_full(server, {i: state.round - began for i, (began, _) in turns.items()})
        return lambda client_id: {BUFFERS: state.versions.lacking(client_id, state.local)[BUFFERS]}
