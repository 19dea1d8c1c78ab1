"""An exchange whose replies a ``Summation`` adds up, so that the server sees only their totals."""

from collections.abc import Callable, Iterator, Mapping

from fedcv.engine.callback import Callback, Summation
from fedcv.engine.message import Message
from fedcv.engine.server.interface import Server
from fedcv.engine.server.state import ServerState
from fedcv.engine.server.transport import Expected, Transport
from fedcv.engine.totals import GivenTotal, Tally, Total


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
    ) -> dict[str, Total]:
        """Give ``take`` the revealed kinds of each accepted reply, and return the totals of the others.

        Args:
            weights: Of the clients to ask, what each counts in a mean.
            askers: By kind, the callback that expects it.
        """
        hidden, accepted = self.hidden(expected), []
        clear = {kind: like for kind, like in expected.items() if kind not in hidden}

        def deliver(additions: Mapping[int, Message], expect: Expected) -> Iterator[tuple[int, Message]]:
            def whole(client_id: int, reply: Message) -> Message | str:
                like = expect(client_id, reply)
                return like if isinstance(like, str) else clear | like

            messages = ((i, message_for(i) | added) for i, added in additions.items())
            for client_id, reply in self._transport.deliver(name, messages, whole):
                accepted.append(client_id)
                take(client_id, {kind: reply.pop(kind) for kind in clear if kind in reply})
                self._state.caller = self._summation
                yield client_id, reply

        declared = {kind: getattr(askers.get(kind), "means", None) for kind in hidden}
        sums = {kind: hidden[kind] for kind, means in declared.items() if means is None or kind not in means}
        means = {kind: hidden[kind] for kind, means in declared.items() if means is None or kind in means}
        outer, self._state.caller = self._state.caller, self._summation
        sums, means = self._summation.add_up(self._server, Tally(name, weights, sums, means, deliver))
        self._state.caller, device = outer, self._server.device
        return {k: GivenTotal(k, like, device, sums.get(k), means.get(k), len(accepted)) for k, like in hidden.items()}
