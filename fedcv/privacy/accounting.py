"""From noise to ε and back, through dp-accounting. Neighbours differ by adding or removing one unit."""

from functools import cache, partial
from typing import Any, Literal

from fedcv.privacy.libraries import library

_LEAST_NOISE, _LEAST_SAMPLED_NOISE = 0.1, 0.3  # below these the accountant is slow
_INTERVAL = 1e-3  # of the privacy loss, which is rounded up


def epsilon_of(
    noise: float, delta: float, rate: float = 1.0, steps: int = 1, accountant: Literal["pld", "rdp"] = "pld"
) -> float:
    """ε after so many Gaussian sums over Poisson samples. ``noise`` is the deviation over the sensitivity."""
    return float(_accountant(accountant).compose(_event(rate, steps, noise)).get_epsilon(delta))


@cache
def noise_for(epsilon: float, delta: float, rate: float = 1.0, steps: int = 1) -> float:
    """The noise, to within a percent of the least, under which those sums have this ε. A huge ε is not used up."""
    if rate == 1 and steps > 1:
        return noise_for(epsilon, delta) * steps**0.5
    dp, least, low = library("dp_accounting"), _LEAST_NOISE if rate == 1 else _LEAST_SAMPLED_NOISE, 2.0
    while epsilon_of(2 * low, delta, rate, steps) > epsilon:
        low *= 2
    while epsilon_of(low, delta, rate, steps) <= epsilon:
        if low == least:
            return low
        low = max(low / 2, least)
    bracket, event = dp.ExplicitBracketInterval(low, 2 * low), partial(_event, rate, steps)
    return float(dp.calibrate_dp_mechanism(partial(_accountant, "pld"), event, epsilon, delta, bracket, tol=low / 200))


def _accountant(kind: str) -> Any:
    dp = library("dp_accounting")
    return dp.rdp.RdpAccountant() if kind == "rdp" else dp.pld.PLDAccountant(value_discretization_interval=_INTERVAL)


def _event(rate: float, steps: int, noise: float) -> Any:
    dp = library("dp_accounting")
    step = dp.GaussianDpEvent(noise)
    return dp.SelfComposedDpEvent(step if rate == 1 else dp.PoissonSampledDpEvent(rate, step), steps)
