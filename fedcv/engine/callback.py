"""The hooks that an algorithm is written with."""

from collections.abc import Container, Iterable
from enum import IntEnum
from typing import Any, ClassVar

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.message import (
    Message,
    Tensors,
)
from fedcv.engine.query import Query
from fedcv.engine.server.interface import Server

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

    A subclass with hooks of its own must declare ``single_replies``, ``means``, ``any_device`` and ``covered`` again.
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

    stackable: bool = True
    """Whether clients may train as stacked tensors. They cannot if it gives them layers of different shapes."""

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

    def relative_work(self, server: Server, client_id: int) -> float:
        """For the simulated clock: how many times as long a client trains with this callback as without."""
        return 1.0

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        """Read one accepted training reply. Replies come in the order of client ids."""

    def on_server_update(self, server: Server, update: Tensors) -> None:
        """Edit the step that the global parameters will take. It starts as the aggregator's change."""

    def on_round_end(self, server: Server) -> None:
        """The global model has taken its step."""

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        """Replace entries of the model that is about to be exported, or scored by sites that do not train.

        A callback that withholds tensors for the whole run should fill them in here.
        """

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


def having(hook: str, callbacks: Iterable[Callback]) -> list[Callback]:
    """The callbacks that do something in a hook. Work that only they would see can be skipped without them."""

    def listens(callback: Callback) -> bool:
        function = getattr(getattr(callback, hook), "__func__", None)
        if function is getattr(Callback, hook):
            return False
        speaker = next(cls for cls in type(callback).__mro__ if "idle_hooks" in vars(cls))
        return not (function is vars(speaker).get(hook) and hook in speaker.idle_hooks(callback))  # type: ignore[attr-defined]

    return list(filter(listens, callbacks))
