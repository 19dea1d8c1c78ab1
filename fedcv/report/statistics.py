"""What a report works out from its runs."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from fedcv.report.results import Result

Interval = tuple[float, float, float]
"""An estimate, and the ends of its 95% confidence interval."""

Units = Mapping[str, Sequence[float]]
"""For each independent unit of a test set, the sum of its samples' scores and their number."""

_DRAWS = 4000


def direction(score: str) -> int:
    """1 if more is better, and −1 if less is."""
    return -1 if re.search(r"(^|[/_])(loss|error|r?mse|mae|nll|perplexity)($|[/_])", score.lower()) else 1


def paired_interval(differences: Sequence[float]) -> Interval | None:
    """Student's interval for the mean of independent differences."""
    if len(differences) < 2:
        return None
    mean = float(np.mean(differences))
    reach = float(stats.t.ppf(0.975, len(differences) - 1) * np.std(differences, ddof=1) / math.sqrt(len(differences)))
    return mean, mean - reach, mean + reach


def resampled_interval(pairs: Sequence[tuple[Units, Units]]) -> Interval | None:
    """A percentile bootstrap for the mean over pairs of runs of their difference, which resamples whole units.

    A unit that several pairs were tested on is drawn for all of them at once.
    """
    if not pairs or any(
        {n: u[1] for n, u in one.items()} != {n: u[1] for n, u in other.items()} for one, other in pairs
    ):
        return None
    names = sorted({name for one, _ in pairs for name in one})
    gains = np.array([[one[n][0] - other[n][0] if n in one else 0 for n in names] for one, other in pairs], float)
    sizes = np.array([[one[n][1] if n in one else 0 for n in names] for one, _ in pairs], float)

    def difference(counts: np.ndarray) -> float:
        tested = sizes @ counts
        return float(np.mean((gains @ counts)[tested > 0] / tested[tested > 0]))

    rng = np.random.default_rng(0)
    draws = [
        difference(np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names))) for _ in range(_DRAWS)
    ]
    low, high = np.quantile(draws, [0.025, 0.975])
    return difference(np.ones(len(names))), float(low), float(high)


def converged_at(result: Result, score: str, margin: float) -> int | None:
    """The first scored round within ``margin`` of the run's best: on validation data if it has any."""
    curve = result.curve(f"val/{score}") or result.curve(score)
    curve = {number: direction(score) * value for number, value in curve.items() if math.isfinite(value)}
    best = max(curve.values(), default=0)
    return next((number for number, value in curve.items() if value >= best - margin - 1e-12), None)


def mean_curve(curves: Sequence[Mapping[int, float]]) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The rounds that all curves have, and the mean and standard deviation there."""
    rounds = sorted(set.intersection(*map(set, curves))) if curves else []
    values = np.array([[curve[number] for number in rounds] for curve in curves] or [[]], float)
    return rounds, values.mean(0), values.std(0, ddof=1) if len(curves) > 1 else np.zeros(len(rounds))
