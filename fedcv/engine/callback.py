"""The hooks that an algorithm is written with."""

from collections.abc import Container, Iterable
from enum import IntEnum
from itertools import permutations
from typing import Any, ClassVar, Protocol

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.engine.client.interface import Client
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

SERVER_HOOKS = (
    *("on_eligibility", "on_sample", "on_round_start", "on_reply", "on_server_update", "on_round_end"),
    "on_global_model",
)
TRAINING_HOOKS = (
    "on_train_start",
    "loss_terms",
    "step_gradients",
    "on_gradients",
    "on_train_end",
    "on_update_sent",
    "on_send",
)
CLIENT_HOOKS = (*TRAINING_HOOKS, "on_request", "on_score_start")
_OWN_KINDS = (WEIGHTS, BUFFERS, UPDATE, MASK, SCORES, QUERY, JOIN, TRAIN, *SCORING)
_CLAIMED_HOOKS = (
    *(*SERVER_HOOKS, "setup", "aggregate"),
    *("encode_request", "decode_reply", "encode_message", "decode_message", "encode_update", "decode_update"),
)


class Stage(IntEnum):
    """Values for ``Callback.order``. Any integer between them will do too."""

    SITES = -30
    """Learning which client holds what."""
    LOCAL_TENSORS = -20
    """Choosing what never leaves a client."""
    SHARED_TENSORS = -15
    """Choosing what is uploaded this round."""
    GRADIENT = -12
    """Replacing the gradient, as SAM does."""
    RAW_GRADIENTS = -10
    """Reading the gradient before others add to it."""
    DEFAULT = 0
    SERVER_OPTIMIZER = 10
    """Turning the aggregated change into the global model's step."""
    FINAL_MODEL = 20
    """Working on the model that the others have left."""


class Callback:
    """A federated algorithm: a server half and a client half, joined only by messages.

    The clients' hooks run on a copy of the callback, so neither half sees what the other stores on ``self``.
    One copy serves many clients: keep a client's values in ``client.state`` or ``client.scratch``.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    """The server half's attributes that checkpoints hold: tensors, JSON values, and lists or dicts of them."""

    fixed: ClassVar[tuple[str, ...]] = ()
    """The attributes that its state depends on. A resume with other values is refused."""

    queries: ClassVar[tuple[type[Query], ...]] = ()
    """The queries that it asks. A site answers no others."""

    terms: ClassVar[tuple[str, ...]] = ()
    """The names of the loss terms that it adds."""

    provides: ClassVar[tuple[str, ...]] = ()
    """What it supplies to a module or another callback that lists it in ``needs``."""

    needs: ClassVar[tuple[str, ...]] = ()
    """What another callback must provide. A ``ClientModule`` has this attribute too."""

    discloses: ClassVar[str] = ""
    """What it sends that may describe single samples, in words. Real sites run it only if they allow samples."""

    variants: tuple[str, ...] = ()
    """Further scorings of the clients after the last round, whose scores start with these names.

    Each starts from the global model, not from a client's own. ``on_score_start`` may change it, by ``client.variant``.
    """

    order: ClassVar[int] = Stage.DEFAULT
    """Hooks run from low order to high, and then as listed."""

    single_replies: ClassVar[tuple[str, ...] | None] = None
    """The kinds that it reads from one client's reply. It sees no others, and the server keeps only their totals.

    ``()`` says that ``server.sum`` and ``server.mean`` are enough. ``None`` says nothing, and shows it every kind.
    """

    means: ClassVar[tuple[str, ...] | None] = None
    """Of the kinds that it expects, those whose weighted ``server.mean`` it takes. Of the others it takes the sum.

    A secure sum then reveals only that total. ``None`` says nothing, so both travel, and both are revealed.
    """

    any_device: ClassVar[bool] = False
    """Whether its server half works on ``server.device``. If one callback does not, the server stays on the CPU."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """What a class says of its hooks does not hold for a subclass with hooks of its own."""
        super().__init_subclass__(**kwargs)
        if any(name in _CLAIMED_HOOKS for name in vars(cls)):
            for claim in {"single_replies", "means", "any_device"} - vars(cls).keys():
                setattr(cls, claim, getattr(Callback, claim))
        if any(name in CLIENT_HOOKS for name in vars(cls)) and "covered" not in vars(cls):
            cls.covered = Callback.covered  # type: ignore[method-assign]

    def adapt_model(self, model: LightningModule) -> None:
        """Before ``setup``: add, replace or freeze layers, in place. The module has its first weights by now.

        The server and every site do this to their own module, from the same seed.
        """

    def restore_model(self, model: LightningModule) -> None:
        """After a run: turn an adapted module, with the weights that it holds, back into one that its class builds.

        This is the form in which the run stores its model, and gives the user's module back.
        """

    def setup(self, model: LightningModule) -> None:
        """Both halves, before a run: inspect the model, refuse an unsuitable one, and reset all state."""

    def conflict(self, other: "Callback") -> str | None:
        """The reason why this callback cannot run beside ``other``, if there is one."""
        return None

    def covered(self, unit: str) -> tuple[str, ...] | None:
        """Declare that it keeps the differential privacy of a ``unit``, "sample" or "client", or return ``None``.

        The result names the kinds that it sends without noise of their own, because they depend on the data only
        through what is private already. For a sample, its hooks may read the data only in ``loss_terms``, and keep
        nothing of it.
        """
        return None

    def idle_hooks(self) -> Container[str]:
        """Hooks of this class that do nothing under its options. The engine spares their cost, but not a subclass's."""
        return ()

    # The server half

    def on_eligibility(self, server: Server) -> None:
        """Say who may not train this round, with ``server.exclude``. Clients are sampled among the rest."""

    def on_sample(self, server: Server) -> None:
        """Replace ``server.sampled``, which is a uniform draw from ``server.eligible``, or call ``set_local_work``."""

    def on_round_start(self, server: Server) -> None:
        """Call ``server.send``, ``expect``, ``withhold`` and ``assign``, or run a ``server.exchange`` first."""

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        """Read one accepted training reply. Replies come in the order of client ids."""

    def on_server_update(self, server: Server, update: Tensors) -> None:
        """Edit the step that the global parameters will take. It starts as the aggregator's change."""

    def on_round_end(self, server: Server) -> None:
        """The global model has taken its step."""

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        """Replace entries of the model that is about to be exported, or scored by sites that do not train."""

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        """Add JSON values to the finished run's summary. The command and the report show its ``remarks``."""

    # The client half

    def on_train_start(self, client: Client) -> None:
        """The model holds this client's starting weights."""

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        """Named terms to add to this batch's loss."""
        return {}

    def step_gradients(self, client: Client) -> Tensors:
        """Return an optimiser step's gradients, in place of a pass over a batch. No batch is then loaded."""
        raise NotImplementedError

    def on_gradients(self, client: Client) -> None:
        """Edit gradients, once an optimiser step: after accumulation, before clipping. Autograd is off."""

    def on_train_end(self, client: Client) -> None:
        """Edit ``client.update``, call ``client.send``, and write ``client.state``."""

    def on_update_sent(self, client: Client) -> None:
        """``client.update`` is now what the server will read, after rounding or quantisation."""

    def on_request(self, client: Client) -> None:
        """Answer the ``server.exchange`` named ``client.exchange``, with ``client.send``. It precedes a query too."""

    def on_score_start(self, client: Client) -> None:
        """The model holds the weights that a site is about to score. Nothing written to ``client.state`` is kept."""

    def on_send(self, client: Client, reply: Message) -> None:
        """Replace or remove kinds of the whole reply, in any exchange. Only a codec's ``encode_reply`` comes later."""

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, state[name])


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


def having(hook: str, callbacks: Iterable[Callback]) -> list[Callback]:
    """The callbacks that do something in a hook. Work that only they would see can be skipped without them."""

    def listens(callback: Callback) -> bool:
        function = getattr(getattr(callback, hook), "__func__", None)
        if function is getattr(Callback, hook):
            return False
        speaker = next(cls for cls in type(callback).__mro__ if "idle_hooks" in vars(cls))
        return not (function is vars(speaker).get(hook) and hook in speaker.idle_hooks(callback))  # type: ignore[attr-defined]

    return list(filter(listens, callbacks))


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
