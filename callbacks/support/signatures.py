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


def signature(change: Tensor, sketched: Tensor) -> tuple[Tensor, Tensor]:
    """The direction ĝ = g / ‖g‖ (equation 7), as a unit sketch, and the norm r = ‖g‖ (equation 8)."""
    return torch.nn.functional.normalize(sketched, dim=0, eps=1e-30), change.norm()


class BlockAgreement:
    """One block's agreement and salience, from running sums over clients."""

    def __init__(self, width: int, device: torch.device | str = "cpu") -> None:
        self.clients = 0
        self._directions, self._changes = torch.zeros(2, width, dtype=torch.float64, device=device)
        self._squares = self._changes.new_zeros(())

    def add(self, direction: Tensor, norm: Tensor) -> None:
        direction = direction.double()
        self.add_sums(1, direction, norm * direction, direction.square().sum())

    def add_sums(self, clients: int, directions: Tensor, changes: Tensor, squares: Tensor) -> None:
        """Σ ĝ, Σ r ĝ and Σ ‖ĝ‖². A square is 1, but for rounding, or 0 for a block that did not move."""
        self.clients += clients
        self._directions += directions
        self._changes += changes
        self._squares += squares

    @property
    def agreement(self) -> float:
        """Equation 9, the mean cosine over pairs, as (‖Σĝ‖² − Σ‖ĝ‖²) / (C(C − 1)). A lone client agrees with itself."""
        if self.clients < 2:
            return 1.0
        return float(self._directions.square().sum() - self._squares) / (self.clients * (self.clients - 1))

    @property
    def salience(self) -> float:
        """Equation 10: ‖Σ r ĝ‖ / C."""
        return float(self._changes.norm()) / self.clients
