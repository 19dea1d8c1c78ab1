"""An exchange whose replies a ``Summation`` adds up, so that the server sees only their totals."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from fedcv.engine.callback import Callback
from fedcv.engine.message import Message, Tensors
from fedcv.engine.roles import Summation
from fedcv.engine.server.interface import Server
from fedcv.engine.server.state import ServerState
from fedcv.engine.server.transport import Expected, Transport
from fedcv.engine.totals import GivenTotal, KindTotal, Tally


class SummedExchanges:
    def __init__(self, server: Server, state: ServerState, transport: Transport, summation: Summation) -> None:
        self._server, self._state, self._transport, self._summation = server, state, transport, summation

    def hidden(self, expected: Message) -> Message:
        return {kind: like for kind, like in expected.items() if like and kind not in self._summation.revealed}

    def run(
        self,
        name: str,
        weights: dict[int, float],
        message_for: Callable[[int], Message],
        expected: Message,
        askers: Mapping[str, Callback | None],
        take: Callable[[int, Message], None],
    ) -> dict[str, KindTotal]:
        """Give ``take`` the revealed kinds of each accepted reply, and return the totals of the others.

        Args:
            weights: Of the clients to ask, what each counts in a mean.
            askers: By kind, the callback that expects it.
        """
        hidden, accepted = self.hidden(expected), []
        clear = {kind: like for kind, like in expected.items() if kind not in hidden}

        def taken(client_id: int, reply: Message) -> None:
            accepted.append(client_id)
            take(client_id, {kind: reply.pop(kind) for kind in clear if kind in reply})

        declared = {kind: getattr(askers.get(kind), "means", None) for kind in hidden}
        sums = {kind: hidden[kind] for kind, means in declared.items() if means is None or kind not in means}
        means = {kind: hidden[kind] for kind, means in declared.items() if means is None or kind in means}
        deliver = partial(self._deliver, name, message_for, clear, taken, True)
        sums, means = self._add_up(Tally(name, weights, sums, means, deliver))
        device = self._server.device
        return {k: GivenTotal(k, like, device, sums.get(k), means.get(k), len(accepted)) for k, like in hidden.items()}

    def run_whole(
        self, name: str, asked: list[int], message_for: Callable[[int], Message], kind: str, like: Tensors, sealed: bool
    ) -> tuple[Tensors | None, set[int]]:
        """A query's sums, if any, and the clients that are missing. Without sums, no client's state counts."""
        came: list[int] = []
        deliver = partial(self._deliver, name, message_for, {}, lambda client_id, _: came.append(client_id), False)
        tally = Tally(name, dict.fromkeys(asked, 1.0), {kind: like}, {}, deliver, True, sealed)
        sums = self._add_up(tally)[0].get(kind)
        self._transport.settle(came, accepted=sums is not None)
        if sums is not None and not sealed:
            sums = GivenTotal(kind, like, self._server.device, sums, None, len(came)).sum()
        return sums, tally.missing or set(asked) - set(came)

    def _add_up(self, tally: Tally) -> tuple[Message, Message]:
        outer, self._state.caller = self._state.caller, self._summation
        totals = self._summation.add_up(self._server, tally)
        self._state.caller = outer
        return totals

    def _deliver(
        self,
        name: str,
        message_for: Callable[[int], Message],
        clear: Message,
        take: Callable[[int, Message], None],
        settles: bool,
        additions: Mapping[int, Message],
        expect: Expected,
    ) -> Iterator[tuple[int, Message]]:
        def with_clear(client_id: int, reply: Message) -> Message | str:
            like = expect(client_id, reply)
            return like if isinstance(like, str) else clear | like

        messages = ((i, message_for(i) | added) for i, added in additions.items())
        for client_id, reply in self._transport.deliver(name, messages, with_clear, settles=settles):
            take(client_id, reply)
            self._state.caller = self._summation
            yield client_id, reply
