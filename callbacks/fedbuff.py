"""FedBuff, buffered asynchronous aggregation (Nguyen et al., AISTATS 2022)."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from lightning.pytorch import LightningModule

from callbacks.scaffold import Scaffold
from fedcv import Asynchronous, Callback, Server, Tensors
from fedcv.errors import listing, require, require_non_negative, require_positive


class FedBuff(Asynchronous):
    """The server steps once K clients have finished, by η Σ pᵢ sᵢ Δᵢ, and they start again from the new model.

    pᵢ is a client's share of the buffer's samples, and sᵢ = (1 + τᵢ)^−a for the τᵢ steps that it has missed.
    A round is one step. trainer.participation is the share of the clients that train at any time.

    A finished client keeps its update until the buffer is full. The server then collects those together, so a secure
    sum hides them. It is refused beside differential privacy, whose noise is sized for equal turns.

    A real site's clients finish together, and under a secure sum a buffer holds at least two sites. If one then drops
    out, the server stops, and resumes when restarted. Scores that need a busy site are left out until the last round.
    Under trainer.monitor, or with local layers, scoring waits for that site, so raise trainer.evaluate_every.

    Args:
        buffer: K. By default, half of the clients that train at any time. With all of them, this is FedAvg.
        lr: The server's rate η.
        discount: The exponent a.
    """

    saved = ("counted",)
    single_replies = ()
    means = ("update", "buffers")
    any_device = True

    def __init__(self, buffer: int | None = None, lr: float = 1.0, discount: float = 0.5) -> None:
        require_positive("FedBuff", buffer=buffer, lr=lr)
        require_non_negative("FedBuff", discount=discount)
        self.buffer, self.lr, self.discount = buffer, lr, discount

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, Scaffold):
            return "SCAFFOLD's c must be the mean of the clients' own, and stale replies count for less"
        return super().conflict(other)

    def setup(self, model: LightningModule) -> None:
        self.counted: set[int] = set()

    def buffer_size(self, server: Server) -> int:
        at_once = max(1, round(server.plan.participation * len(server.samples)))
        require(
            (self.buffer or 1) <= at_once,
            f"FedBuff: a buffer of {self.buffer} cannot fill, as only {at_once} of the clients train at any time. "
            "Lower it, or raise trainer.participation.",
        )
        return self.buffer or math.ceil(at_once / 2)

    def on_buffer_full(self, server: Server, staleness: Mapping[int, int]) -> None:
        self.scales = {client_id: (1 + missed) ** -self.discount for client_id, missed in staleness.items()}
        for client_id, scale in self.scales.items():
            server.weigh(scale, client_id)
        server.log("staleness", fmean(staleness.values() or [0]))

    def aggregate(self, server: Server) -> Tensors:
        """The means are over Σ pᵢ sᵢ. Buffers stay so, and the parameters' step shrinks by it."""
        self.counted.update(server.accepted)
        weights = {client_id: server.weight(client_id) for client_id in server.accepted}
        rate = self.lr * sum(weights.values()) / sum(weight / self.scales[i] for i, weight in weights.items())
        return {name: rate * change for name, change in server.mean("update").items()} | server.mean("buffers")

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        if never := set(server.sites.values()) - {server.sites[client_id] for client_id in self.counted}:
            summary["remarks"]["unheard"] = f"the run ended before any update of {listing(sorted(never))} counted"
