"""What the comparison methods' modules have in common."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from fedclust.comparison.parts import euclidean_kmeans, squared_distances
from fedclust.data.batches import Batch
from fedclust.data.holdings import Holding
from fedclust.data.scenarios import MIN_GROUP
from fedclust.models.client import ClusterClient, Scaler
from fedcv.errors import NotApplicableError, listing, require, require_positive


class ComparisonClient(ClusterClient):
    """It trains with Adam, and answers with the centre that is nearest to a sample's embedding."""

    needs: tuple[str, ...] = ()
    phases: ClassVar[tuple[str, ...]] = ()
    """The names that its phases of training may have."""

    def __init__(self, num_clusters: int | None, lr: float, loss_weights: dict[str, float] | None = None) -> None:
        super().__init__(num_clusters, 0.1, loss_weights)
        require_positive("model", lr=lr)
        self.lr = lr

    def build(self, data: dict[str, Any]) -> None:
        name = type(self).__name__.removesuffix("Client")
        require(not data.get("supervised"), f"{name} has no supervised mode. Set data.supervised false.")
        if "views" in data and len(data["views"]) < 2:
            raise NotApplicableError(f"{name} needs at least two views, and the data has one.")
        super().build(data)

    @property
    def phase(self) -> str:
        name = self.trainer.phase.name  # type: ignore[attr-defined]
        require(name in self.phases, f"trainer.phases: {type(self).__name__} has {listing(self.phases)}, not {name}.")
        return name

    def parts(self, views: Collection[int], phase: str) -> tuple[list[str], list[str]]:
        return [f"views.{view}" for view in views], []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=True)

    def forward(self, batch: Batch) -> Tensor:
        return -squared_distances(self.embed(batch)[0], self.centres) / self.temperature

    def score(self, batch: Batch) -> None:
        self.log_scores(self(batch).argmax(1), batch.labels)

    @torch.no_grad()
    def fit_scalers(self, samples: Batch) -> None:
        for view, values in samples.views.items():
            scaler = self.scalers[view]
            assert isinstance(scaler, Scaler)
            shift, scale = self.scale_of(view, values, samples.present[:, view])
            scaler.mean.copy_(shift)
            scaler.scale.copy_(torch.where(scale > 0, scale, 1))

    def scale_of(self, view: int, values: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """What to subtract from a view and to divide it by. By default each feature then goes from 0 to 1."""
        held = values[present]
        low, high = held.nan_to_num(torch.inf).amin(0), held.nan_to_num(-torch.inf).amax(0)
        return low.nan_to_num(posinf=0), high - low


class CentralClient(ComparisonClient):
    """A method that is not federated. It is given all sites' samples, with the views that they have there."""

    holding: ClassVar[Holding] = "pool"
    starts: ClassVar[int] = 20
    """Of k-means."""

    def build(self, data: dict[str, Any]) -> None:
        super().build(data)
        if self.trains_on_complete and data["complete"] < max(MIN_GROUP, self.num_clusters):
            raise NotApplicableError(
                f"{type(self).__name__} trains on samples with every view, and {data['complete']} have."
            )

    def on_fit_start(self) -> None:
        pooled = self.trainer.pooled  # type: ignore[attr-defined]
        require(pooled, f"{type(self).__name__} is central: it needs trainer.pooled, and cannot run on real sites.")

    def all_samples(self) -> Batch:
        """Without their labels."""
        loader = self.trainer.datamodule.train_dataloader()  # type: ignore[attr-defined]
        return move_data_to_device(loader.samples, self.device)

    def on_train_start(self) -> None:
        self.fit_scalers(self.all_samples())

    @torch.no_grad()
    def on_train_end(self) -> None:
        embeddings = self.eval().embed(self.all_samples())[0]
        self.centres.copy_(euclidean_kmeans(embeddings, self.num_clusters, self.starts))


class ViewClient(ComparisonClient):
    """Each client has one view, so a callback's server half works out the clusters, and tells the clients."""

    holding: ClassVar[Holding] = "views"
    needs: tuple[str, ...] = ("joined views",)

    def code(self, view: int, values: Tensor) -> Tensor:
        """What a client sends of its samples' scaled values: [B, width]."""
        raise NotImplementedError

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        """The views' codes side by side, with zeros for absent ones."""
        absent = self.centres.new_zeros(len(present), self.embedding_dim // len(self.widths))
        codes = [
            self.code(v, views[v]) * present[:, v, None] if v in views else absent for v in range(len(self.widths))
        ]
        return torch.cat(codes, 1)
