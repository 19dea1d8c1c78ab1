"""What the clients of a cohort log."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fedcv.engine.message import Tensors
from fedcv.engine.scores import Recorder, pair, value_key
from fedcv.engine.stacked.trees import Unstackable


class Logs:
    """Sums stay on the device, and their weights on the host, until the round is over."""

    def __init__(self, recorder: Recorder, count: int, device: torch.device) -> None:
        self._recorder, self._count = recorder, count
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(count, device=device))
        self._weights: dict[str, list[int]] = defaultdict(lambda: [0] * count)

    def add(self, rows: Any, members: list[int], sums: Tensors, weights: dict[str, int]) -> None:
        """``rows`` picks the ``members`` from a tensor."""
        if self._recorder.has_metrics:
            raise Unstackable("a step or a hook logs a torchmetrics metric")
        for name, total in sums.items():
            if len(members) == self._count:
                self._sums[name].add_(total)
            elif isinstance(rows, Tensor):
                self._sums[name].index_add_(0, rows, total.float())
            else:
                self._sums[name][rows].add_(total)
            held, weight = self._weights[name], weights[name]
            for number in members:
                held[number] += weight

    def of(self, number: int) -> Tensors:
        """One client's values as they travel."""
        return {
            value_key(name): pair(sums[number], self._weights[name][number])
            for name, sums in self._sums.items()
            if self._weights[name][number]
        }

    def together(self) -> Tensors | None:
        """All clients' added up, if they have all logged the same."""
        if not all(map(all, self._weights.values())):
            return None
        return {value_key(n): pair(sums.sum(), sum(self._weights[n])) for n, sums in self._sums.items()}
