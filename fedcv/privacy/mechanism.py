"""What both units of differential privacy share: the budget, the noise, and the gate that every reply passes."""

import math
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from scipy.stats import binom
from torch import Tensor

from fedcv.engine.callback import CLIENT_HOOKS, Callback, Codec, find_summation, having
from fedcv.engine.client.interface import Client
from fedcv.engine.client.snapshot import names_in
from fedcv.engine.message import BUFFERS, SCORES, SCORING, STALLED, TRAIN, UPDATE, Message, Tensors
from fedcv.engine.plan import Plan
from fedcv.engine.server.interface import Server
from fedcv.errors import listing, require
from fedcv.privacy.accounting import noise_for
from fedcv.privacy.libraries import library

BUDGET, NOISY, _ASK_BUDGET = "budget", "noisy_sums", "privacy/budget"
_ROUNDING = 1e-9
_USUAL_TURNS = 0.9  # the quantile of a client's number of rounds that its budget lasts for

Outer = tuple[Tensor, Tensor]
"""Rows [N, A] and [N, B]. Sample i contributes the outer product [A, B] of its two rows."""


class Release(NamedTuple):
    """A noisy sum of contributions that are each at most 1 long.

    Attributes:
        means: The sums, over the number of units in them.
        noise: The deviation of the noise in each value of those.
    """

    means: Tensors
    noise: float


class DifferentialPrivacy(Callback):
    """The base of ``SampleDP`` and ``ClientDP``.

    A client's ledger has the share of its budget that it has spent. Gaussian sums compose exactly: those with
    variances σ² / sᵢ, where the shares sᵢ add up to 1, are together as private as one with σ² (Dong et al., 2022).
    So a server may choose each share as it goes. A solver uses ``left`` and ``ask``, and its client half ``answer``.
    It lists ``budget`` in its ``single_replies``.
    """

    unit: ClassVar[str]
    saved = ("unpaid_rounds",)
    provides = ("differential privacy",)
    single_replies = (BUDGET,)
    means: ClassVar[tuple[str, ...] | None] = ()
    any_device = True

    def __init__(self, epsilon: float, delta: float, public_scores: bool) -> None:
        name = type(self).__name__
        require(0 < epsilon < math.inf, f"{name}: epsilon must be above 0 and finite, not {epsilon}.")
        require(0 < delta < 1, f"{name}: delta must be above 0 and below 1, not {delta}.")
        self.epsilon, self.delta, self.public_scores = epsilon, delta, public_scores

    def setup(self, model: LightningModule) -> None:
        library("dp_accounting")
        self.unpaid_rounds = 0

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, DifferentialPrivacy):
            return "a run has one budget"
        if isinstance(other, Codec):
            return "a codec encodes an update where the noise does not cover it"
        if other.covered(self.unit) is not None:
            return None
        owners = [cls for cls in type(other).__mro__ if cls.__module__ != Callback.__module__]
        functions = [value for cls in owners for value in vars(cls).values() if isinstance(value, FunctionType)]
        names = set().union(*(names_in(function.__code__) for function in functions))
        hooks = [hook for hook in CLIENT_HOOKS if hook != "on_score_start" and having(hook, [other])]
        if names & {"expect", "exchange"} or {"on_request", "on_send"} & set(hooks):
            return f"{type(other).__name__} sends something that the noise does not cover"
        if "weigh" in names:
            return f"{type(other).__name__} weighs clients, and the noise is sized for fixed weights"
        if hooks and self.unit == "sample":
            return (
                f"{type(other).__name__} can read samples in {listing(hooks)}, and does not vouch for that in covered"
            )
        return None

    def turns(self, plan: Plan) -> int:
        """The rounds of training that a client's budget lasts for. After so many, it sits out."""
        rounds = sum(phase.rounds for phase in plan.phases if phase.train)
        return max(1, int(binom.ppf(_USUAL_TURNS, rounds, plan.participation)))

    # The server half

    def left(self, server: Server) -> dict[int, float]:
        """Ask the clients what share of their budget they have, and return those that have any."""
        replies = server.exchange(_ASK_BUDGET, {BUDGET: {"spent": torch.zeros((), dtype=torch.float64)}})
        spent = {client_id: float(reply[BUDGET]["spent"]) for client_id, reply in replies}
        left = {client_id: 1 - share for client_id, share in spent.items() if share < 1 - 10 * _ROUNDING}
        require(
            left or not spent or server.round > 1,
            "Every client has spent its privacy budget before round 1. To grant a new one, move its ledger.json away.",
        )
        self.unpaid_rounds += bool(spent) and not left
        if spent:
            server.log("privacy/spent_before", max(spent.values()))
        return left

    def on_eligibility(self, server: Server) -> None:
        server.exclude(server.samples.keys() - self.left(server).keys())

    def ask(
        self,
        server: Server,
        name: str,
        shapes: Mapping[str, tuple[int, int]],
        share: float,
        clients: Iterable[int],
        given: Message,
    ) -> Release:
        """Run an exchange, which costs each client this share of its budget. Results are on the CPU."""
        require(not server.plan.trains, "A private run either solves for its model or trains it. Remove one phase.")
        asked, price = list(clients), {BUDGET: {"share": torch.tensor(share, dtype=torch.float64)}}
        like = {NOISY: {key: torch.empty(shape) for key, shape in shapes.items()}}
        came = [client_id for client_id, _ in server.exchange(name, like, asked, given | price, exact=True)]
        require(came, f"No client has answered the exchange {name}.")
        units = sum(server.samples[i] for i in came) if self.unit == "sample" else len(came)
        summation = find_summation(server.callbacks)
        among = summation.fewest(len(asked)) if summation and NOISY not in summation.revealed else 1
        noise = noise_for(self.epsilon, self.delta) * (len(came) / among / share) ** 0.5
        return Release({key: total.cpu() / units for key, total in server.sum(NOISY).items()}, noise / units)

    @staticmethod
    def against(summed: bool) -> str:
        if summed:
            return (
                "a server that follows the secure sum's protocol and has no site's help, and anyone who has the model"
            )
        return "the server, the other sites, and anyone who has the model"

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        against = self.against(server.plan.summed)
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
        bits = np.frombuffer(client.secret_bytes(8 * count), np.uint64) >> np.uint64(12)
        return torch.from_numpy((bits + 0.5) / 2**52)

    def noised(self, client: Client, tensors: Tensors, deviation: float) -> Tensors:
        """Each tensor plus secret Gaussian noise."""

        def noise(like: Tensor) -> Tensor:
            """A complex value has two parts, and each gets the whole deviation."""
            draws = torch.special.ndtri(self.uniform(client, like.numel() * (1 + like.is_complex())))
            return (draws.view(torch.complex128) if like.is_complex() else draws).view(like.shape)

        return {name: t + (deviation * noise(t)).to(t) for name, t in tensors.items()}

    def hidden_among(self, client: Client, kind: str) -> int:
        """How many clients at least add their noise to this kind before anyone sees it."""
        summation = find_summation(client.callbacks)
        return summation.hidden_among(client, kind) if summation else 1

    def cover(self, client: Client, kind: str, tensors: Tensors) -> None:
        """Put tensors that have their noise into the reply, past the gate."""
        client.scratch.setdefault(BUDGET, {})[kind] = tensors

    def answer(self, client: Client, shapes: Mapping[str, tuple[int, int]], parts: Iterable[dict[str, Outer]]) -> None:
        """Answer ``ask`` with the sum over batches of samples. A batch may leave out names, which count as zeros.

        A sample's rows must depend on no other sample. Its contribution, over all names, is clipped to length 1.
        Where the unit is the client, it sends the mean.
        """
        share = float(client.received[BUDGET]["share"])
        if client.plan.trains or not self.spend(client, share):
            return
        totals, count = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}, 0
        for part in filter(None, parts):
            rows = {name: (left.cpu().double(), right.cpu().double()) for name, (left, right) in part.items()}
            lengths = torch.stack([a.norm(dim=1) * b.norm(dim=1) for a, b in rows.values()]).norm(dim=0)
            sound, count = lengths.isfinite(), count + len(lengths)
            for name, (left, right) in rows.items():
                totals[name] += left[sound].T @ (right / lengths.clamp(min=1)[:, None])[sound]
        if self.unit == "client":
            totals = {name: total / max(count, 1) for name, total in totals.items()}
        deviation = noise_for(self.epsilon, self.delta) / (share * self.hidden_among(client, NOISY)) ** 0.5
        self.cover(
            client, NOISY, {name: total.float() for name, total in self.noised(client, totals, deviation).items()}
        )

    def on_request(self, client: Client) -> None:
        if client.exchange == _ASK_BUDGET:
            self.cover(client, BUDGET, {"spent": torch.tensor(self._spent(client), dtype=torch.float64)})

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
        require(
            not uncovered,
            f"{type(self).__name__} does not cover {listing(uncovered)} in the exchange {client.exchange}, so "
            f"{client.site.name} has sent nothing.",
        )
        reply.update(client.scratch.get(BUDGET, {}))

    def _spent(self, client: Client) -> float:
        if not client.ledger:
            return 0.0
        require(
            tuple(client.ledger["terms"].tolist()) == self.terms_of(client),
            f"{client.site.name} has spent privacy budget under other terms: another epsilon, delta or unit, or other "
            "numbers of rounds or batches. Restore those; or, to grant a new budget, move its ledger.json away.",
        )
        return float(client.ledger["spent"])


def find_privacy(callbacks: Iterable[Callback]) -> DifferentialPrivacy | None:
    return next((callback for callback in callbacks if isinstance(callback, DifferentialPrivacy)), None)
