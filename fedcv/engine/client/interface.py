"""What a callback's client half sees."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fedcv.data.sites import Site
from fedcv.engine.client.state import Draft
from fedcv.engine.message import VARIANT, Message, Tensors, from_wire, to_wire
from fedcv.engine.plan import Phase, Plan
from fedcv.engine.query import Query, Weighting
from fedcv.storage.client_states import PERSONAL, RESULTS
from fedcv.storage.vault import LEDGER, SECRETS

GradientEdit = Callable[[Tensors, Tensors], None]
"""Given the trainable parameters and their gradients, by name, it changes the gradients in place."""


class Identity(Protocol):
    """A real site's key, and its knowledge of the other sites' keys."""

    def sign(self, content: bytes) -> bytes:
        """A proof of at most 128 bytes, which holds only in this run."""

    def verify(self, proof: bytes, content: bytes) -> bytes | None:
        """Which site has signed the content, as a tag, or ``None`` if none has. The proof may be padded with zeros."""


class Loop(Protocol):
    """What the interface needs of the loop behind it."""

    identity: Identity | None
    callbacks: list[Any]
    entropy: Callable[["Client", int], bytes]

    def autocast(self) -> AbstractContextManager: ...

    def clipped_gradients(self, client: "Client", rows: list[int], limit: float) -> Tensors: ...

    def loader(self, client: "Client") -> Any: ...

    def log(self, name: str, value: Tensor | float) -> None: ...

    def secret_generator(self, client: "Client") -> torch.Generator: ...

    def recompute_gradients(self, client: "Client", weights: Mapping[str, Tensor]) -> Tensors: ...

    def train_copy(
        self,
        client: "Client",
        weights: Mapping[str, Tensor],
        epochs: int | None,
        edit: GradientEdit | None,
        lr_scale: float | None,
    ) -> Tensors: ...


@dataclass
class Client:
    """One client during one exchange. Its tensors are on the model's device.

    Attributes:
        id: The site's place in the list of sites.
        round: The round, from 1.
        exchange: The name of the exchange.
        site: Its data.
        model: The resident module, loaded with this client's weights.
        state: Groups of named tensors that it keeps between rounds; a new group starts empty. Changes count only
            if the server accepts the reply.
        received: What the server sent, by kind.
        global_weights: The global values that it holds. Tensors that are never shared are absent.
        start_weights: The values that its model was loaded with, its own among them. They must not be changed.
        frozen: The names of the parameters that need no gradient. They do not travel, and no callback changes them.
        parameters: The live parameters that it will upload this round.
        update: After training, each of those parameters less its global value.
        steps: The optimiser steps that it has taken this round.
        batch: The batch of the current optimiser step. If gradients are accumulated, it is the latest.
        outputs: What ``training_step`` returned for the current batch, as a dict.
        scratch: Anything that a callback needs until this exchange ends.
        query: The query that it is answering, if any.
        weighting: Under a minimum count, by the name of a query's total, what counts in it. Otherwise it is empty.
        samples_behind: Under a minimum count, the fewest samples of all sites behind a row that this reply adds to.
    """

    id: int
    round: int
    exchange: str
    site: Site
    model: LightningModule
    plan: Plan
    state: MutableMapping[str, Tensors]
    received: Message = field(default_factory=dict)
    global_weights: Tensors = field(default_factory=dict)
    start_weights: Tensors = field(default_factory=dict)
    parameters: Tensors = field(default_factory=dict)
    update: Tensors = field(default_factory=dict)
    steps: int = 0
    outputs: dict[str, Any] = field(default_factory=dict)
    scratch: dict[str, Any] = field(default_factory=dict)
    reply: Message = field(default_factory=dict)
    frozen: Set[str] = frozenset()
    batch: Any = None
    query: Query | None = None
    weighting: dict[str, Weighting] = field(default_factory=dict)
    samples_behind: int | None = None
    _loop: Loop = field(default=None, repr=False)  # type: ignore[assignment]

    @property
    def phase(self) -> Phase:
        return self.plan.locate(self.round)[0]

    def send(self, kind: str, tensors: Mapping[str, Tensor], exact: bool = False) -> Tensors:
        """Add tensors to the reply, and return them as the server will read them.

        Floats are rounded to the wire's type unless ``exact``. The server must ``expect`` them. State that must agree
        with the server's, as a control variate must, should be updated from the result.
        """
        sent = to_wire(tensors, None if exact else self.plan.wire)
        self.reply.setdefault(kind, {}).update(sent)
        return from_wire(sent, self.model.device)

    def autocast(self) -> AbstractContextManager:
        """The run's precision, for a callback that runs the model outside a step."""
        return self._loop.autocast()

    def read_state(self, group: str) -> Tensors:
        """A group of ``state``, to read and not to change. That spares a large one being copied and stored again."""
        return self.state.peek(group) if isinstance(self.state, Draft) else self.state.get(group, {})

    @property
    def personal(self) -> Tensors:
        """A model that it keeps for itself, or a part of one. It is scored with this, and ``load_model`` can select it.

        It is a group of ``state``, so it starts empty, and never travels.
        """
        return self.state[PERSONAL]

    @personal.setter
    def personal(self, tensors: Mapping[str, Tensor]) -> None:
        self.state[PERSONAL] = {name: tensor for name, tensor in tensors.items() if name not in self.frozen}

    @property
    def results(self) -> Tensors:
        """A group of ``state`` for answers about its own samples. After the run, the site's data module is given it."""
        return self.state[RESULTS]

    @property
    def variant(self) -> str:
        """In ``on_score_start``: which of the callbacks' ``variants`` is being scored. Empty for the usual scores."""
        return next(iter(self.received.get(VARIANT, ())), "")

    def log(self, name: str, value: Tensor | float) -> None:
        """Add a number to the round's metrics, where it is averaged over calls and clients as a module's logs are.

        Its column is ``train/name``, or has the exchange's name in place of ``train``. It travels with the reply.
        """
        self._loop.log(name, value)

    @cached_property
    def secret_generator(self) -> torch.Generator:
        """A CPU generator for this turn, filled from the operating system's entropy.

        The server, which knows the run's seed, cannot reproduce its draws. Nor can a second run.
        """
        return self._loop.secret_generator(self)

    def secret_bytes(self, count: int) -> bytes:
        """Bytes from the operating system's cryptographic generator."""
        return self._loop.entropy(self, count)

    @property
    def secrets(self) -> Tensors:
        """Tensors that it keeps between exchanges, in memory only, whether or not its reply is accepted."""
        return self.state[SECRETS]

    @property
    def ledger(self) -> Tensors:
        """A few FP64 tensors that are on the site's disk before a reply leaves. No fault or resume turns them back."""
        return self.state[LEDGER]

    @property
    def identity(self) -> Identity | None:
        """A real site's means to sign for the other sites, and to check their signatures. None in a simulation."""
        return self._loop.identity

    @property
    def callbacks(self) -> list[Any]:
        """The client halves of the run's callbacks, in running order."""
        return self._loop.callbacks

    def clipped_gradients(self, rows: Iterable[int], limit: float) -> Tensors:
        """The sum of some training samples' gradients, each as from a pass of its own, and at most ``limit`` long.

        ``rows`` are places in the data set of the site's DataLoader. The loss includes the callbacks' terms, and a
        pass that fails, or whose gradient is not finite, counts as zero. No pass leaves a trace, even for the next.
        """
        return self._loop.clipped_gradients(self, list(rows), limit)

    def recompute_gradients(self, weights: Mapping[str, Tensor] | None = None) -> Tensors:
        """In ``on_gradients``: the gradients of this step's loss, with ``weights`` in place of the model's own.

        It sees the same batches and the same random draws, and includes the callbacks' loss terms. It leaves no trace:
        weights, gradients, buffers, logs, metrics, ``state``, ``scratch`` and the generators stay as they are.
        """
        return self._loop.recompute_gradients(self, weights or {})

    def train_copy(
        self,
        weights: Mapping[str, Tensor] | None = None,
        epochs: int | None = 1,
        edit_gradients: GradientEdit | None = None,
        lr_scale: float | None = None,
    ) -> Tensors:
        """Train other weights on this site's data, and return all of them. Like the above, it leaves no trace.

        Args:
            weights: Where to start. The model's own stand in for any that are missing.
            epochs: Passes over the data, with a new optimiser and no callbacks. ``None`` is this round's local work.
            edit_gradients: Called before each step with the parameters and their gradients, to edit those in place.
            lr_scale: A constant multiple of the run's starting learning rate, in place of this round's schedule.
        """
        return self._loop.train_copy(self, weights or {}, epochs, edit_gradients, lr_scale)

    def batches(self) -> Iterator[Any]:
        """One pass over the site's training batches, on the model's device."""
        for batch in (self._loop.loader(self) if self._loop else self.site.train) or ():
            yield move_data_to_device(batch, self.model.device)

    def gradients(self) -> Tensors:
        """The gradients of ``parameters``, dense, to edit in place. Frozen ones are absent; unused ones get zeros."""
        return dense_gradients(self.parameters)

    def embed(self, batch: Any, weights: Mapping[str, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The batch's embeddings [B, d] and labels [B], from the model's ``embed``.

        With ``weights``, they come from a frozen model in eval mode that has those in place of its own.
        """
        if weights is None:
            if "embedding" not in self.outputs or "labels" not in self.outputs:
                self.outputs["embedding"], self.outputs["labels"] = self.model.embed(batch)  # type: ignore[operator]
            return self.outputs["embedding"], self.outputs["labels"]
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                swapped = {f"model.{name}": tensor for name, tensor in weights.items()}
                return torch.func.functional_call(_Embedder(self.model), swapped, (batch,))
        finally:
            for module, training in modes:
                module.training = training


def dense_gradients(parameters: Mapping[str, Tensor]) -> Tensors:
    gradients = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients[name] = parameter.grad
    return gradients


class _Embedder(nn.Module):
    """Makes ``embed`` the forward pass, which is the only method that ``functional_call`` can run."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        return self.model.embed(batch)
