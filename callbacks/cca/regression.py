"""How each view learns a set of clusters, from each cluster's sum of its codes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from callbacks.cca.site import KERNEL
from fedcv import Tensors

_SAMPLES_A_PENALTY = 2000  # beyond this many samples the penalty grows with them, to stay above the wire's rounding
_KERNEL_PENALTY = 0.3
_TRUST = 0.25  # a view's scores count by this power of how well it predicts the clusters
_FLAT, _SHARP = 0.01, 1000.0


class Regression:
    """Ridge regression on the clusters' centred indicators y − π, each over the root of its cluster's share π.

    The codes are uncorrelated, so it needs just each cluster's sum, and leaving a sample out has a closed form.

    Args:
        found: What ``Features`` keeps.
        gains: A factor for each view's scores.

    Attributes:
        inverses: By view, the diagonal of the inverse of its penalised scatter [m].
    """

    def __init__(self, found: Tensors, form: str, views: int, gains: Sequence[float] = ()) -> None:
        self.kernel, self._gains = form == KERNEL, gains or [1.0] * views
        self._variances = [found[f"variances/{form}/{view}"] for view in range(views)]
        self.widths, self.inverses = list(map(len, self._variances)), dict[int, Tensor]()
        for view, variances in enumerate(self._variances):
            samples = int(found[f"count/{view}"])
            penalty = max(float(found[f"penalty/{view}"]), samples / _SAMPLES_A_PENALTY)
            self.inverses[view] = self._inverse(variances, samples, penalty)

    def fit(self, total: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """Each view's weights [m, K], and its terms [3, K]: π, the targets' scales, and the scores' thresholds."""
        weights, terms = [], []
        for view, inverse in self.inverses.items():
            sums, counts = total[f"sums/{view}"], total[f"counts/{view}"]
            shares = counts.clamp(min=1) / counts.sum().clamp(min=1)
            targets = sums.T - sums.sum(0)[:, None] * shares
            solved, leverage = inverse[:, None] * targets, (self._variances[view] @ inverse).clamp(max=0.95)
            own = ((targets * solved).sum(0) / counts.clamp(min=1) - leverage * (1 - shares)) / (1 - leverage)
            scales, thresholds = self._decision(shares, own.clamp(min=0))
            scales = scales * self._gains[view]
            weights.append(solved * scales)
            terms.append(torch.stack([shares, scales, thresholds * scales]))
        return weights, terms

    def _inverse(self, variances: Tensor, samples: int, penalty: float) -> Tensor:
        return 1 / (samples * variances + penalty * variances.sum())

    def _decision(self, shares: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """Each cluster's scale and threshold [K]. ``own`` is what its members score for it when they are left out."""
        return shares.rsqrt(), torch.zeros_like(shares)


class Midway(Regression):
    """A cluster's score counts from half of what its members score.

    Counted from zero, the border would pass through the mean of all samples, which lies within a large cluster. The
    members' score is averaged with what the view's R² predicts for it, or the vaguest cluster would take all doubts.
    """

    def _inverse(self, variances: Tensor, samples: int, penalty: float) -> Tensor:
        return super()._inverse(variances, samples, penalty * (_KERNEL_PENALTY if self.kernel else 1))

    def _decision(self, shares: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        explained = (own.sum() / (len(own) - 1)).clamp(min=1e-3)
        return explained**_TRUST * shares.rsqrt(), (own + explained * (1 - shares).clamp(min=0)) / 4


class Centroids(Regression):
    """The rule of k-means, x · μ − ‖μ‖² / 2, which is the limit of a large penalty."""

    def _inverse(self, variances: Tensor, samples: int, penalty: float) -> Tensor:
        return torch.full_like(variances, _FLAT / samples)

    def _decision(self, shares: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        return _SHARP / shares, own / 2
