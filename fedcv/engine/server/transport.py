"""The one path to the sites: every message is encoded, metered and checked here."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from fedcv.engine.link import Call, CallForSums, Link, Sum
from fedcv.engine.message import JOIN, SCORING, Message, bytes_by_kind, find_fault, from_wire
from fedcv.engine.roles import Codec
from fedcv.engine.server.interface import Server

_log = logging.getLogger("fedcv")

Expected = Callable[[int, Message], Message | str]
"""Gives what a site's reply must look like, or its fault. It sees the reply, because some kinds are optional."""


class Transport:
    """Carries the server's messages over a link.

    Args:
        names: The clients' names, by id.
        absent: The sites that cannot be reached now. The link keeps it up to date.
    """

    def __init__(
        self, server: Server, link: Link, codec: Codec | None, names: Mapping[int, str], absent: Container[int]
    ) -> None:
        self._server, self._link, self._codec, self._names, self._absent = server, link, codec, names, absent
        self.last_fault = ""
        self.diverged = 0
        """How many replies have been dropped because a value was not finite."""

    def encode(self, name: str, site_id: int, message: Message) -> Message:
        if self._codec is not None and name != JOIN:
            message = {kind: dict(tensors) for kind, tensors in message.items()}  # others may share these
            self._codec.encode_request(self._server, name, site_id, message)
        return message

    def deliver(
        self,
        name: str,
        messages: Iterable[tuple[int, Message]],
        expected: Expected,
        sums: tuple[dict[int, float], bool] | None = None,
        settles: bool = True,
    ) -> Iterator[tuple[int, Message]]:
        """Yield the replies that pass the checks. Only the state behind those counts, and never that of scoring.

        With ``sums``, which are a ``CallForSums``'s weights and ``plain``, one ``Sum`` may come for many clients.
        Without ``settles``, the state behind the accepted replies waits for ``settle``.
        """
        server, codec, metered = self._server, None if name == JOIN else self._codec, not self._server.plan.pooled

        def outgoing() -> Iterator[tuple[int, Message]]:
            last, sizes = None, {}
            for site_id, message in messages:
                if site_id in self._absent:
                    continue
                if (message := self.encode(name, site_id, message)) is not last:
                    last, sizes = message, bytes_by_kind(message)
                if metered:
                    server.traffic.add(name, "down", sizes)
                yield site_id, message

        call = Call(name, server.round)
        for site_id, reply in self._link.deliver(CallForSums.of(call, *sums) if sums else call, outgoing()):
            if isinstance(reply, Sum):  # the link gives it for each of its clients, which keep no state
                if site_id == reply.clients[0]:
                    if metered:
                        server.traffic.add(name, "up", reply.sizes, len(reply.clients))
                    yield site_id, reply
                continue
            if metered:
                server.traffic.count(name, "up", reply)
            reply = {kind: from_wire(tensors, server.device, copy=False) for kind, tensors in reply.items()}
            fault = None
            if codec is not None:
                try:
                    codec.decode_reply(server, name, site_id, reply)
                except ValueError as error:
                    fault = str(error) or "the codec cannot read it"
            if fault is None:
                like = expected(site_id, reply)
                fault = like if isinstance(like, str) else find_fault(reply, like)
            if settles or fault is not None:
                self._link.settle(site_id, accepted=fault is None and name not in SCORING)
            if fault is None:
                yield site_id, reply
            else:
                self.last_fault, self.diverged = fault, self.diverged + fault.endswith("not finite")
                site = self._names.get(site_id, site_id)
                _log.warning("Round %d: dropped the %s reply of %s: %s.", server.round, name, site, fault)

    def settle(self, clients: Iterable[int], accepted: bool) -> None:
        for client_id in clients:
            self._link.settle(client_id, accepted)
