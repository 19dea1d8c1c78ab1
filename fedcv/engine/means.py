"""Weighted means that take one reply at a time, so that the server never holds all replies."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedcv.engine.message import Tensors


class RunningMean:
    """The weighted mean of sets of named tensors, each over the sets that hold it.

    Floats are summed in ``dtype``, and integers in FP64.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype = dtype
        self._sums: Tensors = {}
        self._weights: dict[str, float] = {}

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        for name, tensor in tensors.items():
            if name not in self._sums:
                dtype = self._dtype if tensor.is_floating_point() else torch.float64
                self._sums[name] = torch.zeros_like(tensor, dtype=dtype)
            self._sums[name].add_(tensor, alpha=weight)
            self._weights[name] = self._weights.get(name, 0.0) + weight

    def result(self) -> Tensors:
        return {name: total / self._weights[name] for name, total in self._sums.items()}
