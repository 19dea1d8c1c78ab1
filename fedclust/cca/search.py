"""Finding clusters in the shared directions, refining them, and judging them without labels."""

from dataclasses import dataclass, field

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from fedclust.cca.answers import SHARPNESSES
from fedclust.cca.directions import SharedDirections
from fedclust.cca.sums import Sums
from fedclust.kmeans import fit_kmeans, moved
from fedcv import Tensors

_SPLITS, _LLOYD_STEPS = 3, 4
_SAMPLES_A_PENALTY = 2000  # beyond this many samples the penalty grows with them, to stay above the wire's rounding
_SAMPLES_A_CELL = 20
_EVERYONE = -1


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
    """Every step is an exchange of sums for each cluster.

    Args:
        found: What ``Features`` and ``SharedDirections`` keep.
    """

    def __init__(self, sums: Sums, found: Tensors, views: int) -> None:
        self._sums, self._found, self._views = sums, found, range(views)

    def cluster(self, form: str, count: int, steps: int, wide: bool, half: int = _EVERYONE) -> Clustering:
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
        parts, samples = self._embed(form, count, False, _EVERYONE)
        self._refine(found := Clustering(form), self._start(count - 1, parts[0].shape[1], samples), steps, True)
        return found

    def reweigh(self, form: str, count: int) -> None:
        """Weigh the linked samples so that they are like all samples.

        Multi-view clients may hold little of a class that single-view clients have much of. So the samples are cut into
        cells, and a linked one counts by its cell's ratio of all samples to linked ones.
        """
        parts, samples = self._embed(form, count, True, _EVERYONE)
        centres = self._start(min(4 * count, max(2, samples // _SAMPLES_A_CELL)), parts[0].shape[1], samples)
        total = self._lloyd(centres)
        counts, linked = total["counts"].double(), total["linked"].double()
        weights = (counts + 2) / (linked + 2)
        given = {
            "centres": self._sums.rounded(centres),
            "weights": (weights * linked.sum() / (weights @ linked)).float(),
        }
        self._sums.ask("weigh", {}, given)

    def _embed(self, form: str, count: int, wide: bool, half: int) -> tuple[list[Tensor], int]:
        """The views' directions, and how many samples will place centres in them."""
        parts = SharedDirections(self._found, form, len(self._views)).solve(count, wide)
        given = {"half": torch.tensor(half), "linked_only": torch.tensor(not wide and len(self._views) > 1)}
        like: dict = {"count": torch.tensor(0)}
        total = self._sums.ask(f"{form}_embed", like, given, lambda v: {"directions": self._sums.rounded(parts[v])})
        return parts, int(total["count"])

    def stability(self, found: Clustering, steps: int, wide: bool, repeats: int) -> Tensor:
        """Each cluster's mean Jaccard index with its match among the clusters of a random half of the samples."""
        indices = torch.zeros(found.count)
        for repeat in range(repeats):
            pair = found, self.cluster(found.form, found.count, steps, wide, repeat)
            like: dict = {"table": torch.zeros(found.count, found.count, dtype=torch.int32)}
            weights = [self._sums.rounded(torch.stack([one.weights[view] for one in pair])) for view in self._views]
            table = self._sums.ask(f"{found.form}_overlap", like, None, lambda v, w=weights: {"weights": w[v]})["table"]  # type: ignore[misc]
            jaccard = table / (table.sum(1, keepdim=True) + table.sum(0) - table).clamp(min=1)
            indices += jaccard[linear_sum_assignment(jaccard.numpy(), maximize=True)] / repeats
        return indices

    def _lloyd(self, centres: Tensor) -> Tensors:
        counts = torch.zeros(len(centres), dtype=torch.int32)
        like: dict = {"sums": centres.shape, "counts": counts, "linked": counts, "silhouette": ()}
        return self._sums.ask("lloyd", like, {"centres": self._sums.rounded(centres)})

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
        members = fit_kmeans(sums / sizes[:, None], count, max(1, min(30, 500 // count)), sizes)
        merged = torch.zeros_like(spare).index_add_(0, members, sums)
        return torch.where(merged.any(1, keepdim=True), F.normalize(merged, dim=1), spare)

    def _refine(self, found: Clustering, centres: Tensor, steps: int, one_unlinked: bool = False) -> None:
        """Each view learns the clusters by ridge regression, and each sample then goes where its views say.

        A sample is scored as if it had been left out of the regression, or it would only confirm its own cluster. The
        codes are uncorrelated, so the regression needs just each cluster's sum, and leaving one out has a closed form.
        """
        form, count, views = found.form, len(centres) + one_unlinked, self._views
        inverses = []
        for view in views:
            variances, samples = self._found[f"variances/{form}/{view}"], int(self._found[f"count/{view}"])
            penalty = max(float(self._found[f"penalty/{view}"]), samples / _SAMPLES_A_PENALTY)
            inverses.append(1 / (samples * variances + penalty * variances.sum()))
        like: dict = {f"sums/{view}": (count, len(inverses[view])) for view in views}
        like["counts"] = torch.zeros(len(views), count, dtype=torch.int32)
        like["members"] = torch.zeros(2, count, dtype=torch.int32)
        shares: list[Tensor] = []

        def fit(total: Tensors) -> None:
            counts, (members, linked) = total["counts"], total["members"]
            sizeable = members * count >= members.sum() / 3
            found.least_linked = float((linked / members)[sizeable].min() * members.sum() / linked.sum().clamp(min=1))
            shares[:] = counts.clamp(min=1) / counts.sum(1, keepdim=True).clamp(min=1)
            targets = [total[f"sums/{v}"].T - total[f"sums/{v}"].sum(0)[:, None] * shares[v] for v in views]
            found.weights = [inverses[v][:, None] * targets[v] / shares[v].sqrt() for v in views]

        def model(view: int) -> Tensors:
            return {"weights": self._sums.rounded(found.weights[view]), "shares": shares[view]}

        given = {"centres": self._sums.rounded(centres), "widths": torch.tensor([len(one) for one in inverses])}
        given["one_unlinked"] = torch.tensor(one_unlinked)
        fit(self._sums.ask(f"{form}_assign", like, given, lambda view: {"inverse": inverses[view]}))
        for step in range(steps):
            fit(self._sums.ask(f"{form}_reassign", like, {"steps_left": torch.tensor(steps - 1 - step)}, model))
        like = {"tables": (len(views), count, count), "losses": SHARPNESSES.shape}
        linking = [client_id for client_id, held in self._sums.held.items() if len(held) > 1]
        total = self._sums.ask(f"{form}_compare", like, None, model, linking)
        if tables := [table.double() for table in total["tables"] if table.any()]:
            found.information = sum(map(_information, tables)) / len(tables)
            found.agreement = float(sum(table.trace() for table in tables) / total["tables"].sum())
            found.sharpness = float(SHARPNESSES[total["losses"].argmin()])


def _information(table: Tensor) -> float:
    rows, columns, both = (torch.special.entr(n / table.sum()).sum() for n in (table.sum(1), table.sum(0), table))
    return float(rows + columns - both)
