"""The queries that find the directions which views share, and the clusters in them."""

from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from callbacks.cca.site import KERNEL, LINEAR, Samples
from fedclust.cca import CCAClient
from fedclust.metrics import silhouette
from fedcv import Client, Query, Summands, Total
from fedcv.stats import kmeans

SHARPNESSES = 2 ** torch.arange(-3, 6.1, 0.25)
"""The factors that are tried between the scores and the logits."""

_ROWS_AT_ONCE = 4096

Parts = Iterator[dict[str, Summands]]
Totals = dict[str, Total]


class Step(Query):
    @property
    def exchange(self) -> str:
        return f"cca/{self.kind}"


# The directions that views share


class Links(Step):
    """Σ aᵀb for each two views, over the even samples and over the odd ones; and each view's sum over linked samples.

    Attributes:
        sizes: How many leading columns of each view's code count.
    """

    kernel: bool
    sizes: list[int]

    def totals(self, model: CCAClient) -> Totals:
        totals: Totals = {}
        for view, size in enumerate(self.sizes):
            totals |= {f"sum/{view}": Total((size,), dtype=None), f"linked/{view}": Total()}
        for (a, rows), (b, columns) in combinations(enumerate(self.sizes), 2):
            totals |= {f"{a}/{b}": Total((rows, columns), 2, dtype=None), f"count/{a}/{b}": Total((), 2)}
        return totals

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        present, ones = samples.present, torch.ones_like(samples.weights)
        codes = {v: samples.code(v)[:, : self.sizes[v]] * samples.weights.sqrt()[:, None] for v in samples.views}
        for view, code in codes.items():
            linked = present[:, view] & samples.linked
            yield {f"sum/{view}": Summands(code, group=linked), f"linked/{view}": Summands(ones, group=linked)}
        for a, b in combinations(codes, 2):
            halves = (torch.arange(len(ones), device=ones.device) % 2).where(present[:, a] & present[:, b], -1)
            yield {f"{a}/{b}": Summands(codes[a], codes[b], halves), f"count/{a}/{b}": Summands(ones, group=halves)}


class Embed(Step):
    """Has a client keep its samples' places in the shared directions, and counts those that will place centres.

    Attributes:
        half: If it is given, only a random half of the samples is taken, which this number seeds.
        linked_only: Only samples with several views place centres; or, if ``view`` is given, those that have it.
        height: If it is given, it is a further coordinate. Angles then measure distances in the other coordinates.
    """

    kernel: bool
    directions: dict[int, Tensor]
    half: int | None
    linked_only: bool
    view: int | None = None
    height: float | None = None

    @property
    def exchange(self) -> str:
        return f"cca/{KERNEL if self.kernel else LINEAR}_embed"

    def totals(self, model: CCAClient) -> Totals:
        return {"count": Total()}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        points, taken = samples.points(self.directions), samples.present.any(1)
        if self.half is not None:
            draws = torch.Generator().manual_seed(2 * (client.id * 1000 + self.half) + 1)
            taken &= (torch.rand(len(taken), generator=draws) < 0.5).to(taken.device)
        placing = taken & samples.having(self.view) if self.linked_only else taken
        points = F.normalize(points if self.height is None else F.pad(points, (0, 1), value=self.height), dim=1)
        client.state["cca/embedding"] = {"values": points, "taken": taken, "placing": placing}
        yield {"count": Summands(placing, group=placing)}


class Lloyd(Step, kmeans.Lloyd):
    """It also counts each cluster's samples and linked samples, and sums the silhouettes."""

    def totals(self, model: CCAClient) -> Totals:
        sums, counts = Total(self.centres.shape[1:], len(self.centres), dtype=None), Total((), len(self.centres))
        return {"sums": sums, "counts": counts, "linked": counts, "silhouette": Total(dtype=None)}

    def summands(self, client: Client) -> Parts:
        kept, linked = client.read_state("cca/embedding"), client.read_state("cca")["present"].sum(1) > 1
        for points, placing, links in zip(
            *(t.split(_ROWS_AT_ONCE) for t in (kept["values"], kept["placing"], linked)), strict=True
        ):
            clusters, ones = self.nearest(points, placing), points.new_ones(len(points))
            yield {
                "sums": Summands(points, group=clusters),
                "counts": Summands(ones, group=clusters),
                "linked": Summands(ones, group=clusters.where(links, -1)),
                "silhouette": Summands(
                    silhouette(points, self.centres) if len(self.centres) > 1 else 0 * ones, group=placing
                ),
            }


class Weigh(Step):
    """Has each sample count in later covariances by the weight of its cell."""

    centres: Tensor
    weights: Tensor

    def summands(self, client: Client) -> tuple[()]:
        cells = (client.read_state("cca/embedding")["values"] @ self.centres.T).argmax(1)
        client.state["cca"]["weights"] = self.weights[cells]
        return ()


# Each view's regression on the clusters


class ClusterSums(Step):
    """``widths`` has the width of each view's code."""

    kernel: bool
    count: int
    widths: list[int]

    def totals(self, model: CCAClient) -> Totals:
        totals = dict.fromkeys(("members", "linked"), counts := Total((), self.count))
        for view, width in enumerate(self.widths):
            totals |= {f"sums/{view}": Total((width,), self.count, dtype=None), f"counts/{view}": counts}
        return totals


class Assign(ClusterSums):
    """The samples that placed the centres go to the nearest. If there is one cluster more, all the rest go there.

    Attributes:
        inverses: By view, the diagonal of the regression's inverse, which gives the samples' leverages.
        groups: If it is given, each centre's cluster.
    """

    centres: Tensor
    inverses: dict[int, Tensor]
    groups: Tensor | None = None

    def summands(self, client: Client) -> Parts:
        kept = client.read_state("cca/embedding")
        clusters = torch.cat([(points @ self.centres.T).argmax(1) for points in kept["values"].split(_ROWS_AT_ONCE)])
        used = kept["placing"]
        if self.groups is not None:
            clusters = self.groups[clusters]
        elif self.count > len(self.centres):
            clusters, used = clusters.where(used, self.count - 1), kept["taken"]
        yield Samples(client, self.kernel).start_search(clusters, used, self.inverses)


class Reassign(ClusterSums):
    """A third of the samples sit out each step but the last. If all moved at once, pairs would swap for ever."""

    weights: dict[int, Tensor]
    terms: dict[int, Tensor]
    steps_left: int

    def summands(self, client: Client) -> Parts:
        samples, kept, left = Samples(client, self.kernel), client.state["cca/search"], self.steps_left
        best = torch.stack(list(samples.left_out_scores(self.weights, self.terms).values())).sum(0).argmax(1)
        waits = kept["used"] & (torch.arange(len(best), device=best.device) % 3 == left % 3) & (left > 0)
        kept["clusters"] = torch.where(waits, kept["clusters"], best)
        kept["used"] = client.read_state("cca/embedding")["taken"]
        yield samples.cluster_sums()


class Choices(Step):
    """For each view, a table of its own choice of cluster by the other views' choice."""

    kernel: bool
    count: int
    weights: dict[int, Tensor]
    terms: dict[int, Tensor]

    def totals(self, model: CCAClient) -> Totals:
        return {f"table/{view}": Total((self.count,), self.count) for view in range(len(model.widths))}

    def choices(
        self, samples: Samples, scores: dict[int, Tensor]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, dict[str, Summands]]]:
        """For each view: its scores [N, K], the others' choice [N], the samples that have both [N], and its table."""
        whole = torch.stack(list(scores.values())).sum(0)
        for view, own in scores.items():
            linked, others = samples.present[:, view] & samples.linked, (whole - own).argmax(1)
            chosen = F.one_hot(others, self.count) * samples.weights[:, None]
            yield own, others, linked, {f"table/{view}": Summands(chosen, group=own.argmax(1).where(linked, -1))}


class Compare(Choices):
    """It also sums the cross-entropy between each view's scores and the others' choice."""

    def totals(self, model: CCAClient) -> Totals:
        return super().totals(model) | {"losses": Total(SHARPNESSES.shape)}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        factors = SHARPNESSES.to(samples.weights.device)
        losses = factors.new_zeros(len(samples.weights), len(factors))
        for own, others, linked, table in self.choices(samples, samples.left_out_scores(self.weights, self.terms)):
            yield table
            for rows in linked.nonzero().flatten().split(_ROWS_AT_ONCE):
                aims = others[rows, None].expand(-1, len(factors))
                losses[rows] += F.cross_entropy(
                    own[rows, :, None] * factors, aims, reduction="none", label_smoothing=1e-3
                )
        yield {"losses": Summands(losses, group=samples.linked)}


class Overlap(Step):
    """A table of one solution's clusters by another's. It has both ``weights`` [2, m, K] and ``thresholds`` [2, K]."""

    kernel: bool
    count: int
    weights: dict[int, Tensor]
    thresholds: dict[int, Tensor]

    def totals(self, model: CCAClient) -> Totals:
        return {"table": Total((self.count,), self.count)}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        scores = [
            samples.code(view) @ self.weights[view] - self.thresholds[view][:, None] * samples.present[:, view, None]
            for view in samples.views
        ]
        one, other = torch.stack(scores).sum(0).argmax(2)
        yield {"table": Summands(F.one_hot(other, self.count), group=one.where(samples.present.any(1), -1))}


QUERIES = (Links, Embed, Lloyd, Weigh, Assign, Reassign, Compare, Overlap)
