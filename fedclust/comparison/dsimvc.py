"""DSIMVC (Tang and Liu, ICML 2022)."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedclust.comparison.base import CentralClient
from fedclust.comparison.parts import Autoencoder, imbalance, unit
from fedclust.data.batches import Batch
from fedclust.models.autoencoders import mlp
from fedcv.errors import require_positive

_NEIGHBOURS, _LOOKAHEAD, _WEIGHER_LR = 3, 1e-3, 4e-4
Outputs = tuple[Tensor, Tensor]
"""Every view's features h [V, B, d] and assignments q [V, B, K]."""


def feature_terms(one: Tensor, other: Tensor) -> Tensor:
    """ℓ_i = −2 a_i·b_i + Σ_{j≠i} (a_i·b_j)² / (B − 1), as [B], for two views [B, d]."""
    products = one @ other.T
    own = products.diagonal()
    return -2 * own + (products.square().sum(1) - own.square()) / max(len(own) - 1, 1)


def cluster_loss(one: Tensor, other: Tensor) -> Tensor:
    """For two views' assignments [B, K]. A cluster's column should resemble that of the same cluster in the other view
    more than those of the other clusters in its own, and clusters should be used equally.
    """
    a, b = unit(one.T), unit(other.T)
    places = torch.arange(len(a), device=a.device)
    logits = [torch.where(places == places[:, None], (a * b).sum(1), own @ own.T) for own in (a, b)]
    return F.cross_entropy(torch.cat(logits), places.repeat(2)) + imbalance(one) + imbalance(other)


def pair_losses(outputs: Outputs, weights: Tensor | None = None) -> Tensor:
    """The two losses, summed over pairs of views. With weights ω [B], the first is Σ ω_i ℓ_i / (B Σ ω_i)."""
    (features, assignments), total = outputs, outputs[0].new_zeros(())
    for v, w in combinations(range(len(features)), 2):
        terms = feature_terms(features[v], features[w])
        total = total + (terms if weights is None else weights * terms / weights.sum()).mean()
        total = total + cluster_loss(assignments[v], assignments[w])
    return total


def lookahead_gradients(
    inner: Tensor,
    parameters: Mapping[str, Tensor],
    outer: Callable[[dict[str, Tensor]], Tensor],
    of: list[Tensor],
    step: float,
) -> tuple[Tensor, ...]:
    """The gradients of outer(θ − step ∇ inner) with respect to ``of``, on which the inner loss depends."""
    gradients = torch.autograd.grad(inner, list(parameters.values()), create_graph=True)
    ahead = {name: parameters[name] - step * gradient for name, gradient in zip(parameters, gradients, strict=True)}
    return torch.autograd.grad(outer(ahead), of, retain_graph=True)


def impute(views: list[Tensor], present: Tensor, features: Tensor, rows: Tensor) -> list[Tensor]:
    """Every view of some samples. A missing one is the mean over the nearest samples that have it.

    Nearness is the product of ``features`` [V, N, d] in a view that both have. The first such view gives three
    neighbours, and each further one gives one.
    """
    filled = []
    for view, values in enumerate(views):
        total, count = values[rows] * present[rows, view, None], present[rows, view].float()
        for other in range(len(views)):
            askers = (~present[rows, view] & present[rows, other]).nonzero().flatten()
            holders = (present[:, view] & present[:, other]).nonzero().flatten()
            products = features[other, rows[askers]] @ features[other, holders].T
            nearest = holders[products.topk(min(_NEIGHBOURS, len(holders))).indices]
            used = (count[askers, None] == 0) | (torch.arange(nearest.shape[1], device=rows.device) == 0)
            total[askers] += (values[nearest] * used[..., None]).sum(1)
            count[askers] += used.sum(1)
        filled.append(total / count.clamp(min=1)[:, None])
    return filled


class _Network(nn.Module):
    def __init__(self, widths: list[int], hidden: tuple[int, ...], width: int, head_width: int, clusters: int) -> None:
        super().__init__()
        self.views: Any = nn.ModuleList(Autoencoder(inputs, hidden, width) for inputs in widths)
        self.features, self.assignments = mlp(width, width, head_width), mlp(width, width, clusters)

    def forward(self, views: list[Tensor], normalise: bool = False) -> Outputs:
        """Features are at most √3 long, or with ``normalise`` just 1."""
        codes = torch.stack([own.encoder(values) for own, values in zip(self.views, views, strict=True)])
        features = self.features(codes).float()
        lengths = features.norm(dim=2, keepdim=True)
        shrunk = unit(features) if normalise else features * (3**0.5 / lengths.clamp(min=3**0.5))
        return shrunk, self.assignments(codes).float().softmax(2)


class DSIMVC(CentralClient):
    """Missing views are imputed from neighbours, and a learnt weight says how far each imputed sample is trusted.

    Its phases are pretrain (the autoencoders), helper (a copy of them, which finds the first neighbours) and weigh.
    Unlike the authors' code (GitHub Gasteinh/DSIMVC), the helper starts from the pre-trained autoencoders, and the
    weigher and the network take their steps together.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The widths of an encoder's hidden layers.
        width: The width of its output.
        head_width: The width of the features h.
        lr: Adam's learning rate.
        reimpute: Find the neighbours anew at each step, from a running mean of the features.
    """

    trains_on_complete = True
    terms = ("reconstruction", "contrast")
    phases = ("pretrain", "helper", "weigh")

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (500, 500, 2000),
        width: int = 512,
        head_width: int = 128,
        lr: float = 3e-4,
        reimpute: bool = False,
    ) -> None:
        super().__init__(num_clusters, lr)
        require_positive("model", width=width, head_width=head_width, hidden=min(hidden, default=1))
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        shape: Any = self.widths, *(self.hparams[name] for name in ("hidden", "width", "head_width")), self.num_clusters
        self.network, self.helper = _Network(*shape), _Network(*shape)
        self.weigher = nn.Sequential(mlp(self.num_clusters, 100, 1), nn.Sigmoid())
        return self.num_clusters

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [*self.network.parameters(), *self.helper.parameters()]},
            {"params": self.weigher.parameters(), "lr": _WEIGHER_LR},
        ]
        return torch.optim.Adam(groups, lr=self.lr, fused=True)

    @torch.no_grad()
    def on_train_start(self) -> None:
        self.fit_scalers(samples := self.all_samples())
        if self.phase == "helper" and not self.current_epoch:
            self.helper.load_state_dict(self.network.state_dict())
        if self.phase == "weigh":
            self._views, self._present = list(self.scaled(samples).values()), samples.present
            self._memory = self.helper(self._views, normalise=True)[0]

    def on_train_end(self) -> None:
        """The network gives the clusters, without k-means."""

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        views = list(self.scaled(batch).values())
        if self.phase == "pretrain":
            errors = [own(values)[1] for own, values in zip(self.network.views, views, strict=True)]
            return self.weigh_terms({"reconstruction": sum(errors)}, len(batch.rows))
        loss = (
            pair_losses(self.helper(views, normalise=True)) if self.phase == "helper" else self._weighed(batch, views)
        )
        return self.weigh_terms({"contrast": loss}, len(batch.rows))

    def _weighed(self, batch: Batch, views: list[Tensor]) -> Tensor:
        """J. Its gradient for the network holds ω fixed, and that for the weigher is the one after a look ahead."""
        outputs, incomplete = self.network(views), (~self._present.all(1)).nonzero().flatten()
        if len(incomplete) < 2:
            return pair_losses(outputs)
        rows = incomplete[torch.randperm(len(incomplete))[: max(len(batch.rows), 2)].to(self.device)]
        imputed = self.network(impute(self._views, self._present, self._memory, rows))
        weights, complete = self.weigher(imputed[1].detach().mean(0)).float().flatten(), pair_losses(outputs)

        def on_complete(ahead: dict[str, Tensor]) -> Tensor:
            return pair_losses(torch.func.functional_call(self.network, ahead, (views,)))

        trained = {name: own for name, own in self.network.named_parameters() if ".decoder." not in name}
        (slope,) = lookahead_gradients(
            complete + pair_losses(imputed, weights), trained, on_complete, [weights], _LOOKAHEAD
        )
        for chosen, (features, _) in ((batch.rows, outputs), (rows, imputed)) if self.hparams["reimpute"] else ():
            self._memory[:, chosen] = unit(self._memory[:, chosen] + unit(features.detach()))
        return complete + pair_losses(imputed, weights.detach()) + (slope * (weights - weights.detach())).sum()

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        """q, averaged over a sample's views."""
        network, shares = self.network, present / present.sum(1, keepdim=True)
        each = (
            network.assignments(network.views[v].encoder(x)).float().softmax(1) * shares[:, v, None]
            for v, x in views.items()
        )
        return torch.stack(list(each)).sum(0)

    def forward(self, batch: Batch) -> Tensor:
        return self.embed(batch)[0].clamp(min=1e-12).log()
