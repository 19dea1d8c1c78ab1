"""What a report works out from its runs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from fedcv.engine.scores import direction
from fedcv.report.results import Result

Interval = tuple[float, float, float]
"""An estimate, and the ends of its 95% confidence interval."""

Units = Mapping[str, Sequence[float]]
"""For each independent unit of a test set, the sum of its samples' scores and their number."""

_DRAWS = 4000


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's interval for the mean of independent values, such as the differences within pairs of runs."""
    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    if np.ptp(values) < 1e-12:  # SciPy has no interval without a spread
        return mean, mean, mean
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return mean, float(low), float(high)


def unbeaten(rows: Mapping[str, Mapping[str, float]]) -> set[str]:
    """The row with the highest mean, and those whose paired interval does not put them below it.

    It is empty unless some row is below, as it is without repeats. Each row has its values by repeat.
    """
    if not rows:
        return set()
    best = max(rows.values(), key=lambda values: np.mean(list(values.values())))
    gaps = {name: mean_interval([best[at] - row[at] for at in row if at in best]) for name, row in rows.items()}
    beaten = {name for name, gap in gaps.items() if gap and gap[1] > 0}
    return rows.keys() - beaten if beaten else set()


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

    def difference(drawn: np.ndarray) -> float:
        tested = sizes @ (counts := np.bincount(drawn, minlength=len(names)))
        return float(np.mean((gains @ counts)[tested > 0] / tested[tested > 0]))

    if len(units := np.arange(len(names))) < 2:
        return None
    how = {"method": "percentile", "n_resamples": _DRAWS, "batch": 100, "random_state": np.random.default_rng(0)}
    low, high = stats.bootstrap([units], difference, **how).confidence_interval
    return difference(units), float(low), float(high)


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
