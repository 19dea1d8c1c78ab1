"""The hooks that an algorithm is written with."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import permutations
from typing import TYPE_CHECKING, Any, ClassVar

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.engine.message import Message, Tensors
from fedcv.errors import FedCVError, require

if TYPE_CHECKING:
    from fedcv.engine.client import Client
    from fedcv.engine.server import Server


class Callback:
    """A federated algorithm: a server half and a client half, joined only by messages.

    The clients' hooks run on a copy of the callback, so neither half sees what the other stores on ``self``.
    One copy serves many clients: keep a client's values in ``client.state`` or ``client.scratch``.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    """The server half's attributes that checkpoints hold: tensors, JSON values, and lists or dicts of them."""

    terms: ClassVar[tuple[str, ...]] = ()
    """The names of the loss terms that it adds."""

    provides: ClassVar[tuple[str, ...]] = ()
    """What it supplies to a module or another callback that lists it in ``needs``."""

    needs: ClassVar[tuple[str, ...]] = ()
    """What another callback must provide. A ``ClientModule`` has this attribute too."""

    order: ClassVar[int] = 0
    """Hooks run from low order to high, and then as listed.

    Below −10 is for choosing what is shared, −10 for reading raw gradients, and 10 for server optimisers.
    """

    def setup(self, model: LightningModule) -> None:
        """Both halves, before a run: inspect the model, refuse an unsuitable one, and reset all state."""

    def conflict(self, other: Callback) -> str | None:
        """The reason why this callback cannot run beside ``other``, if there is one."""
        return None

    # The server half

    def on_round_start(self, server: Server) -> None:
        """Call ``server.send``, ``expect``, ``withhold`` and ``assign``, or run a ``server.exchange`` first."""

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        """Read one accepted training reply. Replies come in the order of client ids."""

    def on_server_update(self, server: Server, update: Tensors) -> None:
        """Edit the step that the global parameters will take. It starts as the clients' weighted mean change."""

    def on_round_end(self, server: Server) -> None:
        """The global model has taken its step."""

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        """Replace entries of the model that is about to be exported, or scored by sites that do not train."""

    # The client half

    def on_train_start(self, client: Client) -> None:
        """The model holds this client's starting weights."""

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        """Named terms to add to this batch's loss."""
        return {}

    def on_gradients(self, client: Client) -> None:
        """Edit gradients, once an optimiser step: after accumulation, before clipping. Autograd is off."""

    def on_train_end(self, client: Client) -> None:
        """Edit ``client.update``, call ``client.send``, and write ``client.state``."""

    def on_update_sent(self, client: Client) -> None:
        """``client.update`` is now what the server will read, after rounding or quantisation."""

    def on_request(self, client: Client) -> None:
        """Answer the ``server.exchange`` named ``client.exchange``, with ``client.send``."""

    def on_score_start(self, client: Client) -> None:
        """The model holds the weights that a site is about to score. Nothing written to ``client.state`` is kept."""

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, state[name])


class Codec(Callback):
    """A callback that also changes how training messages travel. What it encodes is what is metered."""

    def encode_message(self, server: Server, client_id: int, message: Message) -> None:
        """Server half: replace kinds in the message to one client."""

    def decode_message(self, client: Client, message: Message) -> None:
        """Client half: restore those kinds."""

    def encode_update(self, client: Client) -> Tensors:
        """Client half: return what travels for ``client.update``, and set that to what the server will decode."""
        raise NotImplementedError

    def decode_update(self, server: Server, encoded: Tensors) -> Tensors:
        """Server half: return the update, or raise ``ValueError`` to drop the reply. It must change no state."""
        raise NotImplementedError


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
        both_codecs = isinstance(one, Codec) and isinstance(other, Codec)
        if reason := "a run has one codec" if both_codecs else one.conflict(other):
            raise FedCVError(f"{names[0]} cannot be combined with {names[1]}: {reason}.")
    return sorted(callbacks, key=lambda callback: callback.order)


def having(hook: str, callbacks: Iterable[Callback]) -> list[Callback]:
    """The callbacks that do something in a hook. Work that only they would see can be skipped without them."""
    return [one for one in callbacks if getattr(getattr(one, hook), "__func__", None) is not getattr(Callback, hook)]


def find_codec(callbacks: Iterable[Callback]) -> Codec | None:
    return next((callback for callback in callbacks if isinstance(callback, Codec)), None)
