"""Sums and means that take one reply at a time, so that the server never holds all replies."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from fedcv.engine.message import Tensors, is_continuous


class RunningMean:
    """The weighted mean of sets of named tensors, each over the sets that hold it.

    Floats are summed in ``dtype`` or their own, whichever is wider, and integers in FP64.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self._dtype = dtype
        self._sums: Tensors = {}
        self.weights: dict[str, float] = {}

    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        if sums := [self._sum_for(name, tensor, tensor.shape, weight) for name, tensor in tensors.items()]:
            torch._foreach_add_(sums, list(tensors.values()), alpha=weight)

    def add_rows(self, stacks: Mapping[str, Tensor], weights: list[float]) -> None:
        """Add many sets, which are the rows of these tensors."""
        vectors, weight = dict[torch.dtype, Tensor](), sum(weights)
        for name, stack in stacks.items():
            total = self._sum_for(name, stack, stack.shape[1:], weight)
            if total.dtype not in vectors:
                vectors[total.dtype] = torch.tensor(weights, dtype=total.dtype).to(total.device, non_blocking=True)
            if stack.ndim == 3 and not stack.is_contiguous():  # as a stack keeps some matrices
                total += (vectors[total.dtype] @ stack.mT.flatten(1).to(total.dtype)).view(total.T.shape).T
            else:
                rows = stack.reshape(len(weights), total.numel()).to(total.dtype)
                total.view(-1).addmv_(rows.T, vectors[total.dtype])

    def result(self) -> Tensors:
        return {name: total / self.weights[name] for name, total in self._sums.items()}

    def _sum_for(self, name: str, like: Tensor, shape: torch.Size, weight: float) -> Tensor:
        if name not in self._sums:
            dtype = torch.promote_types(self._dtype, like.dtype) if is_continuous(like) else torch.float64
            self._sums[name] = like.new_zeros(shape, dtype=dtype)
        self.weights[name] = self.weights.get(name, 0.0) + weight
        return self._sums[name]


class Total:
    """One kind of the accepted replies: its weighted mean, and its plain sum.

    Args:
        like: What replies hold. A sum is FP64 if this is, and else FP32. Integers are summed exactly, in 64 bits.
        device: Where the sum of no replies is.
        mean_dtype: The narrowest type of the mean.
        with_sum: False spares the plain sum, where nobody can ask for it.
    """

    def __init__(
        self, like: Tensors, device: torch.device, mean_dtype: torch.dtype = torch.float32, with_sum: bool = True
    ) -> None:
        self._like, self._device, self._with_sum = like, device, with_sum
        self._weighted = RunningMean(mean_dtype)
        self._sums: Tensors = {}
        self._counts: Counter[str] = Counter()

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        self._weighted.add(tensors, weight)
        if self._with_sum and tensors:
            torch._foreach_add_([self._sum_for(name, t, 1) for name, t in tensors.items()], list(tensors.values()))

    def add_rows(self, stacks: Mapping[str, Tensor], weights: list[float]) -> None:
        self._weighted.add_rows(stacks, weights)
        for name, stack in stacks.items() if self._with_sum else ():
            total = self._sum_for(name, stack[0], len(weights))
            total += stack.sum(0, dtype=total.dtype)

    def sum(self) -> Tensors:
        zeros = {name: self._zeros(like) for name, like in self._like.items() if name not in self._sums}
        return zeros | {name: total.clone() for name, total in self._sums.items()}

    def mean(self, weighted: bool = True) -> Tensors:
        if weighted:
            return self._weighted.result()
        return {name: total / self._counts[name] for name, total in self._sums.items()}

    def _sum_for(self, name: str, tensor: Tensor, count: int) -> Tensor:
        if name not in self._sums:
            self._sums[name] = self._zeros(self._like.get(name, tensor))
        self._counts[name] += count
        return self._sums[name]

    def _zeros(self, like: Tensor) -> Tensor:
        dtype = torch.promote_types(torch.float32, like.dtype) if is_continuous(like) else torch.int64
        return torch.zeros(like.shape, dtype=dtype, device=self._device)
