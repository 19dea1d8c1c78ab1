"""Block signatures, and the statistics that the server takes from them (FedCVU's equations 7 to 10)."""

from functools import lru_cache

import torch
from torch import Tensor

_FOLD = 65_521  # a prime, so that it lines up with no layer's rows


class CountSketch:
    """A seeded linear map to ``width`` numbers that keeps inner products, with an error near 1/√width.

    Every coordinate is added, with a random sign, to one random bucket. Short vectors are left as they are. In long
    ones, coordinates 65,521 apart share their bucket, which spares most of the scattered additions.
    """

    def __init__(self, width: int | None) -> None:
        self._width = width

    def width_for(self, length: int) -> int:
        return min(length, self._width or length)

    def __call__(self, vector: Tensor, seed: int) -> Tensor:
        length, width = len(vector), self.width_for(len(vector))
        if width == length:
            return vector
        buckets, signs = _hashes(length, width, seed, vector.device)
        folded = vector.new_zeros(len(buckets), dtype=torch.float32)
        for values, flips in zip(vector.split(_FOLD), signs.split(_FOLD), strict=True):
            folded[: len(values)].addcmul_(values, flips)
        return folded.new_zeros(width).index_add_(0, buckets, folded)


@lru_cache(maxsize=32)
def _hashes(length: int, width: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Buckets and signs. They are drawn on the CPU, so that sites with different devices share them."""
    generator = torch.Generator().manual_seed(seed)
    buckets = torch.randint(width, (min(length, _FOLD),), generator=generator)
    return buckets.to(device), (torch.randint(2, (length,), generator=generator).float() * 2 - 1).to(device)


def signature(change: Tensor, sketched: Tensor) -> Tensor:
    """ĝ, r ĝ and ‖ĝ‖² in one vector, whose sum over clients is all that the server needs.

    ĝ = g / ‖g‖ is the direction (equation 7), as a unit sketch, and r = ‖g‖ the norm (equation 8). The square is 1, or
    0 for a block that did not move.
    """
    direction = torch.nn.functional.normalize(sketched, dim=0, eps=1e-30)
    return torch.cat([direction, change.norm() * direction, direction.square().sum()[None]])


def agreement_and_salience(total: Tensor, clients: int) -> tuple[float, float]:
    """From the sum of C signatures: equation 9, the mean cosine over pairs, and equation 10, ‖Σ r ĝ‖ / C.

    The first is (‖Σĝ‖² − Σ‖ĝ‖²) / (C(C − 1)). A lone client agrees with itself.
    """
    (directions, changes), squares = total[:-1].double().chunk(2), float(total[-1])
    pairs = clients * (clients - 1)
    return (float(directions.square().sum()) - squares) / pairs if pairs else 1.0, float(changes.norm()) / clients
