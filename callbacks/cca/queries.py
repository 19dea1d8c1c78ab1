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
        linked_only: Only samples with several views place centres.
    """

    kernel: bool
    directions: dict[int, Tensor]
    half: int | None
    linked_only: bool

    @property
    def exchange(self) -> str:
        return f"cca/{KERNEL if self.kernel else LINEAR}_embed"

    def totals(self, model: CCAClient) -> Totals:
        return {"count": Total()}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        parts = [samples.code(view)[:, : len(self.directions[view])] @ self.directions[view] for view in samples.views]
        taken = samples.present.any(1)
        if self.half is not None:
            draws = torch.Generator().manual_seed(2 * (client.id * 1000 + self.half) + 1)
            taken &= (torch.rand(len(taken), generator=draws) < 0.5).to(taken.device)
        placing = taken & samples.linked if self.linked_only else taken
        points = F.normalize(torch.stack(parts).sum(0), dim=1)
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


class _ClusterSums(Step):
    """``widths`` has the width of each view's code."""

    kernel: bool
    count: int
    widths: list[int]

    def totals(self, model: CCAClient) -> Totals:
        totals = dict.fromkeys(("members", "linked"), counts := Total((), self.count))
        for view, width in enumerate(self.widths):
            totals |= {f"sums/{view}": Total((width,), self.count, dtype=None), f"counts/{view}": counts}
        return totals


class Assign(_ClusterSums):
    """The samples that placed the centres go to the nearest. If there is one cluster more, all the rest go there.

    Attributes:
        inverses: By view, the diagonal of the regression's inverse, which gives the samples' leverages.
    """

    centres: Tensor
    inverses: dict[int, Tensor]

    def summands(self, client: Client) -> Parts:
        samples, kept = Samples(client, self.kernel), client.read_state("cca/embedding")
        leverages = torch.zeros_like(samples.present, dtype=torch.float32)
        for view in samples.views:
            leverages[:, view] = (samples.code(view).square() @ self.inverses[view]).clamp(max=0.95)
        clusters, used = (kept["values"] @ self.centres.T).argmax(1), kept["placing"]
        if self.count > len(self.centres):
            clusters, used = clusters.where(used, self.count - 1), kept["taken"]
        client.state["cca/search"] = {"clusters": clusters, "used": used, "leverages": leverages}
        yield samples.cluster_sums()


class Reassign(_ClusterSums):
    """A third of the samples sit out each step but the last. If all moved at once, pairs would swap for ever."""

    weights: dict[int, Tensor]
    shares: dict[int, Tensor]
    steps_left: int

    def summands(self, client: Client) -> Parts:
        samples, kept, left = Samples(client, self.kernel), client.state["cca/search"], self.steps_left
        best = torch.stack(list(samples.left_out_scores(self.weights, self.shares).values())).sum(0).argmax(1)
        waits = kept["used"] & (torch.arange(len(best), device=best.device) % 3 == left % 3) & (left > 0)
        kept["clusters"] = torch.where(waits, kept["clusters"], best)
        kept["used"] = client.read_state("cca/embedding")["taken"]
        yield samples.cluster_sums()


class Compare(Step):
    """For each view, a table of its own choice by the other views' choice; and the cross-entropy between them."""

    kernel: bool
    count: int
    weights: dict[int, Tensor]
    shares: dict[int, Tensor]

    def totals(self, model: CCAClient) -> Totals:
        tables = {f"table/{view}": Total((self.count,), self.count) for view in range(len(model.widths))}
        return tables | {"losses": Total(SHARPNESSES.shape)}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        scores, factors = samples.left_out_scores(self.weights, self.shares), SHARPNESSES.to(samples.weights.device)
        whole, losses = torch.stack(list(scores.values())).sum(0), factors.new_zeros(len(samples.weights), len(factors))
        for view, own in scores.items():
            linked, others = samples.present[:, view] & samples.linked, (whole - own).argmax(1)
            chosen = F.one_hot(others, self.count) * samples.weights[:, None]
            yield {f"table/{view}": Summands(chosen, group=own.argmax(1).where(linked, -1))}
            for rows in linked.nonzero().flatten().split(_ROWS_AT_ONCE):
                aims = others[rows, None].expand(-1, len(factors))
                losses[rows] += F.cross_entropy(
                    own[rows, :, None] * factors, aims, reduction="none", label_smoothing=1e-3
                )
        yield {"losses": Summands(losses, group=samples.linked)}


class Overlap(Step):
    """A table of one solution's clusters by another's. ``weights`` has both, by view [2, m, K]."""

    kernel: bool
    count: int
    weights: dict[int, Tensor]

    def totals(self, model: CCAClient) -> Totals:
        return {"table": Total((self.count,), self.count)}

    def summands(self, client: Client) -> Parts:
        samples = Samples(client, self.kernel)
        one, other = torch.stack([samples.code(view) @ self.weights[view] for view in samples.views]).sum(0).argmax(2)
        yield {"table": Summands(F.one_hot(other, self.count), group=one.where(samples.present.any(1), -1))}


QUERIES = (Links, Embed, Lloyd, Weigh, Assign, Reassign, Compare, Overlap)
