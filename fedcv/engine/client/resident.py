"""The one module that a process trains, with a client's weights swapped in before its turn and out after it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torchmetrics import Metric

from fedcv.data.sites import Site
from fedcv.engine.callback import CLIENT_HOOKS, TRAINING_HOOKS, Callback, having
from fedcv.engine.client.frozen import address, fills_its_memory, laid_out_as, shared
from fedcv.engine.client.interface import Client, Loop
from fedcv.engine.client.lightning_api import TrainerStandIn, batch_mover
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.client.state import Draft
from fedcv.engine.link import Call, Job, Outcome
from fedcv.engine.message import (
    BUFFERS,
    LOCAL_WORK,
    MASK,
    SCORES,
    SCORING,
    THAWED,
    TRAIN,
    UPDATE,
    WEIGHTS,
    Message,
    Tensors,
    from_wire,
    pack_mask,
    to_wire,
    unpack_mask,
)
from fedcv.engine.plan import Plan
from fedcv.engine.query import QUERY
from fedcv.engine.roles import find_codec
from fedcv.engine.scores import USED_PERSONAL, Recorder, pair
from fedcv.engine.weights import Update, buffer_change, load_tensors, model_tensors
from fedcv.errors import listing, refuse
from fedcv.storage.client_states import OWN, PERSONAL

# For a tensor that it did not upload, a client keeps beside its own value the global one that this grew from.
_BASE = "_base"
# Which parameters need a gradient, if the client has changed that.
TRAINABLE = "_trainable"


class Resident:
    """Holds the module and the callbacks' client halves. It shares neither with the server.

    The module is the user's own object, so its closures, hooks and compiled code all reach the weights that train.
    """

    def __init__(
        self,
        model: LightningModule,
        data: LightningDataModule | None,
        sites: Mapping[int, Site],
        callbacks: list[Callback],
        plan: Plan,
    ) -> None:
        self.model, self.sites, self.callbacks, self.plan = model, sites, callbacks, plan
        self._pristine = Snapshot([("", model)], with_code=False)
        self._given_trainable = [parameter.requires_grad for parameter in model.parameters()]
        self.parameters: Tensors = dict(model.named_parameters())
        tensors = model_tensors(model)
        self._uncopied = {name for name, own in self.parameters.items() if not own.requires_grad}  # until set_frozen
        self._initial = {n: t.detach() if n in self._uncopied else t.detach().clone() for n, t in tensors.items()}
        self.to_device, self.recorder = batch_mover(model, data), Recorder(model)
        self.trainer = TrainerStandIn(model, data, plan)
        log = self.recorder.log if model._compiler_ctx is None else torch.compiler.disable(self.recorder.log)
        vars(model).update(_trainer=self.trainer, log=log, optimizers=lambda *_, **__: self.trainer.optimizers[0])
        self._modes = [(module, module.training) for module in model.modules()]
        # By owner and key, because a module may replace a buffer instead of writing into it.
        self._buffer_places = [(m._buffers, key, buffer) for m, _ in self._modes for key, buffer in m._buffers.items()]
        self._buffers: dict[str, tuple[Any, str]] = {
            name: (model.get_submodule(name.rpartition(".")[0])._buffers, name.rpartition(".")[2])
            for name in tensors
            if name not in self.parameters
        }
        self._memory = {name: (tensor, tensor.data) for name, tensor in tensors.items()}
        swapped = set(map(id, tensors.values()))
        self._transient = [
            (module._buffers, key, None if buffer is None else buffer.clone())
            for module, _ in self._modes
            for key, buffer in module._buffers.items()
            if id(buffer) not in swapped and not isinstance(module, Metric)
        ]
        for callback in callbacks:
            callback.setup(model)
        self.codec = find_codec(callbacks)
        self._reads_sent = bool(having("on_update_sent", callbacks))
        self._edits_update = bool(having("on_train_end", callbacks))
        self.senders = having("on_send", callbacks)
        self._trainable, self._layout = self.trainable(), self._present_layout()
        self._frozen: set[str] = set()
        self._shareable: set[str] = set()
        self._unwatched = {
            exchange: self.codec is None and not any(having(hook, callbacks) for hook in hooks)
            for exchange, hooks in ((TRAIN, TRAINING_HOOKS), (None, CLIENT_HOOKS))
        }
        self._untouched: list[object] | None = None
        self._last_unpacked: dict[str, tuple[Tensors, Tensors]] = {}

    def tensors(self) -> Tensors:
        return self.parameters | {name: owner[key] for name, (owner, key) in self._buffers.items()}

    def set_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        """Before the first turn: take the frozen tensors, which no message will hold, and which nobody may write to.

        The module gives up its own memory for theirs, unless it keeps a view of that.
        """
        self._frozen = set(tensors)
        self._initial |= {name: self._initial[name].clone() for name in self._uncopied - self._frozen}
        self._initial |= {name: laid_out_as(self._initial[name], tensor) for name, tensor in tensors.items()}
        viewed = {address(tensor) for tensor in self._pristine.tensors if tensor.layout == torch.strided}
        own = {name: self.parameters[name] for name in tensors}
        self._shareable = {n for n, t in own.items() if fills_its_memory(t) and address(t) not in viewed}
        self.share(self._initial)

    def share(self, weights: Mapping[str, Tensor]) -> set[str]:
        """Load those of the weights that are frozen tensors, without a copy, and return their names."""
        names = {name for name in self._shareable if weights[name] is self._initial[name]}
        for name in names - self.intact(names):
            own = self.parameters[name]
            own.data = shared(self._initial[name])
            self._memory[name] = own, own.data
        return names

    def intact(self, names: Iterable[str]) -> set[str]:
        """Of these frozen tensors, those that the module still shares, and so cannot have changed."""
        return {name for name in names if address(self.parameters[name]) == address(self._initial[name])}

    def unwatched(self, exchange: str) -> bool:
        """Whether no callback sees a client in this exchange."""
        return self._unwatched[TRAIN if exchange == TRAIN else None]

    # A client's turn

    def receive(self, call: Call, job: Job, loop: Loop) -> Client:
        """The client with its message read. The model is not loaded yet."""
        device, shares = self.model.device, self.unwatched(call.exchange)
        self._untouched = self._untouched if QUERY in job.message else None
        about = job.site_id, call.round, call.exchange, self.sites[job.site_id], self.model, self.plan
        client, message = Client(*about, Draft(job.state, device), _loop=loop), dict(job.message)
        if self.codec is not None:
            message = {kind: dict(tensors) for kind, tensors in message.items()}
            self.codec.decode_request(client, message)
        client.received = {kind: self._unpacked(kind, tensors, shares) for kind, tensors in message.items()}
        arrived = {**client.received.get(WEIGHTS, {}), **client.received.get(BUFFERS, {})}
        base = {name: tensor for name, tensor in job.state.get(_BASE, {}).items() if name not in arrived}
        own = from_wire(job.state.get(OWN, {}), device, copy=False)
        client.frozen = frozen = self._frozen.difference(arrived, base, own)
        client.global_weights = {
            **{name: self._initial[name] for name in sorted(frozen)},
            **from_wire(base, device),
            **arrived,
        }
        if call.exchange == TRAIN:
            names = self._masked(client, "upload")
            client.parameters = {n: self.parameters[n] for n in names if n in self.parameters and n not in frozen}
        client.start_weights = {**self._initial, **own, **arrived}
        if self._scores_personal(client):
            client.start_weights |= client.read_state(PERSONAL)
        return client

    def receive_all(self, call: Call, jobs: list[Job], loop: Loop) -> list[Client]:
        """Clients that keep nothing, and that no callback sees, read a message that they all get only once."""
        first = self.receive(call, jobs[0], loop)
        shares, device = self.unwatched(call.exchange) and not jobs[0].state, self.model.device
        return [first] + [
            first._at(job.site_id, self.sites[job.site_id], Draft(job.state, device))
            if shares and job.message is jobs[0].message and not job.state
            else self.receive(call, job, loop)
            for job in jobs[1:]
        ]

    def load(self, client: Client) -> None:
        """Leave nothing of the client before in the model. Hundreds of queries in a row seldom leave anything."""
        untouched = QUERY in client.received and not (
            client.global_weights.keys() - client.frozen or OWN in client.state
        )
        if not (untouched and self._untouched == self._marks()):
            self.hold(client.start_weights)
            self._untouched = self._marks() if untouched else None
        self.set_trainable(self.trainable_for(client))
        self.recorder.clear(client.site.samples or 1)

    @torch.no_grad()
    def hold(self, weights: Mapping[str, Tensor]) -> None:
        self.reset()
        self._untouched, loaded = None, self.share(weights)
        if tensors := {name: tensor for name, tensor in self.tensors().items() if name not in loaded}:
            torch._foreach_copy_(list(tensors.values()), [weights[name] for name in tensors])

    def reset(self) -> None:
        """Restore what no client keeps: the modes, the tensors' own memory, and the buffers that do not travel."""
        for owner, key, buffer in self._buffer_places:
            owner[key] = buffer if buffer is None or not buffer.requires_grad else buffer.detach_()
        for tensor, data in self._memory.values():
            if not tensor.is_set_to(data):
                tensor.data = data
        for owner, key, buffer in self._transient:
            owner[key] = None if buffer is None else buffer.clone()
        self.reset_modes()

    def reset_modes(self) -> None:
        for module, training in self._modes:
            if module.training != training:
                module.training = training

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters.values()]

    def trainable_for(self, client: Client) -> list[bool]:
        """A layer that a client has frozen or unfrozen stays so in its later rounds, and only in its own."""
        assert isinstance(client.state, Draft)
        if TRAINABLE not in client.state.stored:
            return self._trainable
        chosen = set(unpack_mask(self.parameters, client.state.stored[TRAINABLE]["mask"]))
        return [name in chosen for name in self.parameters]

    def set_trainable(self, flags: Iterable[bool]) -> None:
        for parameter, flag in zip(self.parameters.values(), flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag

    def start_training(self, client: Client, starters: list[Callback]) -> None:
        for callback in starters:
            callback.on_train_start(client)
        with torch.no_grad():
            for name in client.frozen - self.intact(client.frozen) if starters else ():
                if not self.parameters[name].requires_grad:
                    self.parameters[name].copy_(self._initial[name])

    def check_layout(self) -> None:
        """Refuse a module whose tensors are no longer those that the server knows."""
        if self._present_layout() != self._layout:
            now, then = model_tensors(self.model), self._initial
            changed = [name for name in {**then, **now} if name not in now or name not in then]
            changed += [name for name in then if name in now and now[name].shape != then[name].shape]
            changed += [name for name, own in self.parameters.items() if now.get(name, own) is not own]
            if changed:
                advice = "create it, at its full size, in __init__ or configure_model"
                refuse(f"Adding, replacing or resizing {listing(dict.fromkeys(changed))} during training", advice)
        for name, buffer in self.model.named_buffers() if self._transient else ():
            if buffer.layout != torch.strided and buffer._version:
                refuse(f"Changing the sparse buffer {name}", "a sparse buffer does not travel; make it dense")

    def conclude(self, client: Client) -> None:
        """After training: form the reply, and keep what was not uploaded."""
        uploaded = self._masked(client, "upload")
        with torch.no_grad():
            tensors, base = self.tensors(), client.global_weights
            now, before = list(client.parameters.values()), [base[name] for name in client.parameters]
            update = zip(client.parameters, torch._foreach_sub(now, before) if now else (), strict=True)
            client.update = Update(update, self.parameters, client.frozen)
            changes = {n: buffer_change(tensors[n], base[n]) for n in uploaded if n not in self.parameters}
            client.send(BUFFERS, changes, exact=True)
            frozen = self._report_thawed(client, set(uploaded)) if client.frozen else client.frozen
        for callback in self.callbacks:
            callback.on_train_end(client)
        for name in client.update.keys() & client.frozen:
            del client.update[name]
        if self.codec is not None:
            client.reply[UPDATE] = to_wire(self.codec.encode_update(client), None)
        elif self._reads_sent:
            client.update = Update(client.send(UPDATE, client.update), self.parameters, client.frozen)
        else:
            client.reply[UPDATE] = to_wire(client.update, self.plan.wire, copy=self._edits_update)
        for callback in self.callbacks:
            callback.on_update_sent(client)

        has_part = "keep" in client.received.get(MASK, {})
        kept = set(self._masked(client, "keep")) if has_part else tensors.keys() - uploaded
        client.state[OWN] = {name: tensor for name, tensor in tensors.items() if name in kept and name not in frozen}
        client.state[_BASE] = {
            name: base[name].to(self.plan.wire) if name in self.parameters else base[name]
            for name in client.state[OWN]
            if name in base
        }
        if self.trainable() != self.trainable_for(client):
            chosen = {name for name, parameter in self.parameters.items() if parameter.requires_grad}
            client.state[TRAINABLE] = {"mask": pack_mask(self.parameters, chosen)}

    def outcome(self, client: Client, scores: Tensors) -> Outcome:
        """The reply as it travels. Scoring changes no state."""
        assert isinstance(client.state, Draft)
        reply: Message = {} if client.exchange in SCORING else client.reply
        if scores or client.exchange in (TRAIN, *SCORING):
            reply[SCORES] = scores | {USED_PERSONAL: pair(1, 1)} if self._scores_personal(client) else scores
        for callback in self.senders:
            callback.on_send(client, reply)
        if self.codec is not None:
            self.codec.encode_reply(client, reply)
        return Outcome(reply, {} if client.exchange in SCORING else client.state.changes())

    # After the run

    def release(self, weights: Mapping[str, Tensor] | None, fitted: bool) -> None:
        """Give the module back, on the CPU, with these weights or else its first, and with nothing of a client's."""
        model, ends = self.model, fitted and type(self.model).on_fit_end is not LightningModule.on_fit_end
        self.reset()
        for parameter in self.parameters.values():
            parameter.grad = None
        if not ends:  # on_fit_end may read what the steps have gathered
            self._pristine.restore()
            self.set_trainable(self._given_trainable)
        load_tensors(model, self._initial if weights is None else weights)
        try:
            if ends:
                model.on_fit_end()
        finally:
            for name in ("log", "optimizers"):
                vars(model).pop(name, None)
            model.cpu()

    def _marks(self) -> list[object]:
        """They change when a tensor is written to or replaced, or a layer changes its mode."""
        tensors = [*self.parameters.values(), *(owner[key] for owner, key, _ in self._buffer_places)]
        written = [tensor is None or (id(tensor), tensor._version) for tensor in tensors]
        return [*written, *(module.training for module, _ in self._modes)]

    def _scores_personal(self, client: Client) -> bool:
        return client.exchange in SCORING and PERSONAL in client.state and not client.variant

    def _unpacked(self, kind: str, tensors: Tensors, shares: bool) -> Tensors:
        """A client's own copy; or, if no hook could change it, the one that the client before got of the same."""
        if kind in (MASK, LOCAL_WORK):  # only the host reads these
            return from_wire(tensors)
        if not shares:
            return from_wire(tensors, self.model.device)
        last, unpacked = self._last_unpacked.get(kind, ({}, {}))
        if len(last) != len(tensors) or not all(last.get(name) is tensor for name, tensor in tensors.items()):
            self._last_unpacked[kind] = tensors, (unpacked := from_wire(tensors, self.model.device, copy=False))
        return unpacked

    def _report_thawed(self, client: Client, uploaded: set[str]) -> set[str]:
        """Send the change of each frozen tensor that the module itself has changed, and return the others."""
        names = sorted(client.frozen - self.intact(client.frozen))
        moved = torch.stack([(self.parameters[n] != self._initial[n]).any() for n in names]).tolist() if names else []
        thawed = {
            n: buffer_change(self.parameters[n], self._initial[n]) for n, m in zip(names, moved, strict=True) if m
        }
        if thawed:
            client.send(THAWED, {n: t if n in uploaded else torch.zeros_like(t) for n, t in thawed.items()}, exact=True)
        return set(client.frozen) - thawed.keys()

    def _present_layout(self) -> list[object]:
        return [
            (
                len(module._modules),
                *map(id, module._parameters.values()),
                *(b is None or b.shape for b in module._buffers.values()),
            )
            for module, _ in self._modes
        ]

    def _masked(self, client: Client, mask: str) -> list[str]:
        bits = client.received.get(MASK, {}).get(mask)
        return list(self._initial) if bits is None else unpack_mask(self._initial, bits)
