"""The mean and deviation of each column over all clients' samples."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.message import Tensors
from fedcv.engine.query import Query, Summands, Total
from fedcv.errors import require

_CONSTANT = 1e-6  # a deviation of this share of the mean is FP32's rounding
_FLOOR = 0.1
_VARIES = "varies"


class Moments(Query):
    """For each column, how many values it has, their sum, and the sum of their squares. A subclass gives the samples.

    Samples that are stored sparsely have every column, and are counted once, under ``sparse``.

    Under a minimum count, a column that is the same in all but a few of a client's samples reads as empty, unless other
    clients make up the minimum. Its products with the other columns would be those few samples.
    """

    width: int

    def values(self, client: Client) -> Iterable[tuple[Tensor, Tensor | None]]:
        """For each batch its values, [B, D] or [B, tokens, D] with NaN for empty cells, and which samples count [B]."""
        raise NotImplementedError

    def functions(self, values: Tensor) -> Tensors:
        """What is summed of the values, in FP64. Each function must keep a zero."""
        return {"sum": values, "squares": values * values}

    def totals(self, model: Any) -> dict[str, Total]:
        names = ("count", *self.functions(torch.zeros(0)))
        columns = dict.fromkeys(names, Total((self.width,), dtype=torch.float64))
        return columns | {"sparse": Total(dtype=torch.float64), _VARIES: Total((self.width,))}

    def usable(self, client: Client) -> Tensor | None:
        """While it is answered under a minimum count: the columns that vary in enough samples [D]."""
        found = client.weighting.get(_VARIES)
        return None if found is None else found.columns.to(client.model.device)

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        usable, usual = self.usable(client), None
        for values, counted in self.values(client):
            values = values.double()
            if values.is_sparse:
                parts = {name: _with_values(values, part) for name, part in self.functions(values.values()).items()}
            else:
                empty = values.isnan()
                parts = self.functions(values.nan_to_num() if empty.any() else values) | {"count": ~empty}
            if usable is not None:
                parts = {name: part * usable for name, part in parts.items()}
            if values.is_sparse:
                parts["sparse"] = torch.ones(len(values), device=values.device)
            if client.plan.policy is not None and client.plan.policy.fewest > 1:
                usual = _usual(values, counted, client.plan.policy.fewest) if usual is None else usual
                parts[_VARIES] = (
                    _with_values(values, values.values() != 0) if usual is None else values.nan_to_num() != usual
                )
            yield {name: Summands(p.sum(1) if p.ndim == 3 else p, group=counted) for name, p in parts.items()}


def mean_and_deviation(count: Tensor, total: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of each column [D]; and whether it varies by more than rounding."""
    count = count.where(count > 0, 1)
    mean = total / count
    deviation = (squares / count - mean**2).clamp(min=0).sqrt()
    return mean, deviation, deviation > _CONSTANT * mean.abs()


def standardisation(moments: Tensors, same_unit: bool) -> tuple[Tensor, Tensor]:
    """The mean [D] and a gain [D]: 1 / deviation, or 0 for a constant column.

    If the columns have the ``same_unit``, one that hardly varies is noise, and is not raised to the others' level.
    """
    mean, deviation, varies = mean_and_deviation(moments["count"], moments["sum"], moments["squares"])
    require(varies.any(), "Every feature is constant over the training clips, so there is nothing to learn from.")
    floor = _FLOOR * float(deviation[varies].median()) * same_unit
    return mean.float(), torch.where(varies, 1 / deviation.clamp(min=floor), 0).float()


def _with_values(sparse: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        sparse.indices(), values.double(), sparse.shape, is_coalesced=True, check_invariants=False
    )


def _usual(values: Tensor, counted: Tensor | None, minimum: int) -> Tensor | None:
    """If all but fewer than the minimum have one value in a column, it is the median of any 2 × minimum − 1 samples."""
    if values.is_sparse:
        return None
    first = (values if counted is None or not counted.any() else values[counted])[: 2 * minimum - 1]
    return first.nan_to_num().flatten(0, -2).median(0).values
