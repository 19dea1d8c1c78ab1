"""Finding clusters in the shared directions, refining them, and judging them without labels."""

from dataclasses import dataclass, field

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.directions import SharedDirections
from callbacks.cca.holders import Holders
from callbacks.cca.queries import SHARPNESSES, Assign, Compare, Embed, Lloyd, Overlap, Reassign, Weigh
from callbacks.cca.site import KERNEL
from fedcv import Tensors
from fedcv.stats.kmeans import merge_cells, moved
from fedcv.stats.least_squares import solve_directly

_SPLITS, _LLOYD_STEPS = 3, 4
_SAMPLES_A_PENALTY = 2000  # beyond this many samples the penalty grows with them, to stay above the wire's rounding
_SAMPLES_A_CELL = 20


@dataclass
class Clustering:
    """One solution.

    Attributes:
        form: Which codes it reads.
        weights: For each view, from its code to the clusters' scores [m, K].
        silhouette: That of its k-means, in the shared directions.
        information: In nats, what one view's choice of cluster says about the other views' choice.
        agreement: How often those are the same.
        sharpness: The factor on one view's scores under which they best predict the others' choice.
        least_linked: The lowest share of linked samples in a cluster of some size, over their share in all.
    """

    form: str
    weights: list[Tensor] = field(default_factory=list)
    silhouette: float = 0.0
    information: float = 0.0
    agreement: float = 0.0
    sharpness: float = 3.0
    least_linked: float = 1.0

    @property
    def count(self) -> int:
        return self.weights[0].shape[1]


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

    def stability(self, found: Clustering, steps: int, wide: bool, repeats: int) -> Tensor:
        """Each cluster's mean Jaccard index with its match among the clusters of a random half of the samples."""
        indices = torch.zeros(found.count)
        for repeat in range(repeats):
            pair = found, self.cluster(found.form, found.count, steps, wide, repeat)
            weights = {v: self._holders.rounded(torch.stack([one.weights[v] for one in pair])) for v in self._views}
            table = self._holders.ask(Overlap(found.form == KERNEL, found.count, weights))["table"]
            jaccard = table / (table.sum(1, keepdim=True) + table.sum(0) - table).clamp(min=1)
            indices += jaccard[linear_sum_assignment(jaccard.numpy(), maximize=True)] / repeats
        return indices

    def _lloyd(self, centres: Tensor) -> Tensors:
        return self._holders.ask(Lloyd(self._holders.rounded(centres)))

    def _start(self, count: int, width: int, samples: int) -> Tensor:
        """Cut the samples into many small cells, by splitting the widest, and cluster the cells on the server."""
        cells = max(count, min(samples // 2, max(96, 4 * count)))
        centres = F.normalize(torch.randn(max(count, cells // 2), width), dim=1)
        for split in range(_SPLITS + 1):
            total = self._lloyd(centres)
            if split:
                total = self._lloyd(F.normalize(total["sums"][total["counts"] > 0], dim=1))
            sums, sizes = total["sums"][total["counts"] > 0], total["counts"][total["counts"] > 0]
            centres = F.normalize(sums, dim=1)
            if split < _SPLITS:
                widest = (sizes - sums.norm(dim=1)).argsort(descending=True)[: max(0, cells - len(sums))]
                nudges = 0.1 * F.normalize(torch.randn(len(widest), width), dim=1)
                centres = F.normalize(
                    torch.cat([centres.index_add(0, widest, nudges), centres[widest] - nudges]), dim=1
                )
        spare = F.normalize(torch.randn(count, width), dim=1)  # for when there are fewer distinct samples than clusters
        if not len(sums):
            return spare
        return moved(spare, merge_cells(sums, sums / sizes[:, None], sizes, count, max(1, min(30, 500 // count))))

    def _refine(self, found: Clustering, centres: Tensor, steps: int, one_unlinked: bool = False) -> None:
        """Each view learns the clusters by ridge regression, and each sample then goes where its views say.

        A sample is scored as if it had been left out of the regression, or it would only confirm its own cluster. The
        codes are uncorrelated, so the regression needs just each cluster's sum, and leaving one out has a closed form.
        """
        kernel, count, rounded = found.form == KERNEL, len(centres) + one_unlinked, self._holders.rounded
        scatters = {view: self._scatter(found.form, view) for view in self._views}
        widths = [len(scatter) for scatter, _ in scatters.values()]
        inverses = {view: 1 / (scatter + penalty) for view, (scatter, penalty) in scatters.items()}
        total = self._holders.ask(Assign(kernel, count, widths, rounded(centres), inverses))
        for left in range(steps, -1, -1):
            shares, found.weights = {}, []
            for view, (scatter, penalty) in scatters.items():
                sums, counts = total[f"sums/{view}"], total[f"counts/{view}"]
                shares[view] = counts.clamp(min=1) / counts.sum().clamp(min=1)
                targets = sums.T - sums.sum(0)[:, None] * shares[view]
                found.weights.append(solve_directly(scatter, targets, penalty) / shares[view].sqrt())
            weights = dict(enumerate(map(rounded, found.weights)))
            if left:
                total = self._holders.ask(Reassign(kernel, count, widths, weights, shares, left - 1))
        members, linked = total["members"], total["linked"]
        sizeable = members * count >= members.sum() / 3
        found.least_linked = float((linked / members)[sizeable].min() * members.sum() / linked.sum().clamp(min=1))
        total = self._holders.ask_linking(Compare(kernel, count, weights, shares))
        if tables := [table.double() for view in self._views if (table := total[f"table/{view}"]).any()]:
            found.information = sum(map(_information, tables)) / len(tables)
            found.agreement = float(sum(table.trace() for table in tables) / sum(table.sum() for table in tables))
            found.sharpness = float(SHARPNESSES[total["losses"].argmin()])

    def _scatter(self, form: str, view: int) -> tuple[Tensor, Tensor]:
        """The diagonal of a code's scatter [m], and the regression's penalty."""
        variances, samples = self._found[f"variances/{form}/{view}"], int(self._found[f"count/{view}"])
        penalty = max(float(self._found[f"penalty/{view}"]), samples / _SAMPLES_A_PENALTY)
        return samples * variances, penalty * variances.sum()


def _information(table: Tensor) -> float:
    rows, columns, both = (torch.special.entr(n / table.sum()).sum() for n in (table.sum(1), table.sum(0), table))
    return float(rows + columns - both)
