"""A client's sums of clusters, for the networks whose clients each report their own."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from fedclust.data.scenarios import MIN_GROUP
from fedcv.stats.kmeans import fit_kmeans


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


def renumbered(centres: Tensor, like: Tensor) -> Tensor:
    """``centres`` in the order that best matches earlier ones, so that clusters keep their ids."""
    return centres[linear_sum_assignment((like @ centres.T).numpy(), maximize=True)[1]]
