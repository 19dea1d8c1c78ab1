"""Solving (A + λI) W = B for any λ, where A [D, D] is a sum over clients, and B is [D, K]."""

import torch
from torch import Tensor

_CONVERGED = 1e-6


def solve_in(basis: Tensor, products: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The coefficients [M, K] of the best W that is a combination of ``basis`` [D, M]. ``products`` is A · basis."""
    projected = basis.T @ products
    values, vectors = torch.linalg.eigh((projected + projected.T) / 2)
    positive = (vectors * values.clamp(min=0)) @ vectors.T  # as A is, but for rounding on the wire
    return torch.linalg.solve(positive + penalty * basis.T @ basis, basis.T @ targets)


def residual_of(basis: Tensor, products: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """B − (A + λI) W for that W."""
    return targets - (products + penalty * basis) @ solve_in(basis, products, targets, penalty)


def next_directions(basis: Tensor, products: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """The next step of block conjugate gradients: at most K directions, and none once it has converged.

    They span the residual. All earlier directions are kept, so a direction may be rounded before A multiplies it.
    """
    residual = residual_of(basis, products, targets, penalty)
    residual -= basis @ torch.linalg.solve(basis.T @ basis, basis.T @ residual)  # rounding leaves a part in their span
    return orthonormal(residual, _CONVERGED * float(targets.norm()))[:, : len(basis) - basis.shape[1]]


def orthonormal(vectors: Tensor, negligible: float) -> Tensor:
    """A basis of the columns' span, without the directions in which they are no longer than ``negligible``."""
    directions, lengths, _ = torch.linalg.svd(vectors, full_matrices=False)
    return directions[:, lengths > negligible]
