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
        self.targets, self.basis, self.products = targets, targets[:, :0], targets[:, :0]
        # PᵀP, PᵀAP and PᵀB for the basis P. Each step adds only its own rows and columns.
        self._gram, self._projected, self._aims = targets[:0, :0], targets[:0, :0], targets[:0]
        self._positive, self._found = self._projected, dict[float, Tensor]()
        if basis is not None and products is not None:
            self._extend(basis, products)

    def start(self, multiply: Multiply, guess: Tensor) -> None:
        """Take the first step, along a guess at W."""
        self._add(multiply, _orthonormal(guess, _CONVERGED * float(guess.norm())))

    def step(self, multiply: Multiply, penalty: float) -> None:
        """Add at most K directions, which span the residual; and none once it has converged."""
        basis, residual = self.basis, self.residual(penalty)
        residual -= basis @ torch.linalg.solve(self._gram, basis.T @ residual)  # rounding leaves a part in their span
        directions = _orthonormal(residual, _CONVERGED * float(self.targets.norm()))
        self._add(multiply, directions[:, : len(basis) - basis.shape[1]])

    def solution(self, penalty: float) -> Tensor:
        """The best W that is a combination of the directions so far."""
        return self.basis @ self._coefficients(penalty)

    def residual(self, penalty: float) -> Tensor:
        """B − (A + λI) W for that W."""
        return self.targets - (self.products + penalty * self.basis) @ self._coefficients(penalty)

    def _coefficients(self, penalty: float) -> Tensor:
        if penalty not in self._found:
            self._found[penalty] = torch.linalg.solve(self._positive + penalty * self._gram, self._aims)
        return self._found[penalty]

    def _add(self, multiply: Multiply, directions: Tensor) -> None:
        if directions.shape[1]:
            sent, products = multiply(directions)
            self._extend(sent.to(self.basis), products.to(self.products))

    def _extend(self, directions: Tensor, products: Tensor) -> None:
        self.basis, self.products = torch.cat([self.basis, directions], 1), torch.cat([self.products, products], 1)
        self._gram = _bordered(self._gram, self.basis.T @ directions)
        one_way = self.basis.T @ products
        other_way = self.products.T @ directions if len(self._projected) else one_way.T
        self._projected = _bordered(self._projected, (one_way + other_way) / 2)
        self._aims, self._found = torch.cat([self._aims, directions.T @ self.targets]), {}
        self._positive = self._projected
        if torch.linalg.cholesky_ex(self._projected).info:  # A is positive, but for rounding on the wire
            values, vectors = torch.linalg.eigh(self._projected)
            self._positive = (vectors * values.clamp(min=0)) @ vectors.T


def _bordered(matrix: Tensor, columns: Tensor) -> Tensor:
    """A symmetric matrix [M, M] with further columns [M + K, K], and the same as rows."""
    return torch.cat([torch.cat([matrix, columns[: len(matrix)].T]), columns], 1)


def _orthonormal(vectors: Tensor, negligible: float) -> Tensor:
    """A basis of the columns' span, without the directions in which they are no longer than ``negligible``."""
    squares, turns = (part.flip(-1) for part in torch.linalg.eigh(vectors.T.double() @ vectors.double()))
    kept = squares > negligible**2
    return vectors @ (turns[:, kept] / squares[kept].sqrt()).to(vectors)
