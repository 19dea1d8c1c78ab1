"""The mean and deviation of each dimension over all clients' rows, from sums."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedcv import Client, Server
from fedcv.errors import require

_CONSTANT = 1e-6  # a deviation of this share of the mean is FP32's rounding
_FLOOR = 0.1


def send_moments(client: Client, batches: Iterable[Tensor]) -> None:
    """Answer ``standardisation`` with the count, sum and sum of squares of rows [..., D]."""
    rows = (batch.flatten(0, -2).double() for batch in batches)
    sums = sum(torch.stack([torch.full_like(r[0], len(r)), r.sum(0), r.square().sum(0)]) for r in rows)
    client.send("moments", {"sums": torch.as_tensor(sums)}, exact=True)


def standardisation(server: Server, exchange: str, dimensions: int, same_unit: bool) -> tuple[Tensor, Tensor]:
    """Run an exchange, and return the mean [D] and a gain [D]: 1 / deviation, or 0 for a constant dimension.

    If the dimensions have the ``same_unit``, one that hardly varies is noise, and is not raised to the others' level.
    """
    server.exchange(exchange, {"moments": {"sums": torch.empty(3, dimensions, dtype=torch.float64)}})
    count, total, squares = server.sum("moments")["sums"]
    require(count[0] > 0, f"No client has answered the exchange {exchange}.")
    mean = total / count
    deviation = (squares / count - mean**2).clamp(min=0).sqrt()
    varies = deviation > _CONSTANT * mean.abs()
    require(varies.any(), "Every feature is constant over the training clips, so there is nothing to learn from.")
    floor = _FLOOR * float(deviation[varies].median()) * same_unit
    return mean.float(), torch.where(varies, 1 / deviation.clamp(min=floor), 0).float()
