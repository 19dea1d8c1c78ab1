"""A round, from sampling to the step, with the callbacks' server hooks in between."""

import copy
import random
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, cast

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.data.policy import SINGLE_REPLIES
from fedcv.engine.asynchronous import find_asynchronous
from fedcv.engine.callback import SERVER_HOOKS, Callback, having
from fedcv.engine.link import COLLECT, Arrivals, Link, Sum
from fedcv.engine.message import (
    BUFFERS,
    JOIN,
    ROSTER,
    SCORES,
    STALLED,
    THAWED,
    TRAIN,
    UPDATE,
    Message,
    Tensors,
)
from fedcv.engine.plan import Plan
from fedcv.engine.roles import Aggregator, find_aggregator, find_codec, find_summation
from fedcv.engine.scores import merge_scores
from fedcv.engine.seeds import derive_seed, reseed
from fedcv.engine.server.aggregation import Aggregation
from fedcv.engine.server.buffering import Buffering
from fedcv.engine.server.interface import Server
from fedcv.engine.server.orders import Orders
from fedcv.engine.server.queries import Queries
from fedcv.engine.server.state import ServerState, Training
from fedcv.engine.server.summed import SummedExchanges
from fedcv.engine.server.transport import Transport
from fedcv.engine.server.versions import TensorVersions
from fedcv.engine.server.visibility import visible
from fedcv.engine.stalls import explain_stall
from fedcv.engine.totals import KindTotal
from fedcv.engine.traffic import Traffic
from fedcv.engine.weights import Update
from fedcv.errors import FedCVError, require


class Rounds:
    """Runs the rounds of one federation.

    Args:
        model: The server's own module. It holds the global weights.
        link: For asynchronous training, it also tells the ``Arrivals``.
        clients: The names of the sites that train, by id.
        absent: The sites that cannot be reached now.
        before_hooks: Called with the global weights before callbacks get to look at a changed model.
    """

    def __init__(
        self,
        model: LightningModule,
        callbacks: list[Callback],
        plan: Plan,
        link: Link,
        clients: Mapping[int, str],
        absent: Container[int] = (),
        before_hooks: Callable[[Tensors], None] = lambda weights: None,
    ) -> None:
        self._callbacks, self._codec, self._before_hooks = callbacks, find_codec(callbacks), before_hooks
        self._state = ServerState(model, plan, callbacks, TensorVersions(model, plan.wire), Traffic(len(clients)))
        self._state.sites.update(clients)
        self._state.local.update(getattr(model, "local_tensors", ()))
        self.server, self.versions = Server(self._state, self), self._state.versions
        self.transport = Transport(self.server, link, self._codec, clients, absent)
        self._summed: SummedExchanges | None = None
        roster = {ROSTER: {"samples": torch.tensor(0)}}
        for client_id, reply in self.exchange(JOIN, sorted(clients), lambda _: {}, roster):
            self._state.samples[client_id] = int(reply[ROSTER]["samples"])
        if summation := find_summation(callbacks):
            self._summed = SummedExchanges(self.server, self._state, self.transport, summation)
        self.queries = Queries(self.server, self._state, self.transport, self._summed)
        rule = find_asynchronous(callbacks)
        self._buffering = rule and Buffering(self.server, self._state, self.transport, cast(Arrivals, link), rule)
        for callback in callbacks:
            callback.setup(model)
        self.versions.frozen = {name for name, own in model.named_parameters() if not own.requires_grad}

    def run(self, on_reply: Callable[[], None]) -> dict[str, float]:
        """Run the next round, and return what was logged. ``replies`` is there if any client was asked to train."""
        state = self._state
        state.round += 1
        self.transport.diverged, state.left_out = 0, set()
        state.logs, state.excluded, state.local_work, state.factors = {}, set(), {}, {}
        phase, reports, stalls = self.server.phase, list[Tensors](), list[Tensors]()
        asked = accepted = 0
        sampled = self._sample() if phase.train else []
        for group in [[client_id] for client_id in sampled] if phase.in_turn and sampled else [sorted(sampled)]:
            for report, stall in self._train(group, on_reply):
                reports.append(report)
                stalls += [stall] if stall else []
            asked, accepted = asked + len(state.training.sampled), accepted + len(state.training.accepted)
        state.exchanged.clear()
        if reports and len(stalls) == len(reports):
            raise FedCVError(f"Round {state.round} moved no trainable weight. {explain_stall(stalls[0])}")
        trained = {f"train/{name}": value for name, value in merge_scores(state.model, reports).items()}
        diverged = {"diverged_replies": self.transport.diverged} if self.transport.diverged else {}
        return ({"replies": accepted} if asked else {}) | diverged | trained | state.logs

    def exchange(
        self, name: str, asked: list[int], message_for: Callable[[int], Message], expected: Message
    ) -> Iterator[tuple[int, Message]]:
        """Run an exchange to its end. Of single replies it holds only the kinds that the caller has asked for."""
        state, caller = self._state, self._state.caller
        totals = {kind: KindTotal(like, self.server.device) for kind, like in expected.items()}
        replies, reports = [], []

        def take(client_id: int, reply: Message) -> None:
            reports.append(reply.pop(SCORES, {}))
            for kind, total in totals.items():
                total.add(reply.get(kind, {}), state.samples.get(client_id, 1))
            replies.append((client_id, visible(reply, caller, state.plan.summed)))

        if self._summed and asked and self._summed.hidden(expected):
            weights = {client_id: float(state.samples.get(client_id, 1)) for client_id in asked}
            totals |= self._summed.run(name, weights, message_for, expected, dict.fromkeys(expected, caller), take)
        else:
            for client_id, reply in self.transport.deliver(
                name, ((i, message_for(i)) for i in asked), lambda *_: expected
            ):
                take(client_id, reply)
        state.exchanged |= {(id(caller), kind): total for kind, total in totals.items()}
        state.logs |= {f"{name}/{key}": value for key, value in merge_scores(state.model, reports).items()}
        self._after_clients(name, replies[-1][0] if replies else None)

        def one_by_one() -> Iterator[tuple[int, Message]]:
            for client_id, reply in replies:
                self._after_clients(name, client_id)
                yield client_id, reply

        return one_by_one()

    def global_model(self) -> Tensors:
        """The model for a site that did not train."""
        weights = dict(self.server.weights)
        for callback in self._each("on_global_model"):
            callback.on_global_model(self.server, weights)
        return weights | self.versions.frozen_tensors()

    def upload_bytes(self, tensor: Tensor) -> int:
        size = self._codec.update_bytes(tensor) if self._codec else None
        return tensor.numel() * self._state.plan.wire.itemsize if size is None else size

    def _sample(self) -> list[int]:
        """Draw among the clients that the callbacks leave eligible, and let them choose otherwise."""
        state, server = self._state, self.server
        state.training = Training([], set(state.local))
        if having("on_eligibility", self._callbacks) or having("on_sample", self._callbacks):
            reseed(state.plan.seed, state.round, "sampling", device=server.device)
            for callback in self._each("on_eligibility"):
                callback.on_eligibility(server)
            server.exclude(client_id for client_id in state.samples if not self.versions.trained_by(client_id))
        busy, eligible = self._buffering.exclude_busy() if self._buffering else 0, server.eligible
        count = min(len(eligible), max(0, max(1, round(state.plan.participation * len(state.samples))) - busy))
        if count < len(eligible):
            eligible = sorted(
                random.Random(derive_seed(state.plan.seed, state.round, "sample")).sample(eligible, count)
            )
        state.training.sampled = eligible
        for callback in self._each("on_sample"):
            callback.on_sample(server)
        training, state.factors = state.training, state.training.factors
        require(
            not (training.outbox or training.expected or training.damping or training.withheld - state.local),
            "send, expect, withhold and damp belong in on_round_start, not in on_eligibility or on_sample.",
        )
        return [client_id for client_id in server.sampled if client_id not in state.excluded]

    def _train(self, sampled: list[int], on_reply: Callable[[], None]) -> list[tuple[Tensors, Tensors]]:
        """Ask some clients to train, and step the global model. Return each reply's scores, and why it stalled."""
        state, server, versions = self._state, self.server, self.versions
        state.training = training = Training(sampled, set(state.local), factors=copy.deepcopy(state.factors))
        first = sampled[0] if sampled else None
        reseed(state.plan.seed, state.round, first, "server", device=server.device)
        for callback in self._each("on_round_start"):
            callback.on_round_start(server)
        require(
            server.phase.train or not training.sampled,
            f"A callback sampled clients in the phase {server.phase.name}, which has no training.",
        )
        server.sampled = sorted(i for i in training.sampled if versions.trained_by(i) and i not in state.excluded)
        server.expect(UPDATE, server.shared)
        server.expect(BUFFERS, {n: t for n, t in versions.buffers.items() if n not in training.withheld})
        state.exchanged = {key: total for key, total in state.exchanged.items() if key[1] not in training.expected}
        listeners = any(having(hook, self._callbacks) for hook in SERVER_HOOKS) or find_aggregator(self._callbacks)
        orders, aggregation, reports = Orders(state), Aggregation(state, with_sums=bool(listeners)), []
        readers, kept = having("on_reply", self._callbacks), training.withheld - state.local
        aggregator = find_aggregator(self._callbacks) or Aggregator()

        def take(client_id: int, reply: Message | Sum) -> None:
            if isinstance(reply, Sum):
                training.accepted += reply.clients
                reports.append((aggregation.add_sum(reply), Tensors()))
            else:
                training.accepted.append(client_id)
                versions.note_kept(client_id, kept and kept & versions.held_by(client_id))
                reports.append((reply.pop(SCORES, {}), reply.pop(STALLED, {})))
                if readers:
                    self._show_reply(readers, client_id, reply)
                aggregation.add(client_id, reply)
            on_reply()

        message_for: Callable[[int], Message]
        exchange, message_for = TRAIN, orders.message
        if self._buffering and server.phase.train:
            exchange, message_for = COLLECT, self._buffering.fill(orders.message)
        weights = {i: training.weight(i, state.samples[i]) for i in training.sampled}
        if self._summed and training.sampled:
            if any(len(versions.trained_by(i)) < len(versions.weights) for i in training.sampled):
                fault = "A secure sum needs every client to upload the same tensors, and a callback has assigned parts"
                if state.plan.policy is not None:
                    state.plan.policy.refuse_unless_allowed(fault, SINGLE_REPLIES)
                raise FedCVError(f"{fault}.")
            askers = training.askers | dict.fromkeys((UPDATE, BUFFERS), aggregator)
            training.totals |= self._summed.run(exchange, weights, message_for, training.expected, askers, take)
        else:
            messages = ((i, message_for(i)) for i in training.sampled)
            sums = None if readers or training.expected.keys() - {UPDATE, BUFFERS} else (weights, bool(listeners))
            for client_id, reply in self.transport.deliver(exchange, messages, orders.expected, sums):
                take(client_id, reply)
            training.accepted.sort()  # a stack's clients need not be neighbours

        reseed(state.plan.seed, state.round, first, "update", device=server.device)
        if training.accepted:
            state.caller = aggregator
            update, buffers = aggregation.aggregate(server, aggregator)
            for callback in self._each("on_server_update"):
                callback.on_server_update(server, update)
            aggregation.apply(update, buffers)
        for callback in self._each("on_round_end"):
            callback.on_round_end(server)
        aggregation.thaw()
        training.totals.clear()
        return reports

    def _show_reply(self, readers: list[Callback], client_id: int, reply: Message) -> None:
        state = self._state
        self._after_clients(TRAIN, client_id)
        state.training.replying = client_id
        thawed = reply.pop(THAWED, {})
        reply[UPDATE] = Update(reply.get(UPDATE, {}), self.server.parameters, self.versions.frozen)
        for state.caller in readers:
            shown = visible(reply, state.caller, state.plan.summed)
            state.caller.on_reply(self.server, client_id, shown)
            reply.update(shown)
        reply[UPDATE] = {name: change for name, change in reply[UPDATE].items() if name not in self.versions.frozen}
        reply[THAWED], state.training.replying = thawed, None

    def _each(self, hook: str) -> Iterator[Callback]:
        """The callbacks that have a hook, each while it counts as the caller."""
        state, outer = self._state, self._state.caller
        if listeners := having(hook, self._callbacks):
            self._before_hooks(self.server.weights)
        for state.caller in listeners:
            yield state.caller
        state.caller = outer

    def _after_clients(self, exchange: str, client_id: int | None) -> None:
        """The clients of this process have just used the global generators, which the server's hooks draw from."""
        if client_id is not None:
            reseed(self._state.plan.seed, self._state.round, exchange, client_id, "server", device=self.server.device)

    def state_dict(self) -> dict[str, Any]:
        return {
            "round": self._state.round,
            "local": sorted(self._state.local),
            "withheld": sorted(self._state.training.withheld),
            "catalogue": self.versions.state_dict(),
            "traffic": self._state.traffic.state_dict(),
            "callbacks": [callback.state_dict() for callback in self._callbacks],
            **({"started": self._buffering.started} if self._buffering else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state.round, self._state.local = state["round"], set(state["local"])
        self._state.training.withheld = set(state.get("withheld", ()))
        self.versions.load_state_dict(state["catalogue"])
        self._state.traffic.load_state_dict(state["traffic"])
        if self._buffering:
            self._buffering.started = state["started"]
        for callback, saved in zip(self._callbacks, state["callbacks"], strict=True):
            on_cpu = self.server.device.type == "cpu"
            callback.load_state_dict(saved if on_cpu else move_data_to_device(saved, self.server.device))
