"""Contrast between views against the whole federation, not against a client's own samples."""

from itertools import combinations
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedclust import SpectralClient
from fedclust.data.scenarios import MIN_GROUP
from fedcv import Callback, Client, Server, Tensors, losses
from fedcv.errors import require, require_positive


class SpectralContrast(Callback):
    """Brings the views of a sample together, and spreads all samples of the federation apart (``losses.spectral``).

    InfoNCE takes its negatives from the batch, so a client with two classes tears each of them apart. Here the
    negatives are each view's mean [d] and second moment [d, d] over all samples, which the server adds up
    from the clients' sums. They are a round old, so a client corrects them by how far its own have moved since.

    Args:
        repulsion: How hard samples are spread. Less gives fewer, tighter groups. It is scaled by half the clusters.
        alone: The weight of a sample with one view, paired with itself under other dropout. Such pairs keep a class
            that multi-view clients hardly have from vanishing, but they also preserve what is peculiar to a sample.
    """

    saved = ("moments",)
    terms = ("spectral",)
    provides = ("contrast between views",)
    single_replies = ()
    discloses = "sums of embeddings, however few samples stand behind them"
    means = ()
    any_device = True

    def __init__(self, repulsion: float = 0.5, alone: float = 0.25) -> None:
        require_positive("SpectralContrast", repulsion=repulsion, alone=alone)
        self.repulsion, self.alone = repulsion, alone

    def setup(self, model: LightningModule) -> None:
        require(
            isinstance(model, SpectralClient), "SpectralContrast needs fedclust.SpectralClient: use method/h2_fast."
        )
        assert isinstance(model, SpectralClient)
        self._views, self._width = len(model.widths), model.embedding_dim
        self._strength = self.repulsion * model.num_clusters / 2
        self.moments = self._no_sums(model.device)

    def _no_sums(self, device: torch.device) -> Tensors:
        """For each view, Σ [h, 1] [h, 1]ᵀ, which holds the count and both moments."""
        return {"sums": torch.zeros(self._views, self._width + 1, self._width + 1, device=device)}

    def on_round_start(self, server: Server) -> None:
        server.send("moments", self.moments, exact=True)
        server.expect("moments", self.moments)

    def on_train_start(self, client: Client) -> None:
        client.scratch["moments"] = self._no_sums(client.model.device)

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        views, twins, present = client.outputs["views"], client.outputs["twins"], batch.present
        if len(views) < 2 and not twins:
            return {}
        counts = present.sum(1)
        alone = (counts == 1) * (self.alone if twins else 0.0)
        means, moment = self._population(client, views, present * ((counts > 1) + 2 * alone)[:, None])
        share = 2 / (counts * (counts - 1)).clamp(min=1)  # a sample counts once, however many pairs it has
        pairs = [(a, b, views[b], share * (present[:, a] & present[:, b])) for a, b in combinations(views, 2)]
        pairs += [(view, view, twin, alone * present[:, view]) for view, twin in twins.items()]
        each = [losses.spectral(views[a], other, means[[a, b]], moment, self._strength) * w for a, b, other, w in pairs]
        return {"spectral": torch.stack(each).sum(0).mean()}

    @torch.no_grad()
    def _population(self, client: Client, views: dict[int, Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
        """The federation's means [V, d] and second moment [d, d] as they should be now. It also tallies this batch."""
        own = weights.new_zeros(self._views, self._width + 1, self._width + 1)
        with torch.autocast(own.device.type, enabled=False):
            for view, embeddings in views.items():
                rows = torch.nn.functional.pad(embeddings, (0, 1), value=1.0)
                own[view] = rows.T @ (rows * weights[:, view, None])
        client.scratch["moments"]["sums"] += own
        shared, before = client.received["moments"]["sums"], client.state["moments"].get("sums", own)
        moved = _mean(shared) + (_mean(own) - _mean(before)) * (_count(own) * _count(before) > 0)
        now = torch.where(_count(shared) > 0, moved, _mean(own))
        return now[:, -1, :-1], _mean(now.sum(0, keepdim=True))[0, :-1, :-1]

    def on_train_end(self, client: Client) -> None:
        client.state["moments"] = client.scratch["moments"]
        sums = client.scratch["moments"]["sums"] / max(1, client.steps)
        client.send("moments", {"sums": sums * (_count(sums) >= MIN_GROUP)}, exact=True)

    def on_round_end(self, server: Server) -> None:
        fresh = server.sum("moments")["sums"]
        self.moments = {"sums": torch.where(_count(fresh) > 0, fresh, self.moments["sums"])}


def _count(sums: Tensor) -> Tensor:
    return sums[:, -1:, -1:]


def _mean(sums: Tensor) -> Tensor:
    return sums / _count(sums).clamp(min=1e-6)
