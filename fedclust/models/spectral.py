"""The small client behind ``h2_fast``."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedclust.data.batches import Batch
from fedclust.models.autoencoders import mlp
from fedclust.models.client import ClusterClient
from fedcv import losses
from fedcv.errors import require_choice, require_positive, require_rate

CONTRAST, LEADER = PHASES = ("contrast", "leader")


class SpectralClient(ClusterClient):
    """One small network for each view, all into the same space. A sample's embedding is the mean over its views.

    In the contrast phase, clients bring the views of a sample together; a callback adds that term. In the
    leader phase they also pull each view, under dropout, to the centre that the whole sample is nearest.

    It takes plain gradient steps, and leaves the optimiser to the server. With one step a round, the federation
    follows the gradient of the pooled data, however skewed its clients are.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The widths of the hidden layers.
        width: The embedding's width. By default, twice the number of clusters.
        dropout: The share of a view's features dropped in training.
        temperature: Divides the cosines in the leader loss.
        confidence: A sample with one view trains only if its nearest centre has this share of a softmax at half the
            temperature.
        lr: The rate of a client's gradient step.
        loss_weights: Weights by term: leader, and a callback's terms such as spectral. The default is 1.
    """

    terms = ("leader",)
    needs: tuple[str, ...] = (*ClusterClient.needs, "contrast between views")

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (128,),
        width: int | None = None,
        dropout: float = 0.4,
        temperature: float = 0.2,
        confidence: float = 0.9,
        lr: float = 1.0,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__(num_clusters, temperature, loss_weights)
        require_positive("model", hidden=min(hidden, default=1), width=width, temperature=temperature, lr=lr)
        require_rate("model", dropout=dropout, confidence=confidence)
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        width = self.hparams["width"] or 2 * self.num_clusters
        self.encoders = nn.ModuleList(mlp(size, *self.hparams["hidden"], width) for size in self.widths)
        return width

    def parts(self, views: Collection[int], phase: str) -> tuple[list[str], list[str]]:
        require_choice("trainer.phases", "a phase's name", phase, PHASES)
        return [f"encoders.{view}" for view in views], []

    def encode(self, view: int, values: Tensor, noisy: bool = False) -> Tensor:
        """One view's unit embeddings [B, d]."""
        values = _dropout(values, self.hparams["dropout"]) if noisy else values
        return F.normalize(self.encoders[view](values).float(), dim=1)

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        embeddings = [self.encode(view, values) * present[:, view, None] for view, values in views.items()]
        return F.normalize(torch.stack(embeddings).sum(0), dim=1)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        """Besides the loss it returns "views", each view's embeddings under dropout, and "twins".

        Those are second draws of the dropout, in the contrast phase, for the views that some sample has alone.
        """
        views, present, terms, twins = self.scaled(batch), batch.present, {}, {}
        noisy = {view: self.encode(view, values, noisy=True) for view, values in views.items()}
        if self.trainer.phase.name == LEADER:  # type: ignore[attr-defined]
            terms["leader"] = self._leader(views, noisy, present)
        else:
            alone = present[present.sum(1) == 1].any(0)
            twins = {view: self.encode(view, values, noisy=True) for view, values in views.items() if alone[view]}
        return {"loss": self.weigh_terms(terms, len(present)), "views": noisy, "twins": twins}

    def _leader(self, views: dict[int, Tensor], noisy: dict[int, Tensor], present: Tensor) -> Tensor:
        """A mean over all samples, in which one that is not confident counts as zero."""
        with torch.no_grad():
            share, clusters = (2 * self.represent(views, present) @ self.centres.T / self.temperature).softmax(1).max(1)
        counts = present.sum(1)
        weights = present * ((counts > 1) | (share > self.hparams["confidence"]))[:, None] / counts[:, None]
        each = [losses.leader(h, self.centres, self.temperature, clusters, weights[:, v]) for v, h in noisy.items()]
        return torch.stack(each).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams["lr"])


def _dropout(values: Tensor, rate: float) -> Tensor:
    """Dropout at the nearest 256th, from one random byte a value. On a CPU, ``F.dropout`` outweighs the network."""
    draws = torch.randint(-(2**63), 2**63 - 1, (values.numel() // 8 + 1,), device=values.device).view(torch.uint8)
    dropped = min(round(256 * rate), 255)
    return (
        (draws[: values.numel()].view_as(values) >= dropped).to(values.dtype).mul_(values).mul_(256 / (256 - dropped))
    )
