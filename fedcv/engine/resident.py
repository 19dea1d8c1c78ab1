"""The one module that a process trains, with a client's weights swapped in before its turn and out after it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torchmetrics import Metric

from fedcv.engine.callback import Callback, find_codec, having
from fedcv.engine.client import Client
from fedcv.engine.message import (
    BUFFERS,
    MASK,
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
from fedcv.engine.sites import Site
from fedcv.engine.store import Draft
from fedcv.engine.weights import buffer_change, model_tensors

# For a tensor that it did not upload, a client keeps its own value, and the global value that this grew from.
_OWN, _BASE = "_own", "_base"


class Call(NamedTuple):
    """The envelope of a message."""

    exchange: str
    round: int


class Job(NamedTuple):
    """All that a site's turn depends on, besides the call and its data. None of it is changed."""

    site_id: int
    message: Message
    state: Message


class Outcome(NamedTuple):
    reply: Message
    changes: Message
    """The groups of the client's state that change if the reply is accepted."""

    def state_after(self, job: Job) -> Message:
        return {group: held for group, held in (job.state | self.changes).items() if held}


class Resident:
    """Holds the module and the callbacks' client halves. It shares neither with the server."""

    def __init__(
        self,
        model: LightningModule,
        device: torch.device,
        sites: Mapping[int, Site],
        callbacks: list[Callback],
        plan: Plan,
    ) -> None:
        self._initial = to_wire(model_tensors(model), None)
        self.model, self.sites, self.callbacks, self.plan = model.to(device), sites, callbacks, plan
        self.codec = find_codec(callbacks)
        self._reads_sent = bool(having("on_update_sent", callbacks))
        self._edits_update = bool(having("on_train_end", callbacks))
        self.parameters = dict(model.named_parameters())
        # By owner and name, because a module may replace a buffer instead of writing into it.
        self._buffers = {
            name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in self._initial
            if name not in self.parameters
        }
        self._modes = [(module, module.training) for module in model.modules()]
        self._transient = [
            (module, name, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in module._non_persistent_buffers_set and not isinstance(module, Metric)
        ]

    def tensors(self) -> Tensors:
        return self.parameters | {name: getattr(owner, key) for name, (owner, key) in self._buffers.items()}

    def meet(self, call: Call, job: Job) -> Client:
        """The client with its message read. The model is not loaded yet."""
        device, message = self.model.device, dict(job.message)
        site, state = self.sites[job.site_id], Draft(job.state, device)
        client = Client(job.site_id, call.round, call.exchange, site, self.model, self.plan, state)
        if self.codec is not None and call.exchange == TRAIN:
            self.codec.decode_message(client, message)
        client.received = {kind: from_wire(tensors, device) for kind, tensors in message.items()}
        arrived = {**client.received.get(WEIGHTS, {}), **client.received.get(BUFFERS, {})}
        base = {name: tensor for name, tensor in job.state.get(_BASE, {}).items() if name not in arrived}
        client.global_weights = {**from_wire(base, device), **arrived}
        if call.exchange == TRAIN:
            client.parameters = {n: self.parameters[n] for n in self._masked(client, "upload") if n in self.parameters}
        client.start_weights = {**self._initial, **job.state.get(_OWN, {}), **arrived}
        return client

    @torch.no_grad()
    def load(self, values: Tensors) -> None:
        """Leave nothing of the client before in the model."""
        tensors = self.tensors()
        torch._foreach_copy_(list(tensors.values()), [values[name] for name in tensors])
        self.reset()

    def reset(self) -> None:
        """Restore what no client keeps: the modes, and the buffers that are not persistent."""
        for module, name, buffer in self._transient:
            setattr(module, name, buffer.clone())
        for module, training in self._modes:
            if module.training != training:
                module.training = training

    def conclude(self, client: Client) -> None:
        """After training: form the reply, and keep what was not uploaded."""
        shared = self._masked(client, "upload")
        with torch.no_grad():
            tensors, base = self.tensors(), client.global_weights
            client.update = {name: parameter - base[name] for name, parameter in client.parameters.items()}
            changes = {n: buffer_change(tensors[n], base[n]) for n in shared if n not in self.parameters}
            client.send(BUFFERS, changes, exact=True)
        for callback in self.callbacks:
            callback.on_train_end(client)
        if self.codec is not None:
            client.reply[UPDATE] = to_wire(self.codec.encode_update(client), None)
        elif self._reads_sent:
            client.update = client.send(UPDATE, client.update)
        else:
            client.reply[UPDATE] = to_wire(client.update, self.plan.wire, copy=self._edits_update)
        for callback in self.callbacks:
            callback.on_update_sent(client)

        kept = set(self._masked(client, "keep")) if "keep" in client.received.get(MASK, {}) else tensors.keys() - shared
        client.state[_OWN] = {name: tensor for name, tensor in tensors.items() if name in kept}
        client.state[_BASE] = {
            name: base[name].to(self.plan.wire) if name in self.parameters else base[name]
            for name in client.state[_OWN]
            if name in base
        }

    def outcome(self, client: Client) -> Outcome:
        assert isinstance(client.state, Draft)
        return Outcome(client.reply, client.state.changes())

    def _masked(self, client: Client, mask: str) -> list[str]:
        bits = client.received.get(MASK, {}).get(mask)
        return list(self._initial) if bits is None else unpack_mask(self._initial, bits.cpu())
