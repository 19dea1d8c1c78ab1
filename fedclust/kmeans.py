"""k-means on the unit sphere, in pieces that need only sums and counts from a client."""

from functools import cache

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn import functional as F

from fedclust.data.scenarios import MIN_GROUP

__all__ = ["cluster_sums", "fit_kmeans", "moved", "no_sums", "renumbered", "summarise"]


def cluster_sums(embeddings: Tensor, clusters: Tensor, count: int) -> dict[str, Tensor]:
    """Each cluster's sum [K, d] and size [K]. One too small to hide its members is reported as empty."""
    members = F.one_hot(clusters, count).to(embeddings.dtype)
    members = members * (members.sum(0) >= MIN_GROUP)
    return {"sums": members.T @ embeddings, "counts": members.sum(0).int()}


def no_sums(count: int, width: int) -> dict[str, Tensor]:
    return {"sums": torch.zeros(count, width), "counts": torch.zeros(count, dtype=torch.int32)}


def summarise(embeddings: Tensor, groups: int) -> dict[str, Tensor]:
    """A client's samples as up to ``groups`` tight groups, however many of the true clusters it holds."""
    clusters = fit_kmeans(embeddings, min(groups, max(1, len(embeddings) // (2 * MIN_GROUP))), restarts=1)
    return cluster_sums(embeddings, clusters, groups)


def fit_kmeans(points: Tensor, count: int, restarts: int, weights: Tensor | None = None) -> Tensor:
    """The cluster of each point. It draws from NumPy's global generator."""
    from sklearn.cluster import KMeans

    values = points.cpu().double().numpy()
    count = min(count, len(np.unique(values.round(6), axis=0)))
    with _thread_pools().limit(limits=1):  # with more, the order of sums varies from run to run
        found = KMeans(count, n_init=restarts).fit(values, sample_weight=None if weights is None else weights.numpy())
    return torch.from_numpy(found.labels_).long().to(points.device)


def moved(centres: Tensor, totals: dict[str, Tensor]) -> Tensor:
    """Lloyd's step. A centre without members stays."""
    return torch.where(totals["counts"][:, None] > 0, F.normalize(totals["sums"], dim=1), centres)


def renumbered(centres: Tensor, like: Tensor) -> Tensor:
    """``centres`` in the order that best matches earlier ones, so that clusters keep their ids."""
    return centres[linear_sum_assignment((like @ centres.T).numpy(), maximize=True)[1]]


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
