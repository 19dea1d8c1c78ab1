"""Energy-DIMC (Wang, Du, Ning and Li, ACM MM 2025)."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedclust.comparison.base import CentralClient
from fedclust.comparison.parts import Autoencoder, unit
from fedclust.data.batches import Batch
from fedclust.models.autoencoders import mlp
from fedcv.errors import require_non_negative, require_positive

_HEADS, _DROPOUT, _WIDTH = 4, 0.1, 20
Energy = Callable[[Tensor], Tensor]
"""From points [..., d] to their energies [...]."""


def energy_contrast(own: Tensor, fused: Tensor, energy: Energy, temperature: float, gamma: float) -> Tensor:
    """Cross-entropy over r_i·F_j / τ − γ min(5, |E(r_i) − E(F_j)|), for a view [B, d] and the fusion [B, d].

    It counts for less, down to a tenth, the further their mean energies are apart.
    """
    one, other = energy(own), energy(fused)
    logits = own @ fused.T / temperature - gamma * (one[:, None] - other).abs().clamp(max=5)
    weight = (-(other.mean() - one.mean()).abs()).exp().clamp(min=0.1).detach()
    return weight * F.cross_entropy(logits, torch.arange(len(own), device=own.device))


def energy_alignment(energies: Tensor, present: Tensor, valid: Tensor) -> Tensor:
    """Σ_v [(e_v − ê_v)² + 0.01 ê_v²] + Σ_{v<w} (ē_v − ē_w)², the means being over present, imputed and valid samples.

    All three arguments are [B, V].
    """
    imputed = valid & ~present
    held, filled, both = ((energies * mask).sum(0) / mask.sum(0).clamp(min=1) for mask in (present, imputed, valid))
    total = (((held - filled).square() + 0.01 * filled.square()) * (imputed.any(0) & present.any(0))).sum()
    return total + sum((one - other).square() for one, other in combinations(both[valid.any(0)], 2))


def langevin(start: Tensor, energy: Energy, steps: int, size: float, noise: float) -> Tensor:
    """Repeat x ← n(x − size ∇E(x) + noise ξ)."""
    points = start.detach()
    for _ in range(steps):
        (slope,) = torch.autograd.grad(energy(points.requires_grad_()).sum(), points)
        points = unit(points.detach() - size * slope + noise * torch.randn_like(points))
    return points


def nearest_donors(energies: Tensor, present: Tensor) -> Tensor:
    """For each view [V], the other one whose present samples have the nearest mean energy."""
    means = (energies * present).sum(0) / present.sum(0).clamp(min=1)
    return (means[:, None] - means).abs().masked_fill(~present.any(0), 1e30).fill_diagonal_(torch.inf).argmin(1)


def _kaiming(*widths: int) -> nn.Sequential:
    network = mlp(*widths)
    for layer in (module for module in network if isinstance(module, nn.Linear)):
        nn.init.kaiming_normal_(layer.weight)
        nn.init.constant_(layer.bias, 0.1)
    return network


class EnergyDIMC(CentralClient):
    """One energy function, shared by the views, guides the imputation of their features and the contrast between them.

    Its phases are pretrain and align. Features are scaled from 0 to 1. In prediction a view is imputed from the one
    that all training samples choose, so that an answer does not depend on its batch.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The widths of the hidden layers of an encoder, an imputer and the energy.
        width: The width of an encoder's output.
        temperature: τ, in the contrast.
        gamma: γ, the weight of energies in the contrast.
        langevin_steps: The steps that draw the negatives of contrastive divergence.
        lr: Adam's learning rate.
        loss_weights: Weights by term: reconstruction, contrast, and alignment and divergence, which are 0.1 by default.
    """

    terms = ("reconstruction", "contrast", "alignment", "divergence")
    phases = ("pretrain", "align")
    donors: Tensor

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (256, 256),
        width: int = 64,
        temperature: float = 1.0,
        gamma: float = 0.1,
        langevin_steps: int = 50,
        lr: float = 3e-3,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__(num_clusters, lr, {"alignment": 0.1, "divergence": 0.1, **(loss_weights or {})})
        require_positive("model", width=width, hidden=min(hidden, default=1), temperature=temperature)
        require_non_negative("model", gamma=gamma, langevin_steps=langevin_steps)
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        hidden, width = self.hparams["hidden"], self.hparams["width"]
        self.views: Any = nn.ModuleList(Autoencoder(inputs, hidden, width, _DROPOUT) for inputs in self.widths)
        self.head = nn.Sequential(nn.Linear(width, _WIDTH), nn.LayerNorm(_WIDTH), nn.Dropout(_DROPOUT))
        self.imputers = nn.ModuleList(_kaiming(_WIDTH, *hidden, _WIDTH) for _ in self.widths)
        self.energy_network = _kaiming(_WIDTH, *hidden, 1)
        nn.init.normal_(list(self.energy_network.parameters())[-2], std=0.01)
        self.queries, self.keys = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.register_buffer("donors", torch.arange(len(self.widths)).roll(1))  # as all training samples choose them
        return _WIDTH

    def energy(self, points: Tensor) -> Tensor:
        return F.softplus(self.energy_network(points).float()).squeeze(-1)

    def impute(self, features: Tensor, present: Tensor, donors: Tensor) -> tuple[Tensor, Tensor]:
        """Features [B, V, d] with a missing one made from its donor's, and which are now valid [B, V]."""
        given, valid = features[:, donors], present | present[:, donors]
        made = torch.stack([unit(imputer(given[:, view])) for view, imputer in enumerate(self.imputers)], 1)
        return torch.where(present[..., None], features, made) * valid[..., None], valid

    def fuse(self, features: Tensor, valid: Tensor) -> Tensor:
        """F = n(Σ a_v r_v), where a is the softmax of each view's attention to itself."""
        queries, keys = (own(features).unflatten(2, (_HEADS, -1)).transpose(1, 2) for own in (self.queries, self.keys))
        logits = (queries @ keys.transpose(2, 3)).float() / queries.shape[3] ** 0.5
        attention = F.dropout(logits.masked_fill(~valid[:, None, None], -1e30).softmax(3), _DROPOUT, self.training)
        scores = (attention.mean(1) * torch.eye(features.shape[1], device=valid.device)).sum(2) * valid
        return unit((scores.softmax(1)[..., None] * features).sum(1))

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        present, errors = batch.present, []
        features = self.centres.new_zeros(*present.shape, _WIDTH)
        for view, values in self.scaled(batch).items():
            if (has := present[:, view]).any():
                code, error = self.views[view](values[has])
                errors.append(error * values.shape[1])
                features[has, view] = unit(self.head(code))
        if self.phase == "pretrain":
            return self.weigh_terms({"reconstruction": torch.stack(errors).mean()}, len(present))
        with torch.no_grad():
            donors = nearest_donors(self.energy(features), present)
        features, valid = self.impute(features, present, donors)
        fused, how = self.fuse(features, valid), (self.energy, self.hparams["temperature"], self.hparams["gamma"])
        negatives = langevin(fused, self.energy, self.hparams["langevin_steps"], 0.1, 0.05)
        terms = {
            "reconstruction": torch.stack(errors).sum(),
            "contrast": sum(energy_contrast(features[m, v], fused[m], *how) for v, m in enumerate(valid.T) if m.any()),
            "alignment": energy_alignment(self.energy(features), present, valid),
            "divergence": F.softplus(self.energy(fused) - self.energy(negatives) + 1).mean(),
        }
        return self.weigh_terms(terms, len(present))

    def on_train_end(self) -> None:
        with torch.no_grad():
            features = self.eval()._features(self.scaled(samples := self.all_samples()), samples.present)
            self.donors.copy_(nearest_donors(self.energy(features), samples.present))
        super().on_train_end()

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        return self.fuse(*self.impute(self._features(views, present), present, self.donors))

    def _features(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        absent = self.centres.new_zeros(present.shape[0], _WIDTH)
        each = [unit(self.head(own.encoder(views[v]))) if v in views else absent for v, own in enumerate(self.views)]
        return torch.stack(each, 1) * present[..., None]
