"""k-means on the unit sphere, from each cluster's sum and count."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn import functional as F

from fedcv.engine.client.interface import Client
from fedcv.engine.message import Tensors
from fedcv.engine.query import Query, Summands, Total


class Lloyd(Query):
    """Lloyd's step: the sum [K, d] of the points nearest to each centre. A subclass gives the points."""

    centres: Tensor

    def points(self, client: Client) -> Iterable[tuple[Tensor, Tensor | None]]:
        """For each batch its points [B, d], at unit length, and which of them count [B]."""
        raise NotImplementedError

    def totals(self, model: Any) -> dict[str, Total]:
        return {"sums": Total(self.centres.shape[1:], len(self.centres))}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for points, counted in self.points(client):
            yield {"sums": Summands(points, group=self.nearest(points, counted))}

    def nearest(self, points: Tensor, counted: Tensor | None) -> Tensor:
        clusters = (points @ self.centres.T).argmax(1)
        return clusters if counted is None else clusters.where(counted, -1)


def moved(centres: Tensor, totals: Tensors) -> Tensor:
    """The centres after Lloyd's step, from the clusters' ``sums``. A centre without members stays."""
    return torch.where(totals["sums"].any(1, keepdim=True), F.normalize(totals["sums"], dim=1), centres)


def merge_cells(sums: Tensor, points: Tensor, weights: Tensor, count: int, restarts: int) -> Tensors:
    """Cluster many small cells on the server, and return the ``sums`` [count, d] of those in each cluster.

    ``points`` [C, d] are where the cells lie, and ``weights`` [C] what they count.
    """
    members = fit_kmeans(points, count, restarts, weights)
    return {"sums": sums.new_zeros(count, sums.shape[1]).index_add_(0, members, sums)}


def fit_kmeans(points: Tensor, count: int, restarts: int, weights: Tensor | None = None) -> Tensor:
    """The cluster of each of some points that are at hand. It draws from NumPy's global generator."""
    from sklearn.cluster import KMeans

    values = points.cpu().double().numpy()
    count = min(count, len(np.unique(values.round(6), axis=0)))
    with _thread_pools().limit(limits=1):  # with more, the order of sums varies from run to run
        found = KMeans(count, n_init=restarts).fit(values, sample_weight=None if weights is None else weights.numpy())
    return torch.from_numpy(found.labels_).long().to(points.device)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
