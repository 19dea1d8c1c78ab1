"""The leading eigenvectors of a symmetric matrix A [D, D] that is a sum over clients, by subspace iteration."""

import torch
from torch import Tensor

from fedcv.stats.least_squares import Multiply


def iterate(multiply: Multiply, start: Tensor, passes: int) -> tuple[Tensor, Tensor]:
    """Orthonormalise ``start`` [D, M] and multiply it by A, so many times. Return the last directions and products."""
    directions = products = start
    for _ in range(passes):
        directions, products = multiply(torch.linalg.qr(products).Q)
    return directions, products


def eigenvectors(directions: Tensor, projected: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A's largest eigenvalues [count] within the span of orthonormal Q, and their vectors [D, count], from Qᵀ A Q."""
    values, rotation = (part.flip(-1)[..., :count] for part in torch.linalg.eigh(projected))
    return values, directions @ rotation
