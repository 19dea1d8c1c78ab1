"""Standardising frozen latents for each camera, which needs no labels."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedcv.engine.message import Tensors
from fedcv.stats.moments import mean_and_deviation

_VARIANCE_FLOOR = 1e-2


class CameraNorm(nn.Module):
    """Subtracts a camera's mean latent [D], and divides by its standard deviation [D]. Nothing in it is trained."""

    mean: Tensor
    scale: Tensor

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dimensions))
        self.register_buffer("scale", torch.ones(dimensions))

    @property
    def fitted(self) -> bool:
        return bool(self.mean.any())

    def forward(self, latents: Tensor) -> Tensor:
        return (latents - self.mean) / self.scale


def measure(batches: Iterable[Tensor]) -> Tensors:
    """A ``CameraNorm``'s state from latents [B, tokens, D]. A floor tames dimensions that hardly vary."""
    count, total, squares = 0, torch.zeros(()), torch.zeros(())
    for batch in batches:
        rows = batch.flatten(0, 1).double()
        count, total, squares = count + len(rows), total + rows.sum(0), squares + rows.square().sum(0)
    return from_moments(torch.full_like(total, count), total, squares)


def from_moments(count: Tensor, total: Tensor, squares: Tensor) -> Tensors:
    """The same from each dimension's count, sum and sum of squares."""
    mean, deviation, _ = mean_and_deviation(count, total, squares)
    variance = deviation**2
    floor = _VARIANCE_FLOOR * float(variance.median()) or _VARIANCE_FLOOR * float(variance.mean()) or 1.0
    return {"mean": mean.float(), "scale": variance.clamp(min=floor).sqrt().float()}


def merge(norms: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    """The state that the clips behind several would give together. Dimensions in which cameras differ count less."""
    means, scales = (torch.stack([norm[name] for norm in norms]) for name in ("mean", "scale"))
    shares = means.new_tensor(weights) / sum(weights)
    mean = shares @ means
    return {"mean": mean, "scale": (shares @ (scales**2 + (means - mean) ** 2)).sqrt()}


def moved_to_joint(latents: list[np.ndarray], cameras: list[str], norms: dict[str, Tensors]) -> list[np.ndarray]:
    """Each clip's latent, moved from its camera's statistics to those of all the cameras together."""
    joint = merge(list(norms.values()), [cameras.count(name) for name in norms])
    gains = {name: (joint["scale"] / norm["scale"]).numpy() for name, norm in norms.items()}
    shifts = {name: joint["mean"].numpy() - norm["mean"].numpy() * gains[name] for name, norm in norms.items()}
    return [latent * gains[name] + shifts[name] for latent, name in zip(latents, cameras, strict=True)]
