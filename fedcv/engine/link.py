"""How the server reaches the sites, wherever they run. A site's turn is a pure job."""

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple, Protocol

from fedcv.engine.message import Message, Tensors, bytes_by_kind
from fedcv.storage import vault

COLLECT = "collect"
"""In asynchronous training, the exchange in which clients hand over the replies that they have kept."""


class Call(NamedTuple):
    """The envelope of a message."""

    exchange: str
    round: int


class CallForSums(Call):
    """A call to train, of whose replies the server needs only totals. Real sites get it as a plain ``Call``.

    Attributes:
        weights: What each client counts in the means.
        plain: Whether the plain sum is wanted too.
    """

    weights: dict[int, float]
    plain: bool

    @classmethod
    def of(cls, call: Call, weights: dict[int, float], plain: bool) -> "CallForSums":
        made = cls(*call)
        made.weights, made.plain = weights, plain
        return made


class Sum(NamedTuple):
    """The finite replies of clients that trained as one stack, added up there. It stands in for each one's reply.

    Attributes:
        clients: Their ids, in order. ``weight`` is what they count together.
        sizes: The bytes of one client's reply, by kind.
    """

    clients: list[int]
    weight: float
    sizes: dict[str, int]
    weighted: Message
    plain: Message
    scores: Tensors


def reply_sizes(reply: Message | Sum) -> dict[str, int]:
    return reply.sizes if isinstance(reply, Sum) else bytes_by_kind(reply)


class Job(NamedTuple):
    """All that a site's turn depends on, besides the call and its data. None of it is changed."""

    site_id: int
    message: Message
    state: Message


class Outcome(NamedTuple):
    reply: Message
    changes: Message
    """The groups of the client's state that change if the reply is accepted, and the vault's, which always do."""

    @property
    def changes_state(self) -> bool:
        return any(group not in vault.GROUPS for group in self.changes)

    def state_after(self, job: Job) -> Message:
        return {group: held for group, held in (job.state | self.changes).items() if held and group not in vault.GROUPS}


class Link(Protocol):
    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        """Yield the sites' replies in the order of their messages. A site that does not answer is left out."""

    def settle(self, site_id: int, accepted: bool) -> None:
        """Make the state behind a site's last reply count, or drop it."""


class Arrivals(Protocol):
    """What asynchronous training needs of a link besides. There, the reply to training says only that it has begun."""

    def under_way(self) -> Set[int]:
        """The clients that have begun, and have neither been lost nor been given by ``next_finished``."""

    def next_finished(self) -> list[int]:
        """Wait for the next site to finish, and return its clients; or none, if no site is left to wait for."""
