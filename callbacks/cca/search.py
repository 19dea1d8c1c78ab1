"""Finding clusters in the shared directions, refining them, and judging them without labels."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.directions import SharedDirections
from callbacks.cca.holders import Holders
from callbacks.cca.queries import SHARPNESSES, Assign, Compare, Embed, Lloyd, Overlap, Reassign, Weigh
from callbacks.cca.regression import Regression
from callbacks.cca.site import KERNEL
from fedcv import Tensors
from fedcv.stats.kmeans import merge_cells, moved

_SPLITS, _LLOYD_STEPS = 3, 4
_SAMPLES_A_CELL = 20


@dataclass
class Clustering:
    """One solution.

    Attributes:
        form: Which codes it reads.
        weights: For each view, from its code to the clusters' scores [m, K].
        terms: For each view, those of its ``Regression`` [3, K]. Without them, the scores have no thresholds.
        silhouette: That of its k-means, in the shared directions.
        information: In nats, what one view's choice of cluster says about the other views' choice.
        agreement: How often those are the same.
        sharpness: The factor on one view's scores under which they best predict the others' choice.
        least_linked: The lowest share of linked samples in a cluster of some size, over their share in all.
    """

    form: str
    weights: list[Tensor] = field(default_factory=list)
    terms: list[Tensor] = field(default_factory=list)
    silhouette: float = 0.0
    information: float = 0.0
    agreement: float = 0.0
    sharpness: float = 3.0
    least_linked: float = 1.0

    @property
    def count(self) -> int:
        return self.weights[0].shape[1]

    def thresholds(self, view: int) -> Tensor:
        """What is taken from the view's scores [K]."""
        return self.terms[view][2] if self.terms else torch.zeros(self.count)


class Search:
    """Every step is a query for sums for each cluster.

    Args:
        found: What ``Features`` and ``SharedDirections`` keep.
    """

    def __init__(self, holders: Holders, found: Tensors, views: int) -> None:
        self._holders, self._found, self._views = holders, found, range(views)

    def cluster(self, form: str, count: int, steps: int, wide: bool, half: int | None = None) -> Clustering:
        """k-means in the shared directions, and then so many steps of refinement.

        Args:
            wide: Use twice the directions, and all samples. Otherwise the centres are placed by the samples that have
                several views, which are the least noisy.
            half: If it is given, use only a random half of the samples, which this number seeds.
        """
        parts, samples = self._embed(form, count, wide, half)
        centres = self._start(count, parts[0].shape[1], samples)
        for _ in range(_LLOYD_STEPS):
            total = self._lloyd(centres)
            centres = moved(centres, total)
        found = Clustering(form, silhouette=float(total["silhouette"] / total["counts"].sum().clamp(min=1)))
        if steps:
            self._refine(found, centres, steps)
        else:
            found.weights = [
                F.pad(part @ centres.T, (0, 0, 0, len(self._found[f"variances/{form}/{view}"]) - len(part)))
                for view, part in enumerate(parts)
            ]
        return found

    def with_unlinked_cluster(self, form: str, count: int, steps: int) -> Clustering:
        """A solution in which one cluster may have no sample with several views, and so no shared direction.

        All samples with one view start in that cluster. Those that resemble another then leave it.
        """
        parts, samples = self._embed(form, count, False)
        self._refine(found := Clustering(form), self._start(count - 1, parts[0].shape[1], samples), steps, True)
        return found

    def reweigh(self, form: str, count: int) -> None:
        """Weigh the linked samples so that they are like all samples.

        Multi-view clients may hold little of a class that single-view clients have much of. So the samples are cut into
        cells, and a linked one counts by its cell's ratio of all samples to linked ones.
        """
        parts, samples = self._embed(form, count, True)
        centres = self._start(min(4 * count, max(2, samples // _SAMPLES_A_CELL)), parts[0].shape[1], samples)
        total = self._lloyd(centres)
        counts, linked = total["counts"].double(), total["linked"].double()
        weights = (counts + 2) / (linked + 2)
        weights = (weights * linked.sum() / (weights @ linked)).float()
        self._holders.ask(Weigh(self._holders.rounded(centres), weights))

    def _embed(self, form: str, count: int, wide: bool, half: int | None = None) -> tuple[list[Tensor], int]:
        """The views' directions, and how many samples will place centres in them."""
        parts = SharedDirections(self._found, form, len(self._views)).solve(count, wide)
        directions = dict(enumerate(map(self._holders.rounded, parts)))
        total = self._holders.ask(Embed(form == KERNEL, directions, half, not wide and len(self._views) > 1))
        return parts, int(total["count"])

    def stability(self, found: Clustering, others: Iterable[Clustering]) -> Tensor:
        """Each cluster's mean Jaccard index with its match in each of the other solutions, which have the same form."""
        indices = []
        for other in others:
            pair = found, other
            weights = {v: self._holders.rounded(torch.stack([one.weights[v] for one in pair])) for v in self._views}
            thresholds = {view: torch.stack([one.thresholds(view) for one in pair]) for view in self._views}
            table = self._holders.ask(Overlap(found.form == KERNEL, found.count, weights, thresholds))["table"]
            jaccard = table / (table.sum(1, keepdim=True) + table.sum(0) - table).clamp(min=1)
            indices.append(jaccard[linear_sum_assignment(jaccard.numpy(), maximize=True)])
        return torch.stack(indices).mean(0)

    def _lloyd(self, centres: Tensor) -> Tensors:
        return self._holders.ask(Lloyd(self._holders.rounded(centres)))

    def _start(self, count: int, width: int, samples: int) -> Tensor:
        """Cut the samples into many small cells, and cluster the cells on the server."""
        cells = max(count, min(samples // 2, max(96, 4 * count)))
        sums, sizes = cut(self._lloyd, F.normalize(torch.randn(max(count, cells // 2), width), dim=1), cells)
        spare = F.normalize(torch.randn(count, width), dim=1)  # for when there are fewer distinct samples than clusters
        if not len(sums):
            return spare
        return moved(spare, merge_cells(sums, sums / sizes[:, None], sizes, count, max(1, min(30, 500 // count))))

    def _refine(self, found: Clustering, centres: Tensor, steps: int, one_unlinked: bool = False) -> None:
        regression, count = Regression(self._found, found.form, len(self._views)), len(centres) + one_unlinked
        start = Assign(regression.kernel, count, regression.widths, self._holders.rounded(centres), regression.inverses)
        self.refine(found, regression, self._holders.ask(start), steps)
        self.compare(found)

    def refine(self, found: Clustering, regression: Regression, total: Tensors, steps: int) -> None:
        """From the clusters' first sums: each view learns the clusters, and each sample then goes where its views say.

        A sample is scored as if it had been left out of the regression, or it would only confirm its own cluster.
        """
        found.weights, found.terms = regression.fit(total)
        for left in reversed(range(steps)):
            kernel, count, weights, terms = self.scoring(found)
            total = self._holders.ask(Reassign(kernel, count, regression.widths, weights, terms, left))
            found.weights, found.terms = regression.fit(total)
        members, linked = total["members"], total["linked"]
        sizeable = members * found.count >= members.sum() / 3
        found.least_linked = float((linked / members)[sizeable].min() * members.sum() / linked.sum().clamp(min=1))

    def compare(self, found: Clustering) -> None:
        """Measure how the views agree on the solution that was refined last."""
        total = self._holders.ask_linking(Compare(*self.scoring(found)))
        if tables := [table.double() for view in self._views if (table := total[f"table/{view}"]).any()]:
            found.information = sum(map(information, tables)) / len(tables)
            found.agreement = float(sum(table.trace() for table in tables) / sum(table.sum() for table in tables))
            found.sharpness = float(SHARPNESSES[total["losses"].argmin()])

    def scoring(self, found: Clustering) -> tuple[bool, int, dict[int, Tensor], dict[int, Tensor]]:
        """The first fields of a query that scores the samples."""
        weights = dict(enumerate(map(self._holders.rounded, found.weights)))
        return found.form == KERNEL, found.count, weights, dict(enumerate(found.terms))


def cut(lloyd: Callable[[Tensor], Tensors], centres: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The sums [C, d] and sizes [C] of up to so many small cells, by Lloyd's steps and by splitting the widest."""
    for split in range(_SPLITS + 1):
        total = lloyd(centres)
        if split and total["counts"].any():
            total = lloyd(F.normalize(total["sums"][total["counts"] > 0], dim=1))
        sums, sizes = total["sums"][total["counts"] > 0], total["counts"][total["counts"] > 0]
        if split < _SPLITS and len(sums):
            centres = F.normalize(sums, dim=1)
            widest = (sizes - sums.norm(dim=1)).argsort(descending=True)[: max(0, cells - len(sums))]
            nudges = 0.1 * F.normalize(torch.randn(len(widest), centres.shape[1]), dim=1)
            centres = F.normalize(torch.cat([centres.index_add(0, widest, nudges), centres[widest] - nudges]), dim=1)
    return sums, sizes


def entropy(counts: Tensor) -> float:
    return float(torch.special.entr(counts / counts.sum().clamp(min=1e-12)).sum())


def information(table: Tensor) -> float:
    return entropy(table.sum(1)) + entropy(table.sum(0)) - entropy(table)
