"""Symmetric matrices as they travel."""

import torch
from torch import Tensor

__all__ = ["symmetric", "upper_half"]


def upper_half(matrix: Tensor) -> Tensor:
    """The D (D + 1) / 2 numbers of a symmetric matrix, in FP32."""
    return torch.cat([row[number:] for number, row in enumerate(matrix)]).float()


def symmetric(half: Tensor, size: int) -> Tensor:
    """The matrix that ``upper_half`` was given."""
    upper = half.new_ones(size, size, dtype=torch.bool).triu_()
    matrix = half.new_zeros(size, size).masked_scatter_(upper, half)
    return torch.where(upper, matrix, matrix.T)
