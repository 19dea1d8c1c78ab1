"""The callbacks that take a part of the engine's work over, and putting a run's callbacks in order."""

from collections.abc import Container, Iterable
from itertools import permutations
from typing import ClassVar, Protocol

from torch import Tensor

from fedcv.engine.callback import SERVER_HOOKS, Callback, having
from fedcv.engine.client.interface import Client
from fedcv.engine.link import COLLECT
from fedcv.engine.message import (
    BUFFERS,
    JOIN,
    MASK,
    SCORES,
    SCORING,
    TRAIN,
    UPDATE,
    WEIGHTS,
    Message,
    Tensors,
    from_wire,
    to_wire,
)
from fedcv.engine.query import QUERY, Query, Sums
from fedcv.engine.server.interface import Server
from fedcv.engine.totals import Tally
from fedcv.errors import FedCVError, require

_OWN_KINDS = (WEIGHTS, BUFFERS, UPDATE, MASK, SCORES, QUERY, JOIN, TRAIN, COLLECT, *SCORING)


class Aggregator(Callback):
    """The rule that makes one change of the global model from the clients' changes. A run has one.

    It comes before every ``on_server_update``, and so before any server optimiser.
    """

    means: ClassVar[tuple[str, ...] | None] = (UPDATE, BUFFERS)

    def aggregate(self, server: Server) -> Tensors:
        """The change of each parameter and buffer that was uploaded. One that is left out stays as it is.

        A reply has its parameters' changes under ``"update"``, and its buffers' under ``"buffers"``. The default is
        their mean, weighted by samples.
        """
        return server.mean(UPDATE) | server.mean(BUFFERS)


class Summation(Callback):
    """Adds up replies in the server's place, so that it sees only totals. A run has one.

    Its client half hides each reply in ``on_send``, and ``add_up`` recovers what ``server.sum`` and ``mean`` give.

    Attributes:
        revealed: The kinds that travel as they are.
        shares_noise: Whether differential privacy may rely on it, so that each client adds only a share of the noise.
    """

    revealed: Container[str] = ()
    shares_noise = True

    def add_up(self, server: Server, tally: Tally) -> tuple[Message, Message]:
        """Server half: run the exchange, and return the sums and the weighted means that it asks for, in FP64."""
        raise NotImplementedError

    def fewest(self, asked: int) -> int:
        """The fewest replies that a total can hold, when so many clients are asked."""
        return 1

    def hidden_among(self, client: Client, kind: str) -> int:
        """Client half: the fewest replies in any total that shows this one's kind."""
        return 1

    def hidden_in_query(self, server: Server, asked: list[int]) -> float:
        """Server half: the harmonic mean of ``hidden_among`` over the replies to a query."""
        return self.fewest(len(asked))

    def unseal(self, client: Client, sealed: Tensor) -> Tensor:
        """Client half: the integers of a ``sealed`` total that it has just added to, which the server has passed on."""
        raise NotImplementedError


class Request(Protocol):
    """One attempt at a query. Its methods give ``None`` if a secure sum lacks a reply, and the engine tries again.

    Attributes:
        clients: Whom it goes to.
        share: The share of the privacy budget that it may cost.
        missing: The clients that did not answer.
    """

    query: Query
    clients: list[int]
    share: float
    missing: set[int]

    def send(self, added: Message) -> Sums | None:
        """Send the query with these further kinds, and return its totals."""

    def send_sealed(self, kind: str, like: Tensors) -> Tensors | None:
        """Send it for integers of another kind, and return their total in a form that only the clients can read."""


class Guard(Callback):
    """Limits what the totals of queries give away, with noise or with a minimum count. The first in order does so."""

    adds_noise: ClassVar[bool] = False

    def can_ask(self, server: Server) -> bool:
        """Server half: whether queries can be answered in this round."""
        return True

    def ask(self, server: Server, request: Request) -> Sums | None:
        """Server half: send the request."""
        raise NotImplementedError

    def answer(self, client: Client, query: Query) -> None:
        """Client half: put its totals in the reply, under the query's kind."""
        raise NotImplementedError


class Codec(Callback):
    """A callback that also changes how messages travel. What it encodes is what is metered. A run has one.

    Four methods see every request and every reply, in training, scoring and the callbacks' exchanges. By default they
    hand the training message and the update to four narrower ones, and leave the rest as it is. A reply's
    ``"scores"`` must keep their names and shapes.
    """

    def encode_request(self, server: Server, exchange: str, site_id: int, message: Message) -> None:
        """Server half: replace kinds or tensors in the message to one site. The tensors themselves are shared."""
        if exchange == TRAIN:
            self.encode_message(server, site_id, message)

    def decode_request(self, client: Client, message: Message) -> None:
        """Client half: restore them."""
        if client.exchange == TRAIN:
            self.decode_message(client, message)

    def encode_reply(self, client: Client, reply: Message) -> None:
        """Client half: replace kinds in the whole reply. After training, it holds the result of ``encode_update``."""

    def decode_reply(self, server: Server, exchange: str, site_id: int, reply: Message) -> None:
        """Server half: restore them, or raise ``ValueError`` to drop the reply. It must change no state."""
        if exchange == TRAIN:
            reply[UPDATE] = self.decode_update(server, reply.get(UPDATE, {}))

    def encode_message(self, server: Server, client_id: int, message: Message) -> None:
        """Server half: replace kinds in the training message to one client."""

    def decode_message(self, client: Client, message: Message) -> None:
        """Client half: restore those kinds."""

    def encode_update(self, client: Client) -> Tensors:
        """Client half: return what travels for ``client.update``, and set that to what the server will decode."""
        encoded = to_wire(client.update, client.plan.wire)
        client.update = from_wire(encoded, client.model.device)
        return encoded

    def decode_update(self, server: Server, encoded: Tensors) -> Tensors:
        """Server half: return the update, or raise ``ValueError`` to drop the reply. It must change no state."""
        return encoded

    def update_bytes(self, parameter: Tensor) -> int | None:
        """What one parameter's update takes once it is encoded, for budgets. ``None`` stands for the wire's size."""
        return None


_ONE_EACH = (Codec, Aggregator, Summation)


def arrange(callbacks: Iterable[Callback]) -> list[Callback]:
    """Put callbacks in running order, refusing those that cannot run together."""
    callbacks = list(callbacks)
    for callback in callbacks:
        require(
            isinstance(callback, Callback),
            f"trainer.callbacks: {callback!r} is not an instance of fedcv.Callback. Lightning's own callbacks are "
            "not supported; checkpoints, early stopping and the progress bar are options of the trainer.",
        )
    for one, other in permutations(callbacks, 2):
        names = type(one).__name__, type(other).__name__
        require(type(one) is not type(other), f"trainer.callbacks lists {names[0]} twice.")
        shared = [c.__name__.lower() for c in _ONE_EACH if isinstance(one, c) and isinstance(other, c)]
        if reason := one.conflict(other) or (shared and f"a run has one {shared[0]}"):
            raise FedCVError(f"{names[0]} cannot be combined with {names[1]}: {reason}.")
    sources = [type(callback).__name__ for callback in having("step_gradients", callbacks)]
    require(len(sources) < 2, f"Only one callback can give a step's gradients, and {' and '.join(sources)} do.")
    return sorted(callbacks, key=lambda callback: callback.order)


def find_codec(callbacks: Iterable[Callback]) -> Codec | None:
    return next((callback for callback in callbacks if isinstance(callback, Codec)), None)


def find_aggregator(callbacks: Iterable[Callback]) -> Aggregator | None:
    return next((callback for callback in callbacks if isinstance(callback, Aggregator)), None)


def find_summation(callbacks: Iterable[Callback]) -> Summation | None:
    return next((callback for callback in callbacks if isinstance(callback, Summation)), None)


def find_guard(callbacks: Iterable[Callback]) -> Guard | None:
    return next((callback for callback in callbacks if isinstance(callback, Guard)), None)


def find_queries(callbacks: Iterable[Callback]) -> dict[str, type[Query]]:
    """The run's queries, by kind."""
    known: dict[str, type[Query]] = {}
    for query in (query for callback in callbacks for query in callback.queries):
        require(
            known.setdefault(query.kind, query) is query and query.kind not in _OWN_KINDS,
            f"The name of the query {query.__name__} is taken in this run. Rename it.",
        )
    return known


def needs_cpu(callback: Callback) -> bool:
    """Whether it has a server half that may have been written for CPU tensors."""
    serves = isinstance(callback, Codec | Aggregator) or any(having(hook, [callback]) for hook in SERVER_HOOKS)
    return serves and not callback.any_device
