"""The model of the default clustering recipe: for each view, fixed features and a linear score for each cluster."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedclust.data.batches import Batch
from fedclust.models.client import ClusterClient
from fedcv import limits
from fedcv.errors import require, require_positive

MOST_CHOSEN = 50
"""The most clusters that ``auto`` considers."""

_SHARPNESS = 1.5  # γ, times the mean squared distance between two samples


class ViewMap(nn.Module):
    """From a view's values [B, D], dense or sparse, to a score for each cluster [B, K]. The server sets its buffers.

    Attributes:
        roots: Whether it takes square roots.
        unit_rows: Whether it scales each sample to length 1, as suits counts of words.
        mean: What stands in for an empty cell, after any root [D].
        gain: Multiplies each column [D].
        basis: The principal directions [D, P], scaled so that the components' variances add up to 1.
        offset: The mean of the components [P].
        readout: Weights for the components, and then for their Fourier features [P + R, K].
        bias: [K].
    """

    roots: Tensor
    unit_rows: Tensor
    mean: Tensor
    gain: Tensor
    basis: Tensor
    offset: Tensor
    readout: Tensor
    bias: Tensor
    frequencies: Tensor

    def __init__(self, width: int, components: int, random_features: int, clusters: int) -> None:
        super().__init__()
        limits.BASIS_VALUES.check("A view's width, times model.components", width * components)
        self.components = count = min(width, components)
        for name in ("roots", "unit_rows"):
            self.register_buffer(name, torch.tensor(False))
        shapes = {"mean": (width,), "gain": (width,), "basis": (width, count), "offset": (count,)}
        for name, shape in (shapes | {"readout": (count + random_features, clusters), "bias": (clusters,)}).items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("frequencies", _frequencies(count, random_features // 2), persistent=False)

    def prepared(self, values: Tensor) -> Tensor:
        """The scaled columns. They are not centred, so sparse values stay sparse."""
        if not values.is_sparse:
            values = signed_root(values) if self.roots else values
            values = torch.where(values.isnan(), self.mean, values) * self.gain
            return F.normalize(values, dim=1) if self.unit_rows else values
        (rows, columns), stored = values.indices(), values.values()
        stored = (signed_root(stored) if self.roots else stored) * self.gain[columns]
        if self.unit_rows:
            stored = stored / stored.new_zeros(len(values)).index_add_(0, rows, stored**2).sqrt().clamp(min=1e-12)[rows]
        return torch.sparse_coo_tensor(
            values.indices(), stored, values.shape, is_coalesced=True, check_invariants=False
        )

    def centred(self, values: Tensor) -> Tensor:
        """``prepared``, less the mean where that is free. A large mean would cost a small variance its precision."""
        prepared = self.prepared(values)
        return prepared if self.unit_rows else prepared.to_dense() - self.mean * self.gain

    def principal(self, values: Tensor) -> Tensor:
        """The components [B, P]."""
        return self.centred(values) @ self.basis - self.offset

    def fourier(self, components: Tensor) -> Tensor:
        """Random features [B, R] of the Gaussian kernel on the components."""
        angles = components @ self.frequencies
        return torch.cat([angles.cos(), angles.sin()], 1) / max(1, angles.shape[1]) ** 0.5

    def forward(self, values: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            components = self.principal(values)
            return torch.cat([components, self.fourier(components)], 1) @ self.readout + self.bias


class CCAClient(ClusterClient):
    """Scores each cluster from each view alone, and adds up the scores of the views that a sample has.

    Nothing in it is trained by gradients: ``CCAEnsemble`` solves for it. A sample's embedding is its scores, at unit
    length, so the centres are the axes.

    Args:
        num_clusters: How many clusters, or auto to choose from 2 to 50. By default, as many as the data has classes.
        components: How many principal components are kept of each view.
        random_features: How many Fourier features of those stand for the kernel. With 0, only the linear form is tried.
    """

    needs: tuple[str, ...] = ("cluster scores",)
    takes_sparse = joins_views = True
    sharpness: Tensor

    def __init__(
        self, num_clusters: int | Literal["auto"] | None = None, components: int = 100, random_features: int = 1500
    ) -> None:
        super().__init__(MOST_CHOSEN if num_clusters == "auto" else num_clusters, 1.0, None)
        require_positive("model", components=components)
        even = 0 <= random_features <= limits.SCATTER_WIDTH.most and random_features % 2 == 0
        require(even, f"model: random_features must be even, and from 0 to {limits.SCATTER_WIDTH.most:,}.")
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        require(not data["supervised"], "data.supervised is for method/h2_supervised. This recipe never reads labels.")
        sizes = self.hparams["components"], self.hparams["random_features"], self.num_clusters
        self.scalers = nn.ModuleList(ViewMap(width, *sizes) for width in self.widths)
        self.register_buffer("sharpness", torch.tensor(1.0))
        return self.num_clusters

    def view_map(self, view: int) -> ViewMap:
        found = self.scalers[view]
        assert isinstance(found, ViewMap)
        return found

    @property
    def found_clusters(self) -> int:
        return vars(self).get("fixed_clusters") or int(self.centres.any(1).sum()) or self.num_clusters

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        return F.normalize(self._summed(views, present), dim=1)

    def forward(self, batch: Batch) -> Tensor:
        return self.sharpness * self._summed(self.scaled(batch), batch.present)[:, : self.found_clusters]

    def _summed(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        return torch.stack([scores * present[:, view, None] for view, scores in views.items()]).sum(0)


def signed_root(values: Tensor) -> Tensor:
    return values.abs().sqrt() * values.sign()


def _frequencies(size: int, count: int) -> Tensor:
    """Orthogonal random features (Yu et al., 2016) [size, count], from NumPy's frozen generator."""
    draws = torch.from_numpy(np.random.RandomState(0).standard_normal((math.ceil(count / size), size, size)))
    rotations, triangles = torch.linalg.qr(draws)
    blocks = rotations * (triangles.diagonal(dim1=1, dim2=2).sign() * draws.norm(dim=1))[:, None]
    return (blocks.transpose(0, 1).flatten(1)[:, :count] * _SHARPNESS**0.5).float()
