"""Telling when a clip is far from all that a regression has learnt.

A clip's familiarity with class k is cos(φ, μₖ) + yₖ / 4, for its features φ, the class's mean features μₖ and the
regression's output yₖ. The first term is low away from all classes, and the second between them. Of several groups of
features, the cosine takes only the first, which is the kernel's. With the others, it finds fewer new actions.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

UNKNOWN = "unknown"
FEWEST = 5
"""The held-out clips that a threshold needs."""

_OUTPUT_WEIGHT = 0.25
_DEVIATIONS = 1.7  # below the mean of held-out clips
_TOWARDS_WRONG = 0.52  # and at least this far from that mean to the one of their second class
_SOFTNESS = 0.2  # of the threshold's distance from the mean, for odds of e to 1


def familiarity(features: Tensor, outputs: Tensor, means: Tensor) -> Tensor:
    """[B, K], from the first group's features [B, D₁], outputs [B, K] and means [K, D]."""
    return F.normalize(features) @ F.normalize(means[:, : features.shape[1]]).T + _OUTPUT_WEIGHT * outputs


def threshold_from(mean: float, deviation: float, mean_of_second: float) -> tuple[float, float]:
    """The least familiarity of a known clip, and the step that counts as one logit.

    The second bound keeps classes that lie far apart from losing a fixed share of their own clips. It also varies less
    with the choice of held-out clips than their deviation does.
    """
    margin = max(_DEVIATIONS * deviation, _TOWARDS_WRONG * (mean - mean_of_second), 1e-3)
    return mean - margin, _SOFTNESS * margin


def with_unknown(features: Tensor, logits: Tensor, means: Tensor, counts: Tensor, rule: Tensor) -> Tensor:
    """Logits [B, K + 1]. The last leads exactly if the familiarity with the likeliest class is below the threshold.

    ``features`` are the first group's. ``rule`` has the threshold, its step, and the factor between outputs and logits.
    A class that is too small for the model to hold its mean is never doubted.
    """
    threshold, step, sharpness = rule.unbind()
    best, chosen = logits.max(1, keepdim=True)
    lead = (threshold - familiarity(features, logits / sharpness, means).gather(1, chosen)) / step
    return torch.cat([logits, best + torch.where(counts[chosen] > 0, lead, -torch.inf).clamp(-30, 30)], 1)
