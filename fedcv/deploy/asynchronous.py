"""Asynchronous training on real sites: the server starts a site, and turns to the others while it trains."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import replace
from typing import TYPE_CHECKING

from fedcv.data.sites import Site
from fedcv.deploy.dispatcher import Dispatcher
from fedcv.deploy.envelope import Envelope
from fedcv.engine.link import Call
from fedcv.engine.message import TRAIN, Message

if TYPE_CHECKING:
    from fedcv.deploy.remote import RemoteLink


class AsynchronousLink:
    """A ``Link`` with ``Arrivals``. A site does one thing at a time, so any other exchange waits until it has trained.

    Nothing of this outlives the server. After a restart, the clients that were under way begin again.

    Args:
        owners: By site id, the name of its machine.
    """

    def __init__(self, remote: "RemoteLink", dispatcher: Dispatcher, owners: list[str]) -> None:
        self._remote, self._dispatcher, self._owners = remote, dispatcher, owners
        self._requests: dict[str, Envelope] = {}
        self._finished: list[list[int]] = []
        self._introduced: set[str] = set()
        self._starting = False
        dispatcher.working.clear()
        dispatcher.finished.clear()

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        self._starting = call.exchange == TRAIN
        if not self._starting:
            yield from self._remote.deliver(call, (pair for pair in messages if self._is_free(self._owners[pair[0]])))
            return
        _, requests = self._remote.requests(call, messages)
        idle = {"jobs": [], "call": ["introduction", call.round]}
        self._introduced.update(self._remote.ask({s: requests[s] | idle for s in requests.keys() - self._introduced}))
        requests = {site: request for site, request in requests.items() if site not in self._dispatcher.late}
        self._dispatcher.start(requests)
        self._requests |= requests
        yield from ((client_id, {}) for request in requests.values() for client_id in _clients(request))

    def settle(self, site_id: int, accepted: bool) -> None:
        """A client that has only begun has contributed nothing yet."""
        if not self._starting:
            self._remote.settle(site_id, accepted)

    def under_way(self) -> Set[int]:
        return {i for clients in (*self._finished, *map(_clients, self._requests.values())) for i in clients}

    def next_finished(self) -> list[int]:
        self._wait(lambda: bool(self._finished))
        return self._finished.pop(0) if self._finished else []

    def wait_for_all(self) -> None:
        self._wait(lambda: False)

    def free_to_score(self, sites: list[Site]) -> list[Site]:
        """The sites, without the groups that one which is still training belongs to. So no score lacks a part."""
        busy = [owner in self._dispatcher.working for owner in self._owners]
        lacking = {group for site, is_busy in zip(sites, busy, strict=True) if is_busy for group in site.groups}
        whole = [replace(site, groups=tuple(g for g in site.groups if g not in lacking)) for site in sites]
        return [
            replace(site, validate=None, test=None) if is_busy or (given.groups and not site.groups) else site
            for given, site, is_busy in zip(sites, whole, busy, strict=True)
        ]

    def _is_free(self, site: str) -> bool:
        self._wait(lambda: site not in self._requests)
        return site not in self._dispatcher.late

    def _wait(self, enough: Callable[[], bool]) -> None:
        """Take sites as they finish, until there are enough, or none is left."""
        while self._requests and not enough():
            site, answer = self._dispatcher.next_finished()
            request = self._requests.pop(site)
            if answer is not None and "replies" not in answer:  # it has been restarted, or it refuses
                answer = self._remote.ask({site: request}).get(site)
            call = Call(*request["call"])
            if clients := [i for i in _clients(request) if answer and self._remote.read(call, i, answer) is not None]:
                self._finished.append(clients)
                for client_id in clients:
                    self._remote.keep(client_id)


def _clients(request: Envelope) -> list[int]:
    return [job[0] for job in request["jobs"]]
