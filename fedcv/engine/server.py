"""The server: the global model, the exchanges of a round, and what a callback's server half sees."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.engine.callback import Callback, find_codec, having
from fedcv.engine.catalogue import Catalogue
from fedcv.engine.means import RunningMean
from fedcv.engine.message import (
    BUFFERS,
    JOIN,
    MASK,
    ROSTER,
    SCORES,
    SCORING,
    TRAIN,
    UPDATE,
    Message,
    Tensors,
    all_finite,
    find_fault,
    from_wire,
    pack_mask,
    to_wire,
)
from fedcv.engine.plan import Phase, Plan
from fedcv.engine.resident import Call
from fedcv.engine.scores import merge_scores
from fedcv.engine.seeds import derive_seed, reseed
from fedcv.engine.traffic import Traffic
from fedcv.engine.weights import apply_change
from fedcv.engine.worker import Link
from fedcv.errors import FedCVError, listing, require

_log = logging.getLogger("fedcv")


class Server:
    """Holds the global model and runs rounds. Its tensors are on the CPU.

    Attributes:
        round: The round in progress, from 1. Between rounds, the last one finished.
        model: The module, for its structure.
        weights: The global parameters and buffers, in full precision. Only a round's step and ``put`` change them.
        parameters: The parameters among ``weights``.
        samples: Every client's number of training samples, by client id.
        sampled: The clients asked to train this round.
        accepted: Those whose replies have been accepted.
        local: The tensors that are never shared.
        withheld: The tensors that clients do not upload this round, ``local`` among them.
    """

    def __init__(
        self,
        model: LightningModule,
        callbacks: list[Callback],
        plan: Plan,
        link: Link,
        clients: Mapping[int, str],
        absent: Container[int] = (),
    ) -> None:
        self._absent = absent  # the link keeps it up to date
        self.model, self.callbacks, self.plan, self._link, self._names = model, callbacks, plan, link, clients
        self._codec = find_codec(callbacks)
        self._catalogue = Catalogue(model, plan.wire)
        self.weights, self.parameters = self._catalogue.weights, self._catalogue.parameters
        self.traffic = Traffic(len(clients))
        self.round = 0
        self.local: set[str] = set()
        self.last_fault = ""
        self._begin([])
        joined = self.exchange(JOIN, {ROSTER: {"samples": torch.tensor(0)}}, clients)
        self.samples = {client_id: int(reply[ROSTER]["samples"]) for client_id, reply in joined}
        for callback in callbacks:
            callback.setup(model)

    @property
    def phase(self) -> Phase:
        return self.plan.locate(self.round)[0]

    @property
    def shared(self) -> Tensors:
        """The global parameters that clients upload this round. Final for callbacks of order −10 and above."""
        return {name: tensor for name, tensor in self.parameters.items() if name not in self.withheld}

    def send(self, kind: str, tensors: Mapping[str, Tensor], to: int | None = None, exact: bool = False) -> None:
        """Add tensors to this round's training message, for all clients or for one.

        Floats are rounded to the wire's type unless ``exact``.
        """
        self._outbox[to].setdefault(kind, {}).update(to_wire(tensors, None if exact else self.plan.wire))

    def expect(self, kind: str, like: Mapping[str, Tensor]) -> None:
        """Require this round's replies to hold tensors with these names and shapes. Others are dropped."""
        self._expected.setdefault(kind, {}).update(like)

    def withhold(self, names: Iterable[str], always: bool = False) -> None:
        """Have clients keep these tensors to themselves this round.

        They go on training their own copies, and upload the accumulated change when next asked.
        With ``always`` the tensors are local for the rest of the run, and are not downloaded either.
        """
        names = self._known(names)
        self.withheld |= names
        if always:
            self.local |= names

    def assign(self, client_id: int, trains: Iterable[str], reads: Iterable[str] = ()) -> None:
        """From now on, send a client only these tensors, and have it upload only those that it trains.

        Each tensor is averaged over the clients that upload it. A client that trains none sits rounds out.
        """
        self._catalogue.assign(client_id, self._known(trains), self._known(reads))

    def held_by(self, client_id: int) -> Set[str]:
        """The tensors that a client trains or reads: all, unless some were assigned."""
        return self._catalogue.held_by(client_id)

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Set global tensors that the server works out itself, such as statistics. Not while replies come in."""
        for name in self._known(tensors):
            self.weights[name].copy_(tensors[name])
        self._catalogue.note_changed(tensors)

    def weigh(self, factor: float) -> None:
        """In ``on_reply``: count this reply's samples ``factor`` times in the round's means."""
        require(0 < factor < float("inf"), f"A reply's weight must be above 0 and finite, not {factor}.")
        self._reply_weight *= factor

    def damp(self, names: Iterable[str], weight: float) -> None:
        """Scale this round's step for these tensors, after every ``on_server_update`` has shaped it."""
        self._damping |= dict.fromkeys(names, weight)

    def mean(self, kind: str) -> Tensors:
        """The sample-weighted mean of an expected kind, over the accepted replies. Empty if there are none."""
        return self._means[kind].result()

    def log(self, name: str, value: float) -> None:
        """Add a value to this round's row of metrics."""
        self._logs[name] = float(value)

    def exchange(
        self,
        name: str,
        expect: Message,
        clients: Iterable[int] | None = None,
        send: Message | None = None,
        with_weights: bool = False,
    ) -> Iterator[tuple[int, Message]]:
        """Run an exchange besides training, which clients answer in ``on_request``. Yield accepted replies.

        Args:
            name: What clients see as ``client.exchange``.
            expect: By kind, tensors with the names and shapes that a reply must have.
            clients: Whom to ask. By default, all.
            send: By kind, tensors to send to each.
            with_weights: Also send the global model. Without it, a client's model has only what the client keeps;
                its other tensors have their initial values.
        """
        common = {kind: to_wire(tensors, self.plan.wire) for kind, tensors in (send or {}).items()}
        messages = (
            (client_id, {**common, **(self.weights_for(client_id) if with_weights else {})})
            for client_id in sorted(self.samples if clients is None else clients)
        )
        return self.deliver(name, messages, expect)

    # The rest is for the engine.

    def weights_for(self, client_id: int) -> Message:
        """The global tensors that a client lacks, or holds an old version of."""
        return self._catalogue.lacking(client_id, self.local)

    def pack(self, weights: Tensors) -> Message:
        return self._catalogue.pack(weights)

    def global_model(self) -> Tensors:
        """The model for a site that did not train."""
        weights = dict(self.weights)
        for callback in self.callbacks:
            callback.on_global_model(self, weights)
        return weights

    def run_round(self, on_reply: Callable[[], None]) -> dict[str, float]:
        """Train for one round, and return what the clients and the callbacks logged."""
        self.round += 1
        clients = sorted(self.samples)
        count = max(1, round(self.plan.participation * len(clients)))
        sampled = sorted(random.Random(derive_seed(self.plan.seed, self.round, "sample")).sample(clients, count))
        reports: list[Tensors] = []
        logs: dict[str, float] = {}
        for group in [[client_id] for client_id in sampled] if self.phase.in_turn else [sampled]:
            reports += self._train(group, on_reply)
            logs |= self._logs
        trained = {f"train/{name}": value for name, value in merge_scores(self.model, reports).items()}
        return {"replies": len(reports), **trained, **logs}

    def deliver(
        self, name: str, messages: Iterable[tuple[int, Message]], expected: Message
    ) -> Iterator[tuple[int, Message]]:
        """The one path to the sites: meter each message and reply, and yield the replies that pass the checks."""

        def metered() -> Iterator[tuple[int, Message]]:
            for site_id, message in messages:
                if site_id in self._absent:
                    continue
                if not self.plan.pooled:
                    self.traffic.count(name, "down", message)
                yield site_id, message

        read_by_callbacks = name != TRAIN or having("on_reply", self.callbacks)
        for site_id, reply in self._link.deliver(Call(name, self.round), metered()):
            if not self.plan.pooled:
                self.traffic.count(name, "up", reply)
            reply = {kind: from_wire(tensors, copy=False) for kind, tensors in reply.items()}
            fault = self._decode(reply) if name == TRAIN else None
            fault = fault or find_fault(reply, self._expected_of(site_id) if name == TRAIN else expected)
            self._link.settle(site_id, accepted=fault is None and name not in SCORING)
            if fault is None:
                if read_by_callbacks:  # the clients of this process have just used the global generators
                    reseed(self.plan.seed, self.round, name, site_id, "server")
                yield site_id, reply
            else:
                self.last_fault = fault
                site = self._names.get(site_id, site_id)
                _log.warning("Round %d: dropped the %s reply of %s: %s.", self.round, name, site, fault)

    def _known(self, names: Iterable[str]) -> set[str]:
        names = set(names)
        if unknown := names - self.weights.keys():
            raise FedCVError(f"The model has no {listing(sorted(unknown))}.")
        return names

    def _begin(self, sampled: list[int]) -> None:
        self.sampled = sampled
        self.accepted: list[int] = []
        self.withheld = set(self.local)
        self._outbox: dict[int | None, Message] = defaultdict(dict)
        self._expected: Message = {}
        self._damping: dict[str, float] = {}
        self._reply_weight = 1.0
        self._means: dict[str, RunningMean] = defaultdict(RunningMean)
        self._logs: dict[str, float] = {}

    def _train(self, sampled: list[int], on_reply: Callable[[], None]) -> list[Tensors]:
        """Ask some clients to train, fold their replies into running sums, and update the global model."""
        self._begin(sampled)
        reseed(self.plan.seed, self.round, sampled[0], "server")
        for callback in self.callbacks:
            callback.on_round_start(self)
        self.sampled = [client_id for client_id in sampled if self._catalogue.trained_by(client_id)]
        self.expect(UPDATE, self.shared)
        self.expect(BUFFERS, {n: t for n, t in self._catalogue.buffers.items() if n not in self.withheld})
        self._means[BUFFERS] = RunningMean(torch.float64)  # so that rounding cannot turn a variance negative

        reports = []
        messages = ((client_id, self._message(client_id)) for client_id in self.sampled)
        for client_id, reply in self.deliver(TRAIN, messages, self._expected):
            self.accepted.append(client_id)
            self._catalogue.note_kept(client_id, (self.withheld - self.local) & self.held_by(client_id))
            reports.append(reply.pop(SCORES, {}))
            self._reply_weight = self.samples[client_id]
            for callback in self.callbacks:
                callback.on_reply(self, client_id, reply)
            for kind, tensors in reply.items():
                self._means[kind].add(tensors, self._reply_weight)
            on_reply()
        reseed(self.plan.seed, self.round, sampled[0], "update")
        if self.accepted:
            self._update()
        for callback in self.callbacks:
            callback.on_round_end(self)
        self._means.clear()
        return reports

    def _message(self, client_id: int) -> Message:
        message, trained = self.weights_for(client_id), self._catalogue.trained_by(client_id)
        if self.withheld or len(trained) < len(self.weights):
            message[MASK] = {"upload": pack_mask(self.weights, trained - self.withheld)}
        if len(trained) < len(self.weights):
            message[MASK]["keep"] = pack_mask(self.weights, self.held_by(client_id) & self.withheld)
        for extra in (self._outbox[None], self._outbox[client_id]):
            for kind, tensors in extra.items():
                message[kind] = {**message.get(kind, {}), **tensors}
        if self._codec is not None:
            self._codec.encode_message(self, client_id, message)
        return message

    def _expected_of(self, client_id: int) -> Message:
        trained = self._catalogue.trained_by(client_id)
        if len(trained) == len(self.weights):
            return self._expected
        own = {kind: {n: t for n, t in self._expected[kind].items() if n in trained} for kind in (UPDATE, BUFFERS)}
        return self._expected | own

    def _decode(self, reply: Message) -> str | None:
        if self._codec is not None:
            try:
                reply[UPDATE] = self._codec.decode_update(self, reply.get(UPDATE, {}))
            except ValueError as error:
                return str(error)
        return None

    def _update(self) -> None:
        update = self.mean(UPDATE)
        for callback in self.callbacks:
            callback.on_server_update(self, update)
        fault = find_fault({UPDATE: update}, {UPDATE: {name: self.parameters[name] for name in update}})
        overflow = (f"{n} overflows" for n, step in update.items() if not all_finite(self.parameters[n] + step))
        fault = fault or next(overflow, None)
        require(not fault, f"Round {self.round}: the server's step was not applied, because {fault}.")
        for name, change in {**update, **self.mean(BUFFERS)}.items():
            apply_change(self.weights[name], change * self._damping[name] if name in self._damping else change)
        self._catalogue.note_changed(name for name in self.weights if name not in self.withheld)

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self.round,
            "local": sorted(self.local),
            "catalogue": self._catalogue.state_dict(),
            "traffic": self.traffic.state_dict(),
            "callbacks": [callback.state_dict() for callback in self.callbacks],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round, self.local = state["round"], set(state["local"])
        self._catalogue.load_state_dict(state["catalogue"])
        self.traffic.load_state_dict(state["traffic"])
        for callback, saved in zip(self.callbacks, state["callbacks"], strict=True):
            callback.load_state_dict(saved)
