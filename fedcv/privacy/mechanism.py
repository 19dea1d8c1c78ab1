"""What both units of differential privacy share: the budget, the noise, and the gate that every reply passes."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from scipy.stats import binom
from torch import Tensor

from fedcv.data.policy import Refusal
from fedcv.engine.callback import CLIENT_HOOKS, Callback, having
from fedcv.engine.client.interface import Client
from fedcv.engine.message import BUFFERS, SCORES, SCORING, STALLED, TRAIN, UPDATE, Message, Tensors
from fedcv.engine.plan import Plan
from fedcv.engine.query import Batch, Query, Summands, Sums
from fedcv.engine.roles import Codec, Guard, Request, find_summation
from fedcv.engine.server.interface import Server
from fedcv.errors import listing, require
from fedcv.privacy.accounting import noise_for
from fedcv.privacy.libraries import library
from fedcv.privacy.primitives import KEY, key_stream

BUDGET, ASK_BUDGET = "budget", "privacy/budget"
_NEW_BUDGET = "To grant a new budget, move ledger.json away from the site's keys, or a simulation's folder."
SPENT = f"has spent its privacy budget before round 1. New records have their own. {_NEW_BUDGET}"
_MANY, _IN_THE_CACHE, _ONE = 2**12, 2**15, np.float64(1).view(np.uint64)
_ROUNDING = 1e-9
_USUAL_TURNS = 0.9  # the quantile of a client's number of rounds that its budget lasts for


class DifferentialPrivacy(Guard):
    """The base of ``SampleDP`` and ``ClientDP``.

    A client's ledger has the share of its budget that it has spent. Gaussian sums compose exactly: those with
    variances σ² / sᵢ, where the shares sᵢ add up to 1, are together as private as one with σ² (Dong et al., 2022).
    So a server may choose each share as it goes, and a query says which share it takes.
    """

    unit: ClassVar[str]
    saved = ("unpaid_rounds", "against_a_site")
    provides = ("differential privacy",)
    single_replies = (BUDGET,)
    means: ClassVar[tuple[str, ...] | None] = ()
    any_device = True
    adds_noise = True

    def __init__(self, epsilon: float, delta: float, public_scores: bool) -> None:
        name = type(self).__name__
        require(0 < epsilon < math.inf, f"{name}: epsilon must be above 0 and finite, not {epsilon}.")
        require(0 < delta < 1, f"{name}: delta must be above 0 and below 1, not {delta}.")
        self.epsilon, self.delta, self.public_scores = epsilon, delta, public_scores

    def setup(self, model: LightningModule) -> None:
        library("dp_accounting")
        self.unpaid_rounds = 0
        self.against_a_site = True
        """Whether shared noise holds against a site too. It does not in a run that version 0.1.0 began."""
        self._round, self._left, self._unplanned = 0, dict[int, float](), 1.0

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, DifferentialPrivacy):
            return "a run has one budget"
        if isinstance(other, Codec):
            return "a codec encodes an update where the noise does not cover it"
        if other.queries and not any(query.bound for query in other.queries):
            return f"no query of {type(other).__name__} has a bound on one sample's contribution"
        if other.covered(self.unit) is not None:
            return None
        name = type(other).__name__
        hooks = [hook for hook in CLIENT_HOOKS if hook != "on_score_start" and having(hook, [other])]
        if type(other).covered is not Callback.covered or {"on_request", "on_send"} & set(hooks):
            return f"{name} sends something that the noise does not cover"
        if hooks and self.unit == "sample":
            return f"{name} can read samples in {listing(hooks)}, and does not declare in covered that it keeps none"
        return None  # the site checks what it sends, and the server refuses to weigh clients for it

    def turns(self, plan: Plan) -> int:
        """The rounds of training that a client's budget lasts for. After so many, it sits out."""
        rounds = sum(phase.rounds for phase in plan.phases if phase.train)
        return max(1, int(binom.ppf(_USUAL_TURNS, rounds, plan.participation)))

    # The server half

    def left(self, server: Server) -> dict[int, float]:
        """Ask the clients what share of their budget they have, and return those that have any."""
        spent = self._ask_spent(server)
        left = _unspent(spent)
        require(
            left or not spent or server.round > 1,
            "Every client has spent its privacy budget before round 1. To grant a new one, move ledger.json away.",
        )
        self.unpaid_rounds += bool(spent) and not left
        if spent:
            server.log("privacy/spent_before", max(spent.values()))
        return left

    def on_eligibility(self, server: Server) -> None:
        server.exclude(server.samples.keys() - self.left(server).keys())

    def can_ask(self, server: Server) -> bool:
        """The first call in a round finds the budget that the round's queries share, and the clients that have any."""
        if self._round != server.round:
            self._round, self._left, self._unplanned = server.round, self.left(server), 1.0
            server.leave_out(server.samples.keys() - self._left.keys())
        return bool(self._left)

    def ask(self, server: Server, request: Request) -> Sums | None:
        """After a failed attempt, which its clients have paid for, this and the later queries share what is left."""
        query, name = request.query, type(request.query).__name__
        require(not server.plan.trains, "A private run either solves for its model or trains it. Remove one phase.")
        require(query.bound, f"A private run cannot ask for {name}, which has no bound on one sample's contribution.")
        require(
            request.share <= self._unplanned + _ROUNDING,
            f"{name} would take this round's queries over the privacy budget. Give each server.ask its share of it.",
        )
        if not (left := min(self._left.get(client_id, 0.0) for client_id in request.clients)):
            zeros = {key: total.zeros(server.device) for key, total in query.totals(server.model).items()}
            return Sums(zeros, sum(server.samples[client_id] for client_id in request.clients), math.inf)
        share = left * min(1.0, request.share / self._unplanned)
        if (sums := request.send({BUDGET: {"share": torch.tensor(share, dtype=torch.float64)}})) is None:
            self._left = _unspent(self._ask_spent(server))
            server.leave_out(set(request.clients) & request.missing - self._left.keys())
            return None
        self._left, self._unplanned = {i: own - share for i, own in self._left.items()}, self._unplanned - request.share
        came, summation = len(request.clients) - len(request.missing), find_summation(server.callbacks)
        among = summation.hidden_in_query(server, request.clients) if summation and summation.shares_noise else 1
        scale = sums.samples / max(came, 1) if self.unit == "client" else 1  # there each client has sent its mean
        noise = (query.bound or 0) * noise_for(self.epsilon, self.delta) * (came / among / share) ** 0.5
        return Sums({key: scale * total for key, total in sums.items()}, sums.samples, scale * noise, share)

    def _ask_spent(self, server: Server) -> dict[int, float]:
        replies = server.exchange(ASK_BUDGET, {BUDGET: {"spent": torch.zeros((), dtype=torch.float64)}})
        return {client_id: float(reply[BUDGET]["spent"]) for client_id, reply in replies}

    @staticmethod
    def against(shared: bool, a_site: bool) -> str:
        if not shared:
            return "the server, the other sites, and anyone who has the model"
        help = ", even with one site's help" if a_site else " and has no site's help"
        return f"a server that follows the secure sum's protocol{help}, and anyone who has the model"

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        against = self.against(shares_noise(server.callbacks), self.against_a_site)
        summary["privacy"] = {"epsilon": self.epsilon, "delta": self.delta, "unit": self.unit, "against": against}
        summary["remarks"]["privacy"] = f"ε {self.epsilon:g} at δ {self.delta:g} for one {self.unit}, against {against}"
        summary["remarks"]["public"] = "the numbers of samples, and the names of sites, classes, views and columns" + (
            "; and all scores, which have no noise" if summary["metrics"] else ". Scores stayed at the sites"
        )
        if self.unpaid_rounds:
            summary["remarks"]["budget"] = f"it ran out, so {self.unpaid_rounds} of the rounds learnt nothing"

    # The client half

    def terms_of(self, client: Client) -> tuple[float, ...]:
        """What a share of the budget buys. Shares under other terms cannot be added to these."""
        return self.epsilon, self.delta, float(self.unit == "client")

    def spend(self, client: Client, share: float) -> bool:
        """Enter a share in the ledger, if the budget has it left."""
        spent = self._spent(client) + share
        if affordable := share > 0 and spent <= 1 + _ROUNDING:
            terms = torch.tensor(self.terms_of(client), dtype=torch.float64)
            client.ledger.update(terms=terms, spent=terms.new_tensor(spent))
        return affordable

    def uniform(self, client: Client, count: int) -> Tensor:
        """Secret numbers [count] in (0, 1), in FP64."""
        secret = client.secret_bytes(8 * count) if count < _MANY else key_stream(client.secret_bytes(KEY), 8 * count)
        ones_to_twos = (np.frombuffer(secret, np.uint64) >> np.uint64(12) | _ONE).view(np.float64)
        return torch.from_numpy(ones_to_twos).sub_(1 - 2**-53)  # exactly (52 bits + 1/2) / 2⁵²

    def noised(self, client: Client, tensors: Tensors, deviation: float) -> Tensors:
        """Each tensor plus secret Gaussian noise."""
        sizes = [t.numel() * (1 + t.is_complex()) for t in tensors.values()]  # both parts get the whole deviation
        wide = any(t.dtype in (torch.float64, torch.complex128) for t in tensors.values())
        noise = torch.empty(sum(sizes), dtype=torch.float64 if wide else torch.float32)
        for block in noise.split(_IN_THE_CACHE):
            block.copy_(self.uniform(client, len(block)).mul_(2).sub_(1).erfinv_().mul_(deviation * 2**0.5))
        return {
            name: t + (torch.complex(*part.view(2, -1)) if t.is_complex() else part).view(t.shape).to(t)
            for (name, t), part in zip(tensors.items(), noise.split_with_sizes(sizes), strict=True)
        }

    def hidden_among(self, client: Client, kind: str) -> int:
        """How many clients at least add their noise to this kind before anyone sees it."""
        summation = find_summation(client.callbacks)
        return summation.hidden_among(client, kind) if summation and summation.shares_noise else 1

    def cover(self, client: Client, kind: str, tensors: Tensors) -> None:
        """Put tensors that have their noise into the reply, past the gate."""
        client.scratch.setdefault(BUDGET, {})[kind] = tensors

    def answer(self, client: Client, query: Query) -> None:
        """Where the unit is the client, it sends the mean over its samples."""
        share = float(client.received[BUDGET]["share"])
        if not query.bound or client.plan.trains or not self.spend(client, share):
            return
        batches = (_clipped(batch, query.bound) for batch in query.batches(client) if batch)
        totals = query.add_up(client, batches, torch.float64)
        if self.unit == "client":
            totals = {name: total / client.site.samples for name, total in totals.items()}
        deviation = noise_for(self.epsilon, self.delta) / (share * self.hidden_among(client, query.kind)) ** 0.5
        noisy = self.noised(client, totals, query.bound * deviation)
        self.cover(client, query.kind, {name: total.float() for name, total in noisy.items()})

    def on_request(self, client: Client) -> None:
        if client.exchange == ASK_BUDGET:
            spent = self._spent(client)
            if client.identity is not None and client.round == 1 and not _unspent({client.id: spent}):
                raise Refusal(f"{client.site.name} {SPENT}")
            self.cover(client, BUDGET, {"spent": torch.tensor(spent, dtype=torch.float64)})

    def on_send(self, client: Client, reply: Message) -> None:
        """The gate. Logs and buffers stay here, and anything else that has no noise is an error."""
        if client.exchange in SCORING:
            if client.identity is not None and not self.public_scores:
                reply[SCORES] = {}
            return
        for kind in (SCORES, STALLED, *([UPDATE] if client.exchange == TRAIN else [])):
            reply.pop(kind, None)
        allowed = {kind for callback in client.callbacks for kind in callback.covered(self.unit) or ()}
        if client.exchange == TRAIN:
            reply[BUFFERS] = {name: torch.zeros_like(change) for name, change in reply.get(BUFFERS, {}).items()}
            allowed.add(BUFFERS)
        uncovered = [kind for kind, tensors in reply.items() if tensors and kind not in allowed]
        if uncovered:
            raise Refusal(
                f"{type(self).__name__} does not cover {listing(uncovered)} in the exchange {client.exchange}, so "
                f"{client.site.name} has sent nothing. Remove the callback that sends that."
            )
        reply.update(client.scratch.get(BUDGET, {}))

    def _spent(self, client: Client) -> float:
        if not client.ledger:
            return 0.0
        if tuple(client.ledger["terms"].tolist()) != self.terms_of(client):
            raise Refusal(
                f"{client.site.name} has spent privacy budget under other terms: another epsilon, delta or unit, or "
                f"other numbers of rounds or batches. Restore those. {_NEW_BUDGET}"
            )
        return float(client.ledger["spent"])


def _unspent(spent: dict[int, float]) -> dict[int, float]:
    return {client_id: 1 - share for client_id, share in spent.items() if share < 1 - 10 * _ROUNDING}


def _clipped(batch: Batch, bound: float) -> Batch:
    """Each sample's summands, together no longer than the bound. A sample with any that is not finite is left out."""
    require(all(part.samples is None for part in batch.values()), "Summands that are sums cannot be private.")
    lengths = torch.stack([_lengths(part) for part in batch.values()]).norm(dim=0)
    factors = bound / lengths.clamp(min=bound)
    return {name: part.scaled(factors).only(lengths.isfinite()) for name, part in batch.items()}


def _lengths(part: Summands) -> Tensor:
    """[B], or for a sum of outer products an upper bound."""
    values = part.values.to_dense().double()
    if part.times is None:
        lengths = values.reshape(len(values), -1).norm(dim=1)
    else:
        lengths = (values.norm(dim=-1) * part.times.double().norm(dim=-1)).reshape(len(values), -1).sum(1)
    return lengths.where(part.groups() >= 0, 0)


def shares_noise(callbacks: Iterable[Callback]) -> bool:
    summation = find_summation(callbacks)
    return summation is not None and summation.shares_noise


def find_privacy(callbacks: Iterable[Callback]) -> DifferentialPrivacy | None:
    return next((callback for callback in callbacks if isinstance(callback, DifferentialPrivacy)), None)
