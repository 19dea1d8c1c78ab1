"""Regularised least squares: (A + λI) W = B for any λ, where A [D, D] is a sum over clients, and B is [D, K]."""

from collections.abc import Callable

import torch
from torch import Tensor

_CONVERGED = 1e-6

Multiply = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Given directions P [D, M], it returns them as they travelled, which may be rounded, and A P for those."""


def solve_directly(matrix: Tensor, targets: Tensor, penalty: Tensor | float) -> Tensor:
    """W, from A itself; or, if its columns are uncorrelated, from its diagonal [D]."""
    if matrix.ndim == 1:
        return (1 / (matrix + penalty))[:, None] * targets
    return torch.linalg.solve(matrix.diagonal_scatter(matrix.diagonal() + penalty), targets)


class ConjugateGradients:
    """Block conjugate gradients, which need only products with A.

    All directions are kept with their products. So a direction may be rounded before A multiplies it, and the same
    directions serve any λ.

    Attributes:
        basis: The directions so far [D, M].
        products: A times those.
    """

    def __init__(self, targets: Tensor, basis: Tensor | None = None, products: Tensor | None = None) -> None:
        self.targets = targets
        self.basis, self.products = (targets[:, :0] if part is None else part for part in (basis, products))

    def start(self, multiply: Multiply, guess: Tensor) -> None:
        """Take the first step, along a guess at W."""
        self._add(multiply, _orthonormal(guess, _CONVERGED * float(guess.norm())))

    def step(self, multiply: Multiply, penalty: float) -> None:
        """Add at most K directions, which span the residual; and none once it has converged."""
        basis, residual = self.basis, self.residual(penalty)
        residual -= basis @ torch.linalg.solve(
            basis.T @ basis, basis.T @ residual
        )  # rounding leaves a part in their span
        directions = _orthonormal(residual, _CONVERGED * float(self.targets.norm()))
        self._add(multiply, directions[:, : len(basis) - basis.shape[1]])

    def solution(self, penalty: float) -> Tensor:
        """The best W that is a combination of the directions so far."""
        return self.basis @ self._coefficients(penalty)

    def residual(self, penalty: float) -> Tensor:
        """B − (A + λI) W for that W."""
        return self.targets - (self.products + penalty * self.basis) @ self._coefficients(penalty)

    def _coefficients(self, penalty: float) -> Tensor:
        basis = self.basis
        projected = basis.T @ self.products
        values, vectors = torch.linalg.eigh((projected + projected.T) / 2)
        positive = (vectors * values.clamp(min=0)) @ vectors.T  # as A is, but for rounding on the wire
        return torch.linalg.solve(positive + penalty * basis.T @ basis, basis.T @ self.targets)

    def _add(self, multiply: Multiply, directions: Tensor) -> None:
        if directions.shape[1]:
            sent, products = multiply(directions)
            self.basis = torch.cat([self.basis, sent.to(self.basis)], 1)
            self.products = torch.cat([self.products, products.to(self.products)], 1)


def _orthonormal(vectors: Tensor, negligible: float) -> Tensor:
    """A basis of the columns' span, without the directions in which they are no longer than ``negligible``."""
    directions, lengths, _ = torch.linalg.svd(vectors, full_matrices=False)
    return directions[:, lengths > negligible]
