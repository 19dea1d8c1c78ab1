"""Telling when a clip is far from all that a regression has learnt.

A clip's familiarity with class k is (yₖ − the largest other y) − 1.5 ‖φ − μₖ‖², for its features φ, the regression's
outputs y and the class's mean features μₖ. The first term is low between classes, and the second away from all of them.
"""

import torch
from torch import Tensor

UNKNOWN = "unknown"
FEWEST = 5
"""The held-out clips that a threshold needs."""

_DISTANCE_WEIGHT = 1.5
_DEVIATIONS = 1.7  # below the mean of held-out clips
_TOWARDS_WRONG = 0.39  # and at least this far from that mean to the one of their second class
_SOFTNESS = 0.1  # of the threshold's distance from the mean, for odds of e to 1


def familiarity(features: Tensor, outputs: Tensor, means: Tensor) -> Tensor:
    """[B, K], from features [B, D], outputs [B, K] and means [K, D]."""
    first, second = outputs.topk(2).values.split(1, 1)
    distances = features.square().sum(1, keepdim=True) - 2 * features @ means.T + means.square().sum(1)
    return outputs - torch.where(outputs == first, second, first) - _DISTANCE_WEIGHT * distances


def threshold_from(mean: float, deviation: float, mean_of_second: float) -> tuple[float, float]:
    """The least familiarity of a known clip, and the step that counts as one logit.

    The second bound keeps classes that lie far apart from losing a fixed share of their own clips.
    """
    margin = max(_DEVIATIONS * deviation, _TOWARDS_WRONG * (mean - mean_of_second), 1e-3)
    return mean - margin, _SOFTNESS * margin


def with_unknown(features: Tensor, logits: Tensor, means: Tensor, counts: Tensor, rule: Tensor) -> Tensor:
    """Logits [B, K + 1]. The last leads exactly if the familiarity with the likeliest class is below the threshold.

    ``rule`` has the threshold, its step, and the factor between outputs and logits. A class that is too small for the
    model to hold its mean is never doubted.
    """
    threshold, step, sharpness = rule.unbind()
    best, chosen = logits.max(1, keepdim=True)
    lead = (threshold - familiarity(features, logits / sharpness, means).gather(1, chosen)) / step
    return torch.cat([logits, best + torch.where(counts[chosen] > 0, lead, -torch.inf).clamp(-30, 30)], 1)
