"""A site's scores, less what would describe a few samples."""

import json
from collections import defaultdict

import torch
from lightning.pytorch import LightningModule
from torch.nn.functional import pad
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min

from fedcv.engine.message import Tensors
from fedcv.engine.scores import USED_PERSONAL

_OUTCOMES = {"tp", "fp", "tn", "fn"}


def without_few(model: LightningModule, report: Tensors, samples: int, minimum: int) -> tuple[Tensors, bool]:
    """The report, and whether anything was withheld.

    The samples of a class that has fewer than the minimum here are left out, and the metric is exact for the others.
    """
    kept, states = {}, defaultdict[tuple[str, str], Tensors](dict)
    for key, tensor in report.items():
        match json.loads(key):
            case [name, path, state]:
                states[name, path][state] = tensor
            case _ if key == USED_PERSONAL or min(samples, float(tensor[1])) >= minimum:
                kept[key] = tensor
    for (name, path), held in states.items() if samples >= minimum else ():
        metric = model.get_submodule(path)
        assert isinstance(metric, Metric)
        kept |= {json.dumps([name, path, state]): t for state, t in _common_classes(metric, held, minimum).items()}
    return kept, any(key not in kept or kept[key].nansum() < t.nansum() for key, t in report.items())


def _common_classes(metric: Metric, states: Tensors, minimum: int) -> Tensors:
    """A metric's states as if the rare classes were absent. Nothing, if it cannot tell what stands behind them."""
    if states.keys() == _OUTCOMES:
        tp, fp, tn, fn = (states[name] for name in ("tp", "fp", "tn", "fn"))
        if tp.numel() == 1:  # two classes, or all of them at once
            return {} if 0 < min(tp + fn, fp + tn) < minimum else states
        if getattr(metric, "average", None) == "micro" and tp.ndim == 1:  # it needs only the totals over classes
            return {name: pad(state.sum(0, keepdim=True), (0, len(state) - 1)) for name, state in states.items()}
        common = tp + fn >= minimum
        return {"tp": tp * common, "fp": fp, "tn": tn + (tp + fn) * ~common, "fn": fn * common} if common.any() else {}
    kept, axes = {}, {"confmat": 0} | getattr(metric, "class_axes", {})
    for name, state in states.items():
        if name in axes and state.ndim == 2:
            kept[name] = state * (state.sum(1 - axes[name], keepdim=True) >= minimum)
            if not kept[name].any():
                return {}
        elif state.numel() not in (1, getattr(metric, "num_outputs", 1)) or _is_extreme(metric, name, state):
            return {}
        else:
            kept[name] = state
    return kept


def _is_extreme(metric: Metric, name: str, state: torch.Tensor) -> bool:
    """A largest or smallest value is one sample's own."""
    return state.is_floating_point() and metric._reductions[name] in (dim_zero_max, dim_zero_min)
