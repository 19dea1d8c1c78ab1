"""Finding clusters in the shared directions, refining them, and judging them without labels."""

from dataclasses import dataclass, field

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F

from fedclust.cca.answers import SHARPNESSES
from fedclust.cca.directions import SharedDirections
from fedclust.cca.sums import Sums
from fedclust.kmeans import fit_kmeans
from fedcv import Tensors

_SPLITS, _LLOYD_STEPS = 3, 4
_SAMPLES_A_PENALTY = 2000  # beyond this many samples the penalty grows with them, to stay above the wire's rounding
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
    """

    form: str
    weights: list[Tensor] = field(default_factory=list)
    silhouette: float = 0.0
    information: float = 0.0
    agreement: float = 0.0
    sharpness: float = 3.0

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

    def cluster(self, form: str, count: int, steps: int, linked_only: bool, half: int = _EVERYONE) -> Clustering:
        """k-means in the shared directions, and then so many steps of refinement.

        Args:
            linked_only: Place the centres by the samples that have several views, which are the least noisy.
            half: If it is given, use only a random half of the samples, which this number seeds.
        """
        parts = SharedDirections(self._found, form, len(self._views)).solve(count)
        given = {"half": torch.tensor(half), "linked_only": torch.tensor(linked_only)}
        like: dict = {"count": torch.tensor(0)}
        total = self._sums.ask(f"{form}_embed", like, given, lambda v: {"directions": self._sums.rounded(parts[v])})
        centres = self._start(count, parts[0].shape[1], int(total["count"]))
        for _ in range(_LLOYD_STEPS):
            total = self._lloyd(centres)
            centres = torch.where(total["counts"][:, None] > 0, F.normalize(total["sums"], dim=1), centres)
        found = Clustering(form, silhouette=float(total["silhouette"] / total["counts"].sum().clamp(min=1)))
        if steps:
            self._refine(found, centres, steps)
        else:
            found.weights = [
                F.pad(part @ centres.T, (0, 0, 0, len(self._found[f"variances/{form}/{view}"]) - len(part)))
                for view, part in enumerate(parts)
            ]
        return found

    def stability(self, found: Clustering, steps: int, linked_only: bool, repeats: int) -> Tensor:
        """Each cluster's mean Jaccard index with its match among the clusters of a random half of the samples."""
        indices = torch.zeros(found.count)
        for repeat in range(repeats):
            pair = found, self.cluster(found.form, found.count, steps, linked_only, repeat)
            like: dict = {"table": torch.zeros(found.count, found.count, dtype=torch.int32)}
            weights = [self._sums.rounded(torch.stack([one.weights[view] for one in pair])) for view in self._views]
            table = self._sums.ask(f"{found.form}_overlap", like, None, lambda v, w=weights: {"weights": w[v]})["table"]  # type: ignore[misc]
            jaccard = table / (table.sum(1, keepdim=True) + table.sum(0) - table).clamp(min=1)
            indices += jaccard[linear_sum_assignment(jaccard.numpy(), maximize=True)] / repeats
        return indices

    def _lloyd(self, centres: Tensor) -> Tensors:
        like: dict = {"sums": centres.shape, "counts": torch.zeros(len(centres), dtype=torch.int32), "silhouette": ()}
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

    def _refine(self, found: Clustering, centres: Tensor, steps: int) -> None:
        """Each view learns the clusters by ridge regression, and each sample then goes where its views say.

        A sample is scored as if it had been left out of the regression, or it would only confirm its own cluster. The
        codes are uncorrelated, so the regression needs just each cluster's sum, and leaving one out has a closed form.
        """
        form, count, views = found.form, len(centres), self._views
        inverses = []
        for view in views:
            variances, samples = self._found[f"variances/{form}/{view}"], int(self._found[f"count/{view}"])
            penalty = max(float(self._found[f"penalty/{view}"]), samples / _SAMPLES_A_PENALTY)
            inverses.append(1 / (samples * variances + penalty * variances.sum()))
        like: dict = {f"sums/{view}": (count, len(inverses[view])) for view in views}
        like["counts"] = torch.zeros(len(views), count, dtype=torch.int32)
        shares: list[Tensor] = []

        def fit(total: Tensors) -> None:
            counts = total["counts"]
            shares[:] = counts.clamp(min=1) / counts.sum(1, keepdim=True).clamp(min=1)
            targets = [total[f"sums/{v}"].T - total[f"sums/{v}"].sum(0)[:, None] * shares[v] for v in views]
            found.weights = [inverses[v][:, None] * targets[v] / shares[v].sqrt() for v in views]

        def model(view: int) -> Tensors:
            return {"weights": self._sums.rounded(found.weights[view]), "shares": shares[view]}

        given = {"centres": self._sums.rounded(centres), "widths": torch.tensor([len(one) for one in inverses])}
        fit(self._sums.ask(f"{form}_assign", like, given, lambda view: {"inverse": inverses[view]}))
        for step in range(steps):
            fit(self._sums.ask(f"{form}_reassign", like, {"steps_left": torch.tensor(steps - 1 - step)}, model))
        like = {"tables": torch.zeros(len(views), count, count, dtype=torch.int32), "losses": SHARPNESSES.shape}
        linking = [client_id for client_id, held in self._sums.held.items() if len(held) > 1]
        total = self._sums.ask(f"{form}_compare", like, None, model, linking)
        if tables := [table.double() for table in total["tables"] if table.any()]:
            found.information = sum(map(_information, tables)) / len(tables)
            found.agreement = float(sum(table.trace() for table in tables) / total["tables"].sum())
            found.sharpness = float(SHARPNESSES[total["losses"].argmin()])


def _information(table: Tensor) -> float:
    rows, columns, both = (torch.special.entr(n / table.sum()).sum() for n in (table.sum(1), table.sum(0), table))
    return float(rows + columns - both)
