"""The budget that a model has cost, over all the runs that led to it."""

import logging
from typing import Any

from fedcv.engine.callback import Callback
from fedcv.engine.plan import Plan
from fedcv.errors import require
from fedcv.privacy.accounting import epsilon_of, noise_for
from fedcv.privacy.mechanism import DifferentialPrivacy, find_privacy, shares_noise

History = list[dict[str, Any]]
"""An entry for each run, oldest first. A model's file has it among its notes."""

NOT_PRIVATE: dict[str, Any] = {}
_log = logging.getLogger("fedcv")


def spending(callbacks: list[Callback], plan: Plan, earlier: History | None) -> History:
    """The history after this run. It is empty if no run was private."""
    now = NOT_PRIVATE
    if privacy := find_privacy(callbacks):
        gaussian = privacy.unit == "client" or not plan.trains  # as opposed to DP-SGD's sums over random samples
        now = {"epsilon": privacy.epsilon, "delta": privacy.delta, "unit": privacy.unit}
        now |= {"gaussian": gaussian, "summed": shares_noise(callbacks), "against_a_site": privacy.against_a_site}
    history = [*(earlier or ()), now]
    return history if any(history) else []


def check_history(privacy: DifferentialPrivacy | None, earlier: History) -> None:
    for run in filter(None, earlier):
        if privacy is None:
            _log.warning("trainer.init_from is a private model, but this run is not private, and so nor is its model.")
            return
        require(
            run["unit"] == privacy.unit,
            f"trainer.init_from is private for one {run['unit']}, and this run would be for one {privacy.unit}. "
            "Their budgets cannot be added: keep the unit.",
        )


def total(runs: History) -> tuple[float, float]:
    """ε and δ of private runs together. Gaussian sums compose exactly. Otherwise the runs' ε and δ add up."""
    if len(runs) == 1 or not all(run["gaussian"] for run in runs):
        return sum(run["epsilon"] for run in runs), sum(run["delta"] for run in runs)
    noise, delta = sum(noise_for(run["epsilon"], run["delta"]) ** -2 for run in runs) ** -0.5, runs[-1]["delta"]
    return max(round(epsilon_of(noise, delta) + 5e-4, 3), *(run["epsilon"] for run in runs)), delta


def add_to_summary(summary: dict[str, Any], history: History) -> None:
    """Make the summary's ``privacy`` that of the model, where it has been that of the last run."""
    remarks, runs = summary["remarks"], list(filter(None, history))
    if not runs:
        return
    if not history[-1]:
        remarks["privacy"] = "none: it started from a private model, and continued without noise"
        return
    (epsilon, delta), own = total(runs), summary["privacy"]
    shared = [run for run in runs if run["summed"]]
    against = DifferentialPrivacy.against(bool(shared), all(run.get("against_a_site") for run in shared))
    summary["privacy"] = own | {"epsilon": epsilon, "delta": delta, "against": against, "run_epsilon": own["epsilon"]}
    remarks["privacy"] = f"ε {epsilon:g} at δ {delta:g} for one {own['unit']}, against {against}"
    if len(runs) > 1:
        remarks["privacy"] += f". That is the total of {len(runs)} runs, of which this one had ε {own['epsilon']:g}"
    if len(runs) < len(history):
        remarks["privacy"] += ". It started from a model that is not private, and does not cover what that one saw"
