"""The two ends of a client's turn: reading the server's message, and forming the reply and the new state."""

from itertools import compress

import torch

from fedcv.engine.callback import CLIENT_HOOKS, TRAINING_HOOKS, Callback, having
from fedcv.engine.client.interface import Client, Loop
from fedcv.engine.client.resident import TRAINABLE, Resident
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
from fedcv.engine.roles import find_codec
from fedcv.engine.scores import USED_PERSONAL, pair
from fedcv.engine.weights import Update, buffer_change
from fedcv.storage.client_states import OWN, PERSONAL

# For a tensor that it did not upload, a client keeps beside its own value the global one that this grew from.
_BASE = "_base"


class Turns:
    """Makes a ``Client`` of a job, and an ``Outcome`` of that client once the loop has run.

    Attributes:
        senders: The callbacks that look at a whole reply.
    """

    def __init__(self, resident: Resident, loop: Loop) -> None:
        self._resident, self._loop, callbacks = resident, loop, resident.callbacks
        self.codec, self.senders = find_codec(callbacks), having("on_send", callbacks)
        self._reads_sent = bool(having("on_update_sent", callbacks))
        self._edits_update = bool(having("on_train_end", callbacks))
        self._unwatched = {
            exchange: self.codec is None and not any(having(hook, callbacks) for hook in hooks)
            for exchange, hooks in ((TRAIN, TRAINING_HOOKS), (None, CLIENT_HOOKS))
        }
        self._last_unpacked: dict[str, tuple[Tensors, Tensors]] = {}

    def unwatched(self, exchange: str) -> bool:
        """Whether no callback sees a client in this exchange."""
        return self._unwatched[TRAIN if exchange == TRAIN else None]

    def receive(self, call: Call, job: Job) -> Client:
        """The client with its message read. The model is not loaded yet."""
        resident = self._resident
        device, shares = resident.model.device, self.unwatched(call.exchange)
        about = job.site_id, call.round, call.exchange, resident.sites[job.site_id], resident.model, resident.plan
        client, message = Client(*about, Draft(job.state, device), _loop=self._loop), dict(job.message)
        if self.codec is not None:
            message = {kind: dict(tensors) for kind, tensors in message.items()}
            self.codec.decode_request(client, message)
        client.received = {kind: self._unpacked(kind, tensors, shares) for kind, tensors in message.items()}
        arrived = {**client.received.get(WEIGHTS, {}), **client.received.get(BUFFERS, {})}
        base = {name: tensor for name, tensor in job.state.get(_BASE, {}).items() if name not in arrived}
        own = from_wire(job.state.get(OWN, {}), device, copy=False)
        client.frozen = frozen = resident.frozen.difference(arrived, base, own)
        client.global_weights = {
            **{name: resident.initial[name] for name in sorted(frozen)},
            **from_wire(base, device),
            **arrived,
        }
        if call.exchange == TRAIN:
            names = (name for name in self._masked(client, "upload") if name not in frozen)
            client.parameters = {name: resident.parameters[name] for name in names if name in resident.parameters}
        client.start_weights = {**resident.initial, **own, **arrived}
        if self._scores_personal(client):
            client.start_weights |= client.read_state(PERSONAL)
        return client

    def receive_alike(self, call: Call, jobs: list[Job]) -> Client | None:
        """One client that stands for all of these, if they keep nothing, get one message, and no callback sees them."""
        alike = self.unwatched(call.exchange) and all(job.message is jobs[0].message and not job.state for job in jobs)
        return self.receive(call, jobs[0]) if alike else None

    def start_training(self, client: Client, starters: list[Callback]) -> None:
        resident = self._resident
        for callback in starters:
            callback.on_train_start(client)
        with torch.no_grad():
            for name in client.frozen - resident.intact(client.frozen) if starters else ():
                if not resident.parameters[name].requires_grad:
                    resident.parameters[name].copy_(resident.initial[name])

    def conclude(self, client: Client) -> None:
        """After training: form the reply, and keep what was not uploaded."""
        resident = self._resident
        uploaded = self._masked(client, "upload")
        with torch.no_grad():
            tensors, base = resident.tensors(), client.global_weights
            now, before = list(client.parameters.values()), [base[name] for name in client.parameters]
            update = zip(client.parameters, torch._foreach_sub(now, before) if now else (), strict=True)
            client.update = Update(update, resident.parameters, client.frozen)
            changes = {n: buffer_change(tensors[n], base[n]) for n in uploaded if n not in resident.parameters}
            client.send(BUFFERS, changes, exact=True)
            frozen = self._report_thawed(client, set(uploaded)) if client.frozen else client.frozen
        for callback in resident.callbacks:
            callback.on_train_end(client)
        for name in client.update.keys() & client.frozen:
            del client.update[name]
        if self.codec is not None:
            client.reply[UPDATE] = to_wire(self.codec.encode_update(client), None)
        elif self._reads_sent:
            client.update = Update(client.send(UPDATE, client.update), resident.parameters, client.frozen)
        else:
            client.reply[UPDATE] = to_wire(client.update, resident.plan.wire, copy=self._edits_update)
        for callback in resident.callbacks:
            callback.on_update_sent(client)

        has_part = "keep" in client.received.get(MASK, {})
        kept = set(self._masked(client, "keep")) if has_part else tensors.keys() - uploaded
        client.state[OWN] = {name: tensor for name, tensor in tensors.items() if name in kept and name not in frozen}
        client.state[_BASE] = {
            name: base[name].to(resident.plan.wire) if name in resident.parameters else base[name]
            for name in client.state[OWN]
            if name in base
        }
        if resident.trainable() != resident.trainable_for(client):
            chosen = {name for name, parameter in resident.parameters.items() if parameter.requires_grad}
            client.state[TRAINABLE] = {"mask": pack_mask(resident.parameters, chosen)}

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

    def _scores_personal(self, client: Client) -> bool:
        return client.exchange in SCORING and PERSONAL in client.state and not client.variant

    def _unpacked(self, kind: str, tensors: Tensors, shares: bool) -> Tensors:
        """A client's own copy; or, if no hook could change it, the one that the client before got of the same."""
        if kind in (MASK, LOCAL_WORK):  # only the host reads these
            return from_wire(tensors)
        if not shares:
            return from_wire(tensors, self._resident.model.device)
        last, unpacked = self._last_unpacked.get(kind, ({}, {}))
        if len(last) != len(tensors) or not all(last.get(name) is tensor for name, tensor in tensors.items()):
            unpacked = from_wire(tensors, self._resident.model.device, copy=False)
            self._last_unpacked[kind] = tensors, unpacked
        return unpacked

    def _report_thawed(self, client: Client, uploaded: set[str]) -> set[str]:
        """Send the change of each frozen tensor that the module itself has changed, and return the others."""
        now, initial = self._resident.parameters, self._resident.initial
        names = sorted(client.frozen - self._resident.intact(client.frozen))
        moved = torch.stack([(now[name] != initial[name]).any() for name in names]).tolist() if names else []
        thawed = {name: buffer_change(now[name], initial[name]) for name in compress(names, moved)}
        if thawed:
            client.send(THAWED, {n: t if n in uploaded else torch.zeros_like(t) for n, t in thawed.items()}, exact=True)
        return set(client.frozen) - thawed.keys()

    def _masked(self, client: Client, mask: str) -> list[str]:
        bits = client.received.get(MASK, {}).get(mask)
        return list(self._resident.initial) if bits is None else unpack_mask(self._resident.initial, bits)
