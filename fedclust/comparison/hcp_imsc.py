"""HCP-IMSC (Li et al., IEEE TIP 2022). Here a view is [N, d], with a sample in each row."""

import os
from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import eigsh
from torch import Tensor

from fedclust.comparison.base import CentralClient
from fedclust.comparison.parts import euclidean_kmeans, unit
from fedclust.data.batches import Batch
from fedclust.models.units import common_unit
from fedcv.errors import FedCVError, NotApplicableError, require_positive
from fedcv.module import Exportable
from fedcv.system.console import progress

_MEMORY, _SETTLED = 4e9, 1e-4
_NO_NEW_SAMPLES = "HCP-IMSC cannot assign new samples: it learns only affinities among those that it was given"


def self_expression(values: Tensor, target: Tensor, weight: float) -> Tensor:
    """Z = (Γ + c I)⁻¹ (Γ + T), with Γ = X Xᵀ. It is then given a zero diagonal, symmetrised, and clipped at 0."""
    count, width = values.shape
    if 2 * width < count:  # the same, by the Woodbury identity
        small = values.T @ values + weight * torch.eye(width, device=values.device)
        found = torch.addmm(target / weight, values, torch.linalg.solve(small, values.T - values.T @ target / weight))
    else:
        gram = values @ values.T
        found = torch.cholesky_solve(
            gram + target, torch.linalg.cholesky(gram + weight * torch.eye(count, device=values.device))
        )
    return (found.fill_diagonal_(0) + found.T).mul_(0.5).clamp_(min=0)


def laplacian(points: Tensor, neighbours: int, hyper: bool) -> Tensor:
    """[N, N], over points [N, d] and their k nearest.

    In the graph, a neighbour weighs δ_{k+1} − δ_j, for sorted squared distances δ, and a point's weights add up to 1.
    In the hypergraph each point and its neighbours are an edge of weight 1, and L = I − D^{−½} E Eᵀ D^{−½} / (k + 1).
    """
    count, products = len(points), points @ points.T
    lengths, k = products.diagonal().clone(), min(neighbours, count - 2)
    distances, nearest = products.mul_(-2).add_(lengths).fill_diagonal_(torch.inf).topk(k + 1, largest=False)
    if hyper:
        edges = torch.cat([torch.arange(count, device=points.device)[:, None], nearest[:, :k]], 1)
        pairs = (edges[:, :, None] * count + edges[:, None]).flatten()
        together = torch.zeros(count * count, device=points.device).index_add_(0, pairs, points.new_ones(len(pairs)))
        scale = (together := together.view(count, count)).diagonal().rsqrt()
        together.mul_(scale[:, None]).mul_(-scale / (k + 1)).diagonal().add_(1)
        return together
    weights = distances[:, k:] - distances[:, :k] + 1e-12
    graph = torch.zeros_like(products).scatter_(1, nearest[:, :k], weights / weights.sum(1, keepdim=True))
    graph = (graph + graph.T) / 2
    return torch.diag(graph.sum(1)) - graph


def fill_missing(values: Tensor, present: Tensor, affinity: Tensor, smoothness: Tensor) -> Tensor:
    """The missing rows that minimise tr(Xᵀ M X), with M = (Z − I)(Z − I)ᵀ + smoothness, at unit length."""
    if present.all():
        return values
    missing, known = (~present).nonzero().flatten(), values * present[:, None]
    rows = affinity[missing]
    rows[torch.arange(len(missing), device=rows.device), missing] -= 1
    pull = rows @ (affinity.T @ known - known) + smoothness[missing] @ known
    block = rows @ rows.T + smoothness[missing][:, missing]
    return known.index_copy(0, missing, unit(-torch.linalg.solve(block, pull)))


def low_rank(affinities: Tensor, rank: int, bases: list[Tensor]) -> Tensor:
    """Each Fourier slice of [V, N, N], along the views, as a product of this rank.

    ``bases`` holds the slices' right factors, and is updated. The first time they come from a truncated SVD, and then
    from one sweep of alternating least squares.
    """
    views, found = len(affinities), torch.zeros_like(affinities)
    for number in range(views // 2 + 1):  # the other slices are the conjugates of these
        real = 2 * number % views == 0
        waves = torch.exp(-2j * torch.pi * number * torch.arange(views, device=found.device) / views)
        waves = waves.real if real else waves
        part = torch.tensordot(waves, affinities.to(waves.dtype), 1)
        if len(bases) <= number:
            bases.append(torch.svd_lowrank(part, min(2 * rank + 10, len(part)), niter=10)[2][:, :rank].mH)
        left = torch.linalg.qr(part @ bases[number].mH).Q
        bases[number] = left.mH @ part
        product = left @ bases[number]
        for view in range(views):
            found[view].add_((waves[view].conj() * product).real, alpha=(1 if real else 2) / views)
    return found


def spectral_embedding(affinity: Tensor, count: int) -> Tensor:
    """The lowest eigenvectors [N, K] of the normalised Laplacian, with rows of length 1."""
    scale = affinity.sum(1).clamp(min=1e-12).rsqrt()
    normalised = (scale[:, None] * affinity * scale).cpu().double().numpy()
    vectors = eigsh(normalised, count, which="LA", v0=np.random.rand(len(affinity)))[1]
    return unit(torch.from_numpy(vectors.copy())).to(affinity.device)


class HCPIMSC(CentralClient):
    """Each view explains a sample by the others, with affinities that are tied to a consensus and a low-rank tensor.

    Missing views are filled in smoothly over the consensus. It has no network, and needs the callback Solve.
    Unlike in the authors' code (GitHub guanyuezhen/HCP-IMSC), the hypergraph Laplacian is the usual normalised one.
    It takes 8,451 samples in two views, and fewer in more.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        smoothness: λ₁, the weight of the hypergraph.
        low_rank: λ₂, the weight of the tensor.
        neighbours: Of a sample, in the hypergraph.
        iterations: The most that are run.
    """

    needs = ("a call of solve",)
    embeddings: Tensor

    def __init__(
        self,
        num_clusters: int | None = None,
        smoothness: float = 1.0,
        low_rank: float = 1.0,
        neighbours: int = 15,
        iterations: int = 20,
    ) -> None:
        super().__init__(num_clusters, 1.0)
        require_positive(
            "model", smoothness=smoothness, low_rank=low_rank, neighbours=neighbours, iterations=iterations
        )
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        most = int((_MEMORY / 4 / (4 * len(self.widths) + 6)) ** 0.5)
        if data["samples"] > most:
            raise NotApplicableError(
                f"HCP-IMSC holds dense matrices of samples by samples. With {len(self.widths)} views the limit is "
                f"{most:,} samples, which take {_MEMORY / 1e9:.0f} GB, and the data has {data['samples']:,}."
            )
        self.register_buffer("embeddings", torch.zeros(data["samples"], self.num_clusters))
        return self.num_clusters

    def _unit_rows(self, view: int, values: Tensor, present: Tensor) -> Tensor:
        origins, sizes = common_unit(values[present], self.is_table(view))
        filled = torch.where(values.isnan(), values[present].nanmean(0).nan_to_num(), values)
        return unit((filled - origins) / sizes * present[:, None])

    @torch.no_grad()
    def solve(self) -> dict[str, Tensor]:
        samples, options, bases = self.all_samples(), self.hparams, list[Tensor]()
        views = [self._unit_rows(view, values, samples.present[:, view]) for view, values in samples.views.items()]
        affinities = views[0].new_zeros(len(views), len(samples.rows), len(samples.rows))
        consensus, copies = torch.zeros_like(affinities[0]), torch.zeros_like(affinities)
        weights, before = [1 / len(views)] * len(views), torch.inf
        with progress("Iteration", options["iterations"]) as advance:
            for iteration in range(options["iterations"]):
                for view, (values, weight) in enumerate(zip(views, weights, strict=True)):
                    target = copies[view].mul_(options["low_rank"]).add_(consensus, alpha=weight)
                    affinities[view] = self_expression(values, target, weight + options["low_rank"])
                consensus = torch.tensordot(affinities.new_tensor(weights) / sum(weights), affinities, 1)
                weights = [1 / max(2 * float(torch.dist(own, consensus)), 1e-6) for own in affinities]
                smooth = laplacian(consensus, options["neighbours"], hyper=iteration > 0).mul_(options["smoothness"])
                views = [fill_missing(x, samples.present[:, v], affinities[v], smooth) for v, x in enumerate(views)]
                copies = low_rank(affinities, self.num_clusters, bases)
                error = sum(float((x - own.T @ x).square().sum()) for x, own in zip(views, affinities, strict=True))
                advance()
                if iteration > 1 and abs(error - before) < _SETTLED * error:
                    break
                before = error
        embeddings = spectral_embedding(consensus, self.num_clusters)
        return {"embeddings": embeddings, "centres": euclidean_kmeans(embeddings, self.num_clusters, self.starts)}

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.embeddings[batch.rows], batch.labels

    def predict(self, path: str | os.PathLike, *_: Any, **__: Any) -> dict[str, list[Any]]:
        raise FedCVError(f"{_NO_NEW_SAMPLES}. Their clusters are in its assignments.csv.")

    def evaluate(self, path: str | os.PathLike, run_dir: str | os.PathLike | None = None, **_: Any) -> dict[str, Any]:
        raise FedCVError(f"{_NO_NEW_SAMPLES}.")

    def exportable(self) -> Exportable:
        raise FedCVError(f"{_NO_NEW_SAMPLES}.")
