"""The clients' side of every exchange: one resident module, with each client's state swapped through it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from torchmetrics import Metric

from fedcv.engine.callback import Callback, find_codec
from fedcv.engine.client import Client
from fedcv.engine.local import LocalLoop
from fedcv.engine.message import (
    BUFFERS,
    JOIN,
    MASK,
    ROSTER,
    SCORES,
    SCORING,
    TRAIN,
    UPDATE,
    WEIGHTS,
    Message,
    Tensors,
    from_wire,
    to_wire,
    unpack_mask,
)
from fedcv.engine.plan import Plan
from fedcv.engine.seeds import reseed
from fedcv.engine.sites import Site
from fedcv.engine.store import StateStore
from fedcv.engine.weights import buffer_change, model_tensors

# For a tensor that it did not upload, a client keeps its own value, and the global value that this grew from.
_OWN, _BASE = "_own", "_base"


@dataclass(frozen=True)
class Call:
    """The envelope of a message."""

    exchange: str
    round: int


class Link(Protocol):
    """How the server reaches the sites."""

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        """Yield the sites' replies in the order of their messages. A site that does not answer is left out."""

    def settle(self, site_id: int, accepted: bool) -> None:
        """Make the state behind a site's last reply count, or drop it."""


class Worker:
    """A ``Link`` to sites in this process. It owns its model and callbacks, and shares neither with the server."""

    def __init__(
        self,
        fabric: Fabric,
        model: LightningModule,
        data: LightningDataModule | None,
        sites: list[Site],
        callbacks: list[Callback],
        plan: Plan,
        store: StateStore,
    ) -> None:
        self._initial = to_wire(model_tensors(model), None)
        self._model = model
        fabric.to_device(model)
        self._sites, self._callbacks, self._plan, self._store = sites, callbacks, plan, store
        self._codec = find_codec(callbacks)
        self._parameters = dict(model.named_parameters())
        # By owner and name, because a module may replace a buffer instead of writing into it.
        self._slots = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in self._initial
        }
        self._staged: dict[int, Message] = {}
        self._modes = [(module, module.training) for module in model.modules()]
        self._transient = [
            (module, name, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in module._non_persistent_buffers_set and not isinstance(module, Metric)
        ]
        self._loop = LocalLoop(fabric, model, data, callbacks, plan)
        for callback in callbacks:
            callback.setup(model)

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        for site_id, message in messages:
            yield site_id, self._visit(call, site_id, message)

    def settle(self, site_id: int, accepted: bool) -> None:
        staged = self._staged.pop(site_id, None)
        if accepted and staged is not None:
            self._store.put(site_id, staged)

    def _tensors(self) -> Tensors:
        return {name: getattr(owner, attribute) for name, (owner, attribute) in self._slots.items()}

    def _visit(self, call: Call, site_id: int, message: Message) -> Message:
        site, device = self._sites[site_id], self._model.device
        if call.exchange == JOIN:
            return {ROSTER: {"samples": torch.tensor(site.samples)}}
        reseed(self._plan.seed, call.round, call.exchange, site_id, device=device)
        state = {
            group: {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
            for group, tensors in self._store.get(site_id).items()
        }
        client = Client(site_id, call.round, call.exchange, site, self._model, self._plan, defaultdict(dict, state))
        self._receive(client, dict(message))
        if call.exchange in SCORING:
            for callback in self._callbacks:
                callback.on_score_start(client)
            return {SCORES: self._loop.score(client)}
        if call.exchange == TRAIN:
            self._train(client)
        else:
            for callback in self._callbacks:
                callback.on_request(client)
        self._staged[site_id] = {group: to_wire(tensors, None) for group, tensors in client.state.items() if tensors}
        return client.reply

    @torch.no_grad()
    def _receive(self, client: Client, message: Message) -> None:
        """Load the model, so that nothing of the client before is left in it."""
        if self._codec is not None and client.exchange == TRAIN:
            self._codec.decode_message(client, message)
        client.received = {kind: from_wire(tensors, self._model.device) for kind, tensors in message.items()}
        arrived = {**client.received.get(WEIGHTS, {}), **client.received.get(BUFFERS, {})}
        client.global_weights = {**from_wire(client.state[_BASE], self._model.device), **arrived}
        values = {**self._initial, **client.state[_OWN], **arrived}
        for name, tensor in self._tensors().items():
            tensor.copy_(values[name])
        for module, name, buffer in self._transient:
            setattr(module, name, buffer.clone())
        for module, training in self._modes:
            module.training = training

    def _train(self, client: Client) -> None:
        masks = {name: unpack_mask(self._initial, bits.cpu()) for name, bits in client.received.get(MASK, {}).items()}
        shared = masks.get("upload", list(self._initial))
        client.parameters = {name: self._parameters[name] for name in shared if name in self._parameters}
        for callback in self._callbacks:
            callback.on_train_start(client)
        client.reply[SCORES] = self._loop.train(client)

        with torch.no_grad():
            tensors, base = self._tensors(), client.global_weights
            client.update = {name: parameter - base[name] for name, parameter in client.parameters.items()}
            changes = {n: buffer_change(tensors[n], base[n]) for n in shared if n not in self._parameters}
            client.send(BUFFERS, changes, exact=True)
        for callback in self._callbacks:
            callback.on_train_end(client)
        if self._codec is None:
            client.update = client.send(UPDATE, client.update)
        else:
            client.reply[UPDATE] = to_wire(self._codec.encode_update(client), None)
        for callback in self._callbacks:
            callback.on_update_sent(client)

        kept = set(masks["keep"]) if "keep" in masks else tensors.keys() - shared
        client.state[_OWN] = {name: tensor for name, tensor in tensors.items() if name in kept}
        client.state[_BASE] = {
            name: base[name].to(self._plan.wire) if name in self._parameters else base[name]
            for name in client.state[_OWN]
            if name in base
        }
