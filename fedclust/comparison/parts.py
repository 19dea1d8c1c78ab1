"""The networks, losses and steps that several of the methods have in common."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional as F

from fedclust.models.autoencoders import mlp
from fedcv.stats.kmeans import fit_kmeans


class Autoencoder(nn.Module):
    """input–hidden–width with ReLU between the layers, and its mirror."""

    def __init__(self, inputs: int, hidden: Sequence[int], width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(inputs, *hidden, width), mlp(width, *reversed(hidden), inputs)
        for network in (self.encoder, self.decoder) if dropout else ():
            for place in range(1, len(network), 2):
                network[place] = nn.Sequential(nn.ReLU(), nn.Dropout(dropout))

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The code [B, width], and the mean squared error of what it decodes to."""
        code = self.encoder(values)
        return code, F.mse_loss(self.decoder(code).float(), values)


def unit(values: Tensor) -> Tensor:
    return F.normalize(values.float(), dim=-1)


def nce(one: Tensor, other: Tensor, temperature: float, ceiling: float | None = None) -> Tensor:
    """InfoNCE over 2B vectors, from two [B, d]: each has its counterpart as positive, and all others as negatives.

    With a ``ceiling``, a positive product t counts as ceiling − |t − ceiling|, so pairs are drawn just to that.
    """
    both = torch.cat([one, other]).float()
    places = torch.arange(len(both), device=both.device)
    products, partners = both @ both.T, places.roll(len(one))
    if ceiling is not None:
        products = torch.where(places == partners[:, None], ceiling - (products - ceiling).abs(), products)
    return F.cross_entropy((products / temperature).masked_fill(places == places[:, None], -torch.inf), partners)


def entropy(shares: Tensor) -> Tensor:
    """Along the last axis."""
    return -(shares * shares.clamp(min=1e-12).log()).sum(-1)


def imbalance(assignments: Tensor) -> Tensor:
    """log K − H(mean q), for soft assignments [B, K]. It is 0 if the clusters are used equally."""
    return math.log(assignments.shape[1]) - entropy(assignments.mean(0))


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """[B, K], from [B, d] and [K, d]."""
    return (points.float()[:, None] - centres).square().sum(2)


def student(points: Tensor, centres: Tensor) -> Tensor:
    """Soft assignments [B, K], with q_ik ∝ 1 / (1 + ‖z_i − μ_k‖²)."""
    return F.normalize(1 / (1 + squared_distances(points, centres)), p=1, dim=1)


def sharpen(assignments: Tensor, sizes: Tensor | None = None) -> Tensor:
    """S(q)_ik ∝ q_ik² / Σ_j q_jk. ``sizes`` [K] stand in for those sums."""
    return F.normalize(assignments.square() / (assignments.sum(0) if sizes is None else sizes), p=1, dim=1)


def euclidean_kmeans(points: Tensor, count: int, starts: int) -> Tensor:
    """Centres [K, d]. If fewer points differ, the centres that are left over lie at their mean."""
    members = F.one_hot(fit_kmeans(points, count, starts), count).to(points.dtype)
    sizes = members.sum(0)[:, None]
    return torch.where(sizes > 0, members.T @ points / sizes.clamp(min=1), points.mean(0))


def matching(reference: Tensor, other: Tensor) -> Tensor:
    """The order [K] of ``other``'s columns in which its choices agree most with ``reference``'s. Both are [N, K]."""
    one, two = (F.one_hot(scores.argmax(1), scores.shape[1]).float() for scores in (reference, other))
    return torch.from_numpy(linear_sum_assignment((one.T @ two).cpu().numpy(), maximize=True)[1]).to(other.device)
