"""The simplest baseline: k-means on the views side by side."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedclust.models.client import ClusterClient


class JoinedClient(ClusterClient):
    """A sample's embedding is its scaled views, joined, at unit length. An absent view stands at its mean.

    Each view counts alike, however wide it is. Nothing is learnt but the scales and the centres.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
    """

    def __init__(self, num_clusters: int | None = None) -> None:
        super().__init__(num_clusters, 0.1, None)
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        return sum(self.widths)

    def parts(self, views: Collection[int], phase: str) -> tuple[list[str], list[str]]:
        return [], []

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        parts = [
            views[view] * present[:, view, None] / width**0.5
            if view in views
            else self.centres.new_zeros(len(present), width)
            for view, width in enumerate(self.widths)
        ]
        return F.normalize(torch.cat(parts, 1), dim=1)
