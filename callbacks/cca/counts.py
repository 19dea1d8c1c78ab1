"""Choosing the number of clusters, from the best candidate at each count."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from callbacks.cca.candidates import Candidate

SHARED_RULE = (
    "The evidence is what one view's cluster says about the others', less what chance would give. The more the "
    "views disagree, the more it falls with further clusters, and with small margins over the samples' next best "
    "cluster. The run takes the fewest clusters that come within the error of the highest evidence."
)
PLAIN_RULE = (
    "No view can confirm another's clusters, so the evidence is how much likelier the samples are under a Gaussian "
    "for each cluster than under one for all, less a price for each cluster."
)

_COUNTS = (*range(2, 13), 14, 16, 18, 20, 25, 30, 40, 50)
_SAMPLES_A_CLUSTER, _PATIENCE, _ALWAYS = 6, 4, 12
_LEAST_DOUBT, _MOST_DOUBT = 0.01, 0.2
_CHANCE, _STEEPNESS, _DISCOUNT = 2.0, 10.0, 0.085
_FAIR, _CLEAR = 0.7, 0.9  # agreements
_PRICE = 0.04


def choose_count(best_of: Callable[[int], Candidate], samples: int) -> tuple[int, list[dict[str, Any]]]:
    """The count, and the measures of each that was tried. ``samples`` is how many can confirm a cluster."""
    counts = [count for count in _COUNTS if count <= max(4, samples // _SAMPLES_A_CLUSTER)]
    tried: dict[int, Candidate] = {}
    for number, count in enumerate(counts):
        tried[count] = best_of(count)
        if count >= _ALWAYS and number >= counts.index(_fewest(tried, samples)) + _PATIENCE:
            break
    place = counts.index(best := _fewest(tried, samples))
    if tried[best].agreement > _CLEAR or tried[best].separation is not None:  # then one more or fewer can be told
        between = range(counts[max(0, place - 1)], counts[min(len(counts) - 1, place + 1)])
        tried |= {count: best_of(count) for count in between if count not in tried}
    values = evidence(tried, samples)
    return _fewest(tried, samples), [_measures(tried[count], values[count]) for count in sorted(tried)]


def evidence(tried: dict[int, Candidate], samples: int) -> dict[int, float]:
    """For each count K, (I − 2 d K (K − 1) / N) × M^(10 d) × exp(−0.085 d K), where d = min(1 − κ, 0.2).

    A true cluster adds to the information I, however small it is. Cutting one lowers the margin M. But real classes
    have parts on which the views half agree, and so I goes on rising: hence the last factor. True clusters that lie at
    unequal distances lower M too, so it counts for little where the views confirm every cluster. Where they agree
    poorly at all counts, even a true cluster adds little, and M's power is lowered in proportion. In that power, d is
    at least 0.01.
    """
    usual = statistics.fmean(found.agreement for count, found in tried.items() if count <= _ALWAYS)
    steepness, values = _STEEPNESS * min(1, max(0, usual) / _FAIR), {}
    for count, found in tried.items():
        if found.separation is not None:
            values[count] = found.separation - _PRICE * count
            continue
        doubt = _doubt(found)
        beyond_chance = max(0.0, found.information - _CHANCE * doubt * count * (count - 1) / samples)
        power = steepness * max(doubt, _LEAST_DOUBT)
        values[count] = beyond_chance * found.margin**power * math.exp(-_DISCOUNT * doubt * count)
    return values


def _doubt(found: Candidate) -> float:
    return min(max(1 - found.agreement, 0), _MOST_DOUBT)


def _fewest(tried: dict[int, Candidate], samples: int) -> int:
    values = evidence(tried, samples)
    best = max(values, key=values.__getitem__)
    error = 0.003 + 0.5 * (_doubt(tried[best]) / samples) ** 0.5
    return min(count for count, value in values.items() if value >= values[best] - error * abs(values[best]))


def _measures(found: Candidate, value: float) -> dict[str, Any]:
    names = ("information", "agreement", "margin") if found.separation is None else ("separation", "explained")
    measures = {name: round(getattr(found, name), 3) for name in names}
    return {"count": found.solution.count, "evidence": round(value, 3)} | measures
