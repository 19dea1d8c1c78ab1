"""Contrast between views against the whole federation, not against a client's own samples."""

from itertools import combinations
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedclust import SpectralClient
from fedclust.scenarios import MIN_GROUP
from fedcv import Callback, Client, Message, Server, Tensors, losses
from fedcv.errors import require, require_positive


class SpectralContrast(Callback):
    """Brings the views of a sample together, and spreads all samples of the federation apart (``losses.spectral``).

    InfoNCE takes its negatives from the batch, so a client with two classes tears each of them apart. Here the
    negatives are each view's mean [d] and second moment [d, d] over all multi-view samples, which the server adds up
    from the clients' sums. They are a round old, so a client corrects them by how far its own have moved since.

    Args:
        repulsion: How hard samples are spread. Less gives fewer, tighter groups. It is scaled by half the clusters.
    """

    saved = ("moments",)
    terms = ("spectral",)
    provides = ("contrast between views",)

    def __init__(self, repulsion: float = 0.5) -> None:
        require_positive("SpectralContrast", repulsion=repulsion)
        self.repulsion = repulsion

    def setup(self, model: LightningModule) -> None:
        require(
            isinstance(model, SpectralClient), "SpectralContrast needs fedclust.SpectralClient: use method/h2_fast."
        )
        assert isinstance(model, SpectralClient)
        self._views, self._width = max(2, len(model.widths)), model.embedding_dim
        self._strength = self.repulsion * model.num_clusters / 2
        self.moments = self._no_sums()

    def _no_sums(self, device: torch.device | str = "cpu") -> Tensors:
        """For each view, Σ [h, 1] [h, 1]ᵀ, which holds the count and both moments."""
        return {"sums": torch.zeros(self._views, self._width + 1, self._width + 1, device=device)}

    def on_round_start(self, server: Server) -> None:
        self._totals = self._no_sums()
        server.send("moments", self.moments, exact=True)
        server.expect("moments", self._totals)

    def on_train_start(self, client: Client) -> None:
        client.scratch["moments"] = self._no_sums(client.model.device)

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        views, present = client.outputs["views"], client.outputs["present"]
        if len(views) < 2:
            return {}
        counts = present.sum(1)
        own = self._no_sums(client.model.device)["sums"]
        with torch.autocast(own.device.type, enabled=False):
            for view, embeddings in views.items():
                rows = torch.nn.functional.pad(embeddings.detach(), (0, 1), value=1.0)[present[:, view] & (counts > 1)]
                own[view] = rows.T @ rows
        client.scratch["moments"]["sums"] += own

        shared, before = client.received["moments"]["sums"], client.state["moments"].get("sums", own)
        moved = _mean(shared) + (_mean(own) - _mean(before)) * (_count(own) * _count(before) > 0)
        now = torch.where(_count(shared) > 0, moved, _mean(own))
        known = now[:, -1, -1].sum().clamp(min=1)  # how many views have statistics
        means, moment = now[:, -1, :-1], now[:, :-1, :-1].sum(0) / known
        weights = 2 / (counts * (counts - 1)).clamp(min=1)  # a sample counts once, however many pairs it has
        each = [
            losses.spectral(views[a], views[b], means[[a, b]], moment, self._strength) * (present[:, a] & present[:, b])
            for a, b in combinations(views, 2)
        ]
        return {"spectral": (torch.stack(each) * weights).sum(0).mean()}

    def on_train_end(self, client: Client) -> None:
        client.state["moments"] = client.scratch["moments"]
        sums = client.scratch["moments"]["sums"] / max(1, client.steps)
        client.send("moments", {"sums": sums * (_count(sums) >= MIN_GROUP)}, exact=True)

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        self._totals["sums"] += reply["moments"]["sums"]

    def on_round_end(self, server: Server) -> None:
        fresh = self._totals["sums"]
        self.moments = {"sums": torch.where(_count(fresh) > 0, fresh, self.moments["sums"])}


def _count(sums: Tensor) -> Tensor:
    return sums[:, -1:, -1:]


def _mean(sums: Tensor) -> Tensor:
    return sums / _count(sums).clamp(min=1)
