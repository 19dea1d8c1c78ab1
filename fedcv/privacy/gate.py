"""The check that every reply passes at its site, whatever the server has asked for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from fedcv.data.policy import SAMPLES, SINGLE_REPLIES, Refusal, SitePolicy
from fedcv.engine.callback import Callback
from fedcv.engine.client.interface import Client
from fedcv.engine.link import COLLECT
from fedcv.engine.message import BUFFERS, SCORES, SCORING, STALLED, THAWED, TRAIN, UPDATE, Message, Tensors
from fedcv.engine.roles import find_summation
from fedcv.engine.server.interface import Server
from fedcv.errors import listing
from fedcv.privacy.secure_server import PROTOCOL

SECURE_SUM, MINIMUM_COUNT, NOISE = "secure_sum", "minimum_count", "differential_privacy"

PUBLIC_COUNTS = ("views", "labelled", "budget", "steps")
"""The kinds that say how much a client has or has done, and nothing of any sample: single numbers, or flags."""


class Passage(NamedTuple):
    """What a reply held before a secure sum hid it.

    Attributes:
        shapes: By kind, those of its tensors.
        samples: The client's samples behind it.
        fewest: For a query under a minimum count, the fewest samples of all sites behind a row of its total.
    """

    query: str | None
    shapes: dict[str, list[list[int]]]
    samples: int
    fewest: int | None
    protection: list[str]


_passages: ContextVar[dict[int, Passage] | None] = ContextVar("passages", default=None)


@contextmanager
def passages() -> Iterator[dict[int, Passage]]:
    """Gathers, by client id, what passes the gate inside."""
    token = _passages.set(found := dict[int, Passage]())
    try:
        yield found
    finally:
        _passages.reset(token)


class Gate(Callback):
    """Raises ``Refusal`` in place of a reply that the policy does not permit. Only a secure sum comes after it."""

    single_replies = ()
    any_device = True

    def __init__(self, policy: SitePolicy) -> None:
        self.policy = policy

    def on_send(self, client: Client, reply: Message) -> None:
        if client.exchange == TRAIN and not (client.phase.train and client.round <= client.plan.rounds):
            raise Refusal(f"The server has asked for training in round {client.round}, in which this run has none.")
        sent = {kind: held for kind, held in reply.items() if held and kind not in (SCORES, STALLED, PROTOCOL)}
        data = {kind: held for kind, held in sent.items() if not _is_public(kind, held)}
        samples = _samples_trained_on(client) if client.exchange == TRAIN else client.site.samples
        if not client.plan.private:  # its own gate lets nothing pass without noise
            self._check_samples(client, data, samples)
        masked = self._check_masked(client, data)
        if (found := _passages.get()) is not None:
            shapes = {kind: [list(tensor.shape) for tensor in held.values()] for kind, held in sent.items()}
            query = client.query.kind if client.query else None
            counted = self.policy.fewest > 1 and not client.plan.private
            held = {SECURE_SUM: masked, MINIMUM_COUNT: counted, NOISE: client.plan.private}
            protection = [name for name in held if held[name] and data]
            found[client.id] = Passage(query, shapes, samples if data else 0, client.samples_behind, protection)

    def _check_samples(self, client: Client, data: Message, samples: int) -> None:
        known = {UPDATE, BUFFERS, THAWED} if client.exchange in (TRAIN, COLLECT) else set()
        known.update([client.query.kind] if client.query else [])
        known.update(kind for callback in client.callbacks for kind in callback.covered("sample") or ())
        if unknown := [kind for kind in data if kind not in known]:
            self.policy.refuse_unless_allowed(
                f"A callback would send {listing(unknown)} in the exchange {client.exchange}. The site cannot tell how "
                "many samples stand behind that, so it may reveal a single one. It can for a sum from a fedcv.Query",
                SAMPLES,
            )
        if (data or client.plan.asynchronous) and client.exchange == TRAIN and 0 < samples < self.policy.fewest:
            self.policy.refuse_unless_allowed(
                f"The update of {client.site.name} would come from only {samples} of its samples, and could be turned "
                f"back into them. The minimum is {self.policy.minimum}: raise the batch size, or the local steps",
                SAMPLES,
            )

    def _check_masked(self, client: Client, data: Message) -> bool:
        """Whether a secure sum will hide all of it."""
        summation = find_summation(client.callbacks)
        hides = summation is not None and PROTOCOL in client.received and client.exchange not in SCORING
        if bare := [kind for kind in data if not (summation and hides) or kind in summation.revealed]:
            self.policy.refuse_unless_allowed(
                f"The server has asked for {listing(bare)} in the exchange {client.exchange} without a secure sum, "
                f"which would show it the reply of {client.site.name} alone",
                SINGLE_REPLIES,
            )
        unfit = [f"{name}, which began frozen and has changed" for name in data.get(THAWED, ())]
        unfit += [f"the complex {name}" for held in data.values() for name, t in held.items() if t.is_complex()]
        if unfit:
            reason = f"A secure sum cannot carry {unfit[0]}, so the server would see each client's own update"
            self.policy.refuse_unless_allowed(reason, SINGLE_REPLIES)
        return not bare

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        words = {
            SECURE_SUM: "a secure sum" + ", in which each of two sites can work out the other's part" * _two(server),
            MINIMUM_COUNT: f"a minimum count of {self.policy.minimum}",
            NOISE: "differential privacy",
        }
        summary["remarks"]["protection"] = "; ".join(words[name] for name in summary["protection"]) or "none"


def _two(server: Server) -> bool:
    return len(set(server.sites.values())) == 2


def _is_public(kind: str, tensors: Tensors) -> bool:
    return kind in PUBLIC_COUNTS and all(t.ndim == 0 or t.dtype == torch.bool for t in tensors.values())


def _samples_trained_on(client: Client) -> int:
    """At least so many. A loader that does not state its batch size is taken to cut even batches."""
    loader: Any = client.site.train
    size = getattr(loader, "batch_size", None) or math.ceil(client.site.samples / len(loader))
    return min(client.site.samples, client.steps * client.plan.accumulate_grad_batches * size)
