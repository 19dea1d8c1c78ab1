"""For methods that keep the relative sizes of a view's columns: what to do if those are in different units."""

import torch
from torch import Tensor

_TABLE_APART, _MATRIX_APART = 3, 10


def unit_sizes(deviation: Tensor, named: bool) -> Tensor:
    """Divisors [D] that bring columns with these deviations [D] to one unit. They are ones if they seem to have one.

    A table's columns, which are ``named``, are standardised unless they are alike. A matrix may be pixels or counts,
    whose sizes mean something, so only a column far above the median one is brought down to it.
    """
    ones, varying = torch.ones_like(deviation), deviation[deviation > 0]
    if not len(varying):
        return ones
    if named:
        return deviation.where(deviation > 0, 1) if varying.max() > _TABLE_APART * varying.min() else ones
    return torch.where(deviation > _MATRIX_APART * varying.median(), deviation / varying.median(), ones)


def common_unit(values: Tensor, named: bool) -> tuple[Tensor, Tensor]:
    """What to subtract from samples [N, D] and to divide them by. A column that keeps its unit keeps its origin."""
    mean = values.nanmean(0).nan_to_num()
    sizes = unit_sizes((values - mean).square().nanmean(0).nan_to_num().sqrt(), named)
    return mean.where(sizes != 1, 0), sizes
