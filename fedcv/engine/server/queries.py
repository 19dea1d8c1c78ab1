"""The server's side of a query, and the rule for a client that does not answer."""

import time
from collections.abc import Container, Iterable, Mapping

from fedcv.engine.message import Message, Tensors
from fedcv.engine.query import Query, Sums
from fedcv.engine.roles import find_guard, find_queries
from fedcv.engine.seeds import reseed
from fedcv.engine.server.interface import Server
from fedcv.engine.server.state import ServerState
from fedcv.engine.server.summed import SummedExchanges
from fedcv.engine.server.transport import Transport
from fedcv.engine.totals import KindTotal
from fedcv.errors import require
from fedcv.system.console import say

_SECONDS_BETWEEN_NOTICES = 20


class Queries:
    """Asks queries plainly, or through the run's guard and secure sum.

    A client that does not answer is left out for the rest of the round. A secure sum that lacks a reply gives no total,
    so it is asked again, and there a client has one more chance, as it may only have been restarted.
    """

    def __init__(
        self, server: Server, state: ServerState, transport: Transport, summed: SummedExchanges | None
    ) -> None:
        self.server, self.state, self.transport, self.summed = server, state, transport, summed
        self._known, self._guard = find_queries(state.callbacks), find_guard(state.callbacks)
        self._said = time.monotonic()

    def can_ask(self) -> bool:
        caller, self.state.caller = self.state.caller, self._guard
        able = self._guard is None or self._guard.can_ask(self.server)
        self.state.caller = caller
        return able

    def ask(
        self, query: Query, clients: Iterable[int], parts: Mapping[int, Container[int]] | None, share: float
    ) -> Sums:
        name = type(query).__name__
        require(self._known.get(query.kind) is type(query), f"server.ask: list {name} in the callback's queries.")
        require(0 < share <= 1, f"server.ask: share must be above 0 and at most 1, not {share}.")
        if time.monotonic() - self._said > _SECONDS_BETWEEN_NOTICES:
            say(f"Round {self.state.round} is asking for {query.kind.replace('_', ' ')}.")
            self._said = time.monotonic()
        require(self.can_ask(), f"server.ask: no client has any privacy budget left for {name}.")
        wanted, missed, sums = set(clients), set[int](), None
        caller, self.state.caller = self.state.caller, self._guard
        while sums is None:
            request = Attempt(self, query, self._whom(query, wanted), parts, share)
            sums = self._guard.ask(self.server, request) if self._guard and request.clients else request.send({})
            self.state.left_out |= request.missing if sums is not None else request.missing & missed
            missed |= request.missing
            fault = f" The last fault: {self.transport.last_fault}." * bool(self.transport.last_fault)
            require(self.server.present, f"No client has answered the query {name}.{fault}")
        self.state.caller = caller
        # The clients of this process have just used the global generators, which the server draws from.
        last = max(request.clients, default=None)
        reseed(self.state.plan.seed, self.state.round, query.exchange, last, "server", device=self.server.device)
        return sums

    def _whom(self, query: Query, wanted: set[int]) -> list[int]:
        """A secure sum takes two sites. If the question is for one, the others add zeros."""
        asked, sites = [i for i in self.server.present if i in wanted], self.state.sites
        alone = self.summed and len({sites[i] for i in asked}) == 1 and query.totals(self.state.model)
        return self.server.present if alone else asked


class Attempt:
    """One attempt at a query. It is the ``Request`` that a guard is given."""

    def __init__(
        self,
        queries: Queries,
        query: Query,
        clients: list[int],
        parts: Mapping[int, Container[int]] | None,
        share: float,
    ) -> None:
        self._queries, self._parts = queries, parts
        self.query, self.clients, self.share, self.missing = query, clients, share, set[int]()

    def send(self, added: Message) -> Sums | None:
        state, kind = self._queries.state, self.query.kind
        totals = self.query.totals(state.model)
        sums = self._exchange(added, kind, {name: total.like() for name, total in totals.items()}, sealed=False)
        if sums is None:
            return None
        samples = sum(state.samples[i] for i in self.clients if i not in self.missing)
        return Sums({name: total.unpacked(sums[name]) for name, total in totals.items()}, samples)

    def send_sealed(self, kind: str, like: Tensors) -> Tensors | None:
        return self._exchange({}, kind, like, sealed=True)

    def _exchange(self, added: Message, kind: str, like: Tensors, sealed: bool) -> Tensors | None:
        queries, name, common = self._queries, self.query.exchange, self.query.message() | added

        def message_for(client_id: int) -> Message:
            return common if self._parts is None else self.query.message(self._parts.get(client_id, ())) | added

        if queries.summed and like and self.clients:
            sums, self.missing = queries.summed.run_whole(name, self.clients, message_for, kind, like, sealed)
            return sums
        total, self.missing = KindTotal(like, queries.server.device), set(self.clients)
        messages = ((i, message_for(i)) for i in self.clients)
        for client_id, reply in queries.transport.deliver(name, messages, lambda *_: {kind: like}):
            total.add_plainly(reply.get(kind, {}))
            self.missing.remove(client_id)
        return total.sum()
