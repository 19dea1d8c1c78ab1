"""Clustering scores as torchmetrics metrics.

Their only state is a table of counts, clusters by classes. Sites' tables add up, so clusters are matched to classes
once for the whole federation, and no sample's label or cluster has to leave its site.
"""

from typing import ClassVar

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import Metric

__all__ = ["AdjustedRandIndex", "Balance", "ClusterAccuracy", "NormalizedMutualInformation", "Purity", "silhouette"]


class _TableMetric(Metric):
    """``update`` takes clusters [B] and labels [B]. A sample whose label is negative is left out."""

    is_differentiable, higher_is_better, full_state_update = False, True, False
    class_axes: ClassVar = {"table": 1}
    """By state, the axis along which a real site leaves out its rare classes."""
    table: Tensor

    def __init__(self, num_clusters: int, num_classes: int) -> None:
        super().__init__()
        self.add_state("table", torch.zeros(num_clusters, num_classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, clusters: Tensor, labels: Tensor) -> None:
        cells = (clusters * self.table.shape[1] + labels)[labels >= 0]
        self.table += cells.bincount(minlength=self.table.numel()).view_as(self.table)


class ClusterAccuracy(_TableMetric):
    """ACC: the share of samples that are right under the best one-to-one match of clusters and classes."""

    def compute(self) -> Tensor:
        table = self.table.cpu()
        rows, columns = linear_sum_assignment(table.numpy(), maximize=True)
        return table[rows, columns].sum().double() / table.sum()


class Purity(_TableMetric):
    """The share of samples that belong to their cluster's largest class."""

    def compute(self) -> Tensor:
        return self.table.cpu().amax(1).sum().double() / self.table.sum().cpu()


class NormalizedMutualInformation(_TableMetric):
    """NMI: mutual information over the arithmetic mean of the two entropies."""

    def compute(self) -> Tensor:
        apart = _entropy(self.table.sum(0)) + _entropy(self.table.sum(1))
        return 2 * (apart - _entropy(self.table)).clamp(min=0) / apart if apart > 0 else torch.tensor(1.0)


class AdjustedRandIndex(_TableMetric):
    """ARI: agreement over pairs of samples, less what chance would give."""

    def compute(self) -> Tensor:
        table = self.table.cpu().double()
        both, rows, columns, pairs = ((n * (n - 1) / 2).sum() for n in (table, table.sum(1), table.sum(0), table.sum()))
        chance, best = rows * columns / pairs.clamp(min=1), (rows + columns) / 2
        return (both - chance) / (best - chance) if best != chance else torch.tensor(1.0)


class Balance(_TableMetric):
    """The entropy of the clusters' sizes over its maximum: 1 if they are equal, 0 if one has all the samples.

    Args:
        num_clusters: How many clusters there can be.
    """

    unused: Tensor

    def __init__(self, num_clusters: int) -> None:
        super().__init__(num_clusters, 1)
        self.add_state("unused", torch.tensor(0), dist_reduce_fx="max")

    def update(self, clusters: Tensor, count: int | None = None) -> None:  # type: ignore[override]
        """``count`` says that only so many of the clusters exist."""
        super().update(clusters, torch.zeros_like(clusters))
        self.unused.fill_(len(self.table) - (count or len(self.table)))

    def compute(self) -> Tensor:
        return _entropy(self.table) / _entropy(torch.ones(len(self.table) - int(self.unused)))


def silhouette(embeddings: Tensor, centres: Tensor) -> Tensor:
    """The simplified silhouette [B]: 1 − (distance to the nearest centre) / (distance to the next)."""
    nearest, second = torch.cdist(embeddings.float(), centres.float()).topk(2, largest=False).values.unbind(1)
    return torch.where(second > 0, 1 - nearest / second, 0)


def _entropy(counts: Tensor) -> Tensor:
    counts = counts.cpu().double()
    return torch.special.entr(counts / counts.sum()).sum()


AGAINST_LABELS: dict[str, type[_TableMetric]] = {
    "acc": ClusterAccuracy,
    "nmi": NormalizedMutualInformation,
    "ari": AdjustedRandIndex,
    "purity": Purity,
}
