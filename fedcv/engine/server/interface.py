"""What a callback's server half sees."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from typing import Any, Protocol

import torch
from torch import Tensor

from fedcv.engine.link import COLLECT
from fedcv.engine.message import JOIN, SCORING, TRAIN, Message, Tensors, to_wire
from fedcv.engine.plan import Phase
from fedcv.engine.query import Query, Sums
from fedcv.engine.server.state import ServerState
from fedcv.engine.totals import KindTotal
from fedcv.errors import FedCVError, listing, require, require_positive, suggestion

_log = logging.getLogger("fedcv")


class Engine(Protocol):
    """What the interface needs of the round behind it."""

    queries: Any

    def exchange(
        self, name: str, asked: list[int], message_for: Callable[[int], Message], expected: Message
    ) -> Iterator[tuple[int, Message]]: ...

    def upload_bytes(self, tensor: Tensor) -> int: ...

    def global_model(self) -> Tensors: ...


class Server:
    """The global model, and the means to talk to the clients.

    Attributes:
        model: A copy of the module, which holds the global weights.
        weights: The global parameters and buffers, in full precision. Only a round's step and ``put`` change them.
        parameters: The parameters among ``weights``.
        samples: Every client's number of training samples, by client id.
        sites: By client id, the name of the real site that holds it. A simulated client is a site by itself.
        speeds: By client id, the samples that it trains on in a second of the simulated clock. Empty without one.
        device: Where its tensors are: on the CPU, unless every callback says ``any_device``.
        plan: The trainer's settings, such as ``rounds``, ``seed``, ``participation`` and ``wire``.
    """

    def __init__(self, state: ServerState, engine: Engine) -> None:
        self._state, self._engine, self._versions = state, engine, state.versions
        self.model, self.plan, self.callbacks, self.traffic = state.model, state.plan, state.callbacks, state.traffic
        self.weights, self.parameters, self.samples = state.versions.weights, state.versions.parameters, state.samples
        self.sites, self.speeds, self.device = state.sites, state.speeds, state.model.device
        self._warned: set[str] = set()

    @property
    def round(self) -> int:
        """The round in progress, from 1. Between rounds, the last one finished."""
        return self._state.round

    @property
    def phase(self) -> Phase:
        return self.plan.locate(self.round)[0]

    def log(self, name: str, value: float) -> None:
        """Add a value to this round's row of metrics."""
        self._state.logs[name] = float(value)

    # Who trains

    @property
    def eligible(self) -> list[int]:
        """The clients that may train this round."""
        return sorted(self.samples.keys() - self._state.excluded)

    def exclude(self, clients: Iterable[int]) -> None:
        """Keep these clients from training this round. In ``on_eligibility``, others are sampled in their place."""
        self._state.excluded.update(self._clients(clients))

    @property
    def sampled(self) -> list[int]:
        """The clients asked to train. Assign to it in ``on_sample``, or at the latest in ``on_round_start``."""
        return self._state.training.sampled

    @sampled.setter
    def sampled(self, clients: Iterable[int]) -> None:
        chosen = list(dict.fromkeys(self._clients(clients)))
        barred = self._state.excluded.intersection(chosen)
        require(not barred, f"server.sampled: client {listing(sorted(barred))} is not in server.eligible.")
        self._state.training.sampled = chosen

    @property
    def accepted(self) -> list[int]:
        """The clients whose training replies have been accepted."""
        return self._state.training.accepted

    def set_local_work(self, client_id: int, epochs: int | None = None, steps: int | None = None) -> None:
        """Have one client train this round for so many epochs or optimiser steps, in place of the phase's."""
        require((epochs is None) != (steps is None), "server.set_local_work needs either epochs or steps.")
        require_positive("server.set_local_work", epochs=epochs, steps=steps)
        unit, count = ("epochs", epochs) if steps is None else ("steps", steps)
        require(count == int(count or 0), f"server.set_local_work: {unit} must be a whole number, not {count}.")
        self._state.local_work[self._clients([client_id])[0]] = {unit: torch.tensor(int(count or 0), dtype=torch.int32)}

    # What is shared

    @property
    def local(self) -> set[str]:
        """The tensors that are never shared."""
        return self._state.local

    @property
    def withheld(self) -> set[str]:
        """The tensors that clients do not upload this round, ``local`` among them."""
        return self._state.training.withheld

    @property
    def frozen(self) -> Set[str]:
        """The parameters that need no gradient, and that no client's module has changed. No callback changes them."""
        return self._versions.frozen

    @property
    def shared(self) -> Tensors:
        """The global parameters that clients upload this round. Final from ``Stage.RAW_GRADIENTS`` on."""
        withheld, frozen = self.withheld, self.frozen
        return {n: tensor for n, tensor in self.parameters.items() if n not in withheld and n not in frozen}

    def withhold(self, names: Iterable[str], always: bool = False) -> None:
        """Have clients keep these tensors to themselves this round.

        They continue training their own copies, and upload the accumulated change when next asked.
        With ``always`` the tensors are local for the rest of the run, and are not downloaded either.
        """
        names = self._known(names)
        self.withheld.update(names)
        if always:
            self.local.update(names)

    def assign(self, client_id: int, trains: Iterable[str], reads: Iterable[str] = ()) -> None:
        """From now on, send a client only these tensors, and have it upload only those that it trains.

        Each tensor is averaged over the clients that upload it. A client that trains none sits rounds out.
        """
        self._versions.assign(client_id, self._known(trains), self._known(reads))

    def held_by(self, client_id: int) -> Set[str]:
        """The tensors that a client trains or reads: all, unless some were assigned."""
        return self._versions.held_by(client_id)

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        """Set global tensors that the server works out itself, such as statistics. Not while replies come in."""
        names = self._known(tensors)
        if frozen := sorted((names & self.frozen) - self._warned):
            _log.warning("server.put leaves %s frozen. What a callback sets must be a buffer.", listing(frozen))
            self._warned.update(frozen)
        for name in names - self.frozen:
            self.weights[name].copy_(tensors[name].detach())
        self._versions.note_changed(names)

    def version(self, name: str) -> int:
        """How often a global tensor has changed, by a round's step or by ``put``."""
        return self._versions.version(name)

    def upload_bytes(self, name: str) -> int:
        """What one client's change of a tensor takes on the wire, under the run's codec. A frozen one takes nothing."""
        if name not in self.parameters:
            return self.weights[name].nbytes
        return 0 if name in self.frozen else self._engine.upload_bytes(self.parameters[name])

    def global_model(self) -> Tensors:
        """The model for a site that did not train, as ``on_global_model`` completes it."""
        return self._engine.global_model()

    # The training exchange

    def send(self, kind: str, tensors: Mapping[str, Tensor], to: int | None = None, exact: bool = False) -> None:
        """Add tensors to this round's training message, for all clients or for one.

        Floats are rounded to the wire's type unless ``exact``.
        """
        sent = to_wire(tensors, None if exact else self.plan.wire)
        self._state.training.outbox[to].setdefault(kind, {}).update(sent)

    def expect(self, kind: str, like: Mapping[str, Tensor]) -> None:
        """Require this round's replies to hold tensors with these names and shapes. Others are dropped."""
        self._state.training.expected.setdefault(kind, {}).update(like)
        self._state.training.askers[kind] = self._state.caller

    def weigh(self, factor: float, client_id: int | None = None) -> None:
        """Count a client's samples ``factor`` times in this round's means. In ``on_reply``, it is the one replying."""
        require(0 < factor < float("inf"), f"A reply's weight must be above 0 and finite, not {factor}.")
        training, caller = self._state.training, self._state.caller
        require(
            not self.plan.private or getattr(caller, "adds_noise", False),
            f"{type(caller).__name__} weighs clients, and differential privacy sizes its noise for fixed weights.",
        )
        require(
            training.replying is None or not self.plan.summed,
            "Under a secure sum, clients apply their own weights. So server.weigh must come before on_reply.",
        )
        if (client_id := training.replying if client_id is None else client_id) is None:
            _log.warning("Outside on_reply, server.weigh has no effect without a client's id.")
            return
        training.factors.setdefault(self._clients([client_id])[0], []).append(factor)

    def weight(self, client_id: int) -> float:
        """What a client counts in this round's means: its samples, times the factors given to ``weigh``."""
        return self._state.training.weight(client_id, self.samples[client_id])

    def damp(self, names: Iterable[str], weight: float) -> None:
        """Scale this round's step for these tensors, after every ``on_server_update`` has shaped it."""
        self._state.training.damping |= dict.fromkeys(names, weight)

    # Queries

    def ask(
        self,
        query: Query,
        clients: Iterable[int] | None = None,
        parts: Mapping[int, Container[int]] | None = None,
        share: float = 1.0,
    ) -> Sums:
        """A query's totals over the clients that answer it. One that does not is left out for the rest of the round.

        Args:
            query: Its class must be among the callback's ``queries``.
            clients: Whom to ask. By default, all that are ``present``.
            parts: By client, the keys that it is sent of the query's dicts, such as the views that it holds.
            share: Under differential privacy, its share of the budget that was left when this round began.
        """
        asked = self.samples if clients is None else self._clients(clients)
        return self._engine.queries.ask(query, asked, parts, share)

    def can_ask(self) -> bool:
        """Whether queries can be answered in this round. They cannot once a privacy budget is spent."""
        return self._engine.queries.can_ask()

    @property
    def present(self) -> list[int]:
        """The clients that queries go to."""
        return sorted(self.samples.keys() - self._state.left_out)

    def leave_out(self, clients: Iterable[int]) -> None:
        """Send these clients no more queries in this round."""
        self._state.left_out.update(self._clients(clients))

    # Other exchanges, and totals

    def exchange(
        self,
        name: str,
        expect: Message,
        clients: Iterable[int] | None = None,
        send: Message | Callable[[int], Message] | None = None,
        with_weights: bool = False,
        exact: bool = False,
    ) -> Iterator[tuple[int, Message]]:
        """Run an exchange besides training, which clients answer in ``on_request``. It is over when this returns.

        ``sum`` and ``mean`` then give its totals.

        Args:
            name: What clients see as ``client.exchange``.
            expect: By kind, tensors with the names and shapes that a reply must have.
            clients: Whom to ask. By default, all.
            send: By kind, tensors to send to each; or a function that gives those from a client's id.
            with_weights: Also send the global model. Without it, a client's model has only what the client keeps;
                its other tensors have their initial values.
            exact: Do not round what is sent to the wire's type.

        Returns:
            The ids of the clients whose replies were accepted, each with the callback's ``single_replies`` of it.
        """
        taken = (JOIN, TRAIN, COLLECT, *SCORING)
        require(name not in taken, f"server.exchange: {name} is the name of one of the engine's.")

        def packed(message: Message) -> Message:
            return {kind: to_wire(tensors, None if exact else self.plan.wire) for kind, tensors in message.items()}

        common = {} if callable(send) else packed(send or {})

        def message_for(client_id: int) -> Message:
            weights = self._versions.lacking(client_id, self.local) if with_weights else {}
            return {**(packed(send(client_id)) if callable(send) else common), **weights}

        asked = sorted(self.samples if clients is None else set(map(int, clients)))
        return self._engine.exchange(name, asked, message_for, expect)

    def sum(self, kind: str) -> Tensors:
        """The plain sum of a kind over the accepted replies, or zeros if there are none.

        The replies are those of this callback's latest exchange in the round that expected the kind, or else those of
        training. Floats are summed in FP32, or in FP64 if that is what was expected. Integers are summed exactly.
        """
        totals = self._state.training.totals
        if (total := self._exchanged(kind) or totals.get(kind)) is None:
            raise FedCVError(
                f"server.sum: no replies have been asked for {kind} in this round.{suggestion(kind, totals)} "
                "Expect it in on_round_start and sum it after training, or sum it after an exchange."
            )
        return total.sum()

    def mean(self, kind: str, weighted: bool = True) -> Tensors:
        """The mean of a kind over the accepted replies, by samples if ``weighted``. Empty if there are none.

        The replies are those of training, or else of this callback's latest exchange that expected the kind.
        """
        total = self._state.training.totals.get(kind) or self._exchanged(kind)
        return {} if total is None else total.mean(weighted)

    def _exchanged(self, kind: str) -> KindTotal | None:
        return self._state.exchanged.get((id(self._state.caller), kind))

    def _known(self, names: Iterable[str]) -> set[str]:
        names = set(names)
        if unknown := names - self.weights.keys():
            raise FedCVError(f"The model has no {listing(sorted(unknown))}.")
        return names

    def _clients(self, clients: Iterable[int]) -> list[int]:
        ids = [int(client_id) for client_id in clients]
        if unknown := set(ids) - self.samples.keys():
            raise FedCVError(f"There is no client {listing(sorted(unknown))}. The ids are {listing(self.samples)}.")
        return ids
