"""What modules log: gathered at each site, sent as tensors, and merged on the server.

A plain value travels as its sum and weight. A torchmetrics metric travels as its state, so that a score such as F1,
which is not a mean over sites, is the one that pooled data would give.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from fedcv.engine.message import Tensors, to_wire
from fedcv.errors import refuse, require


class Recorder:
    """Takes the place of a module's ``self.log``."""

    def __init__(self, model: LightningModule) -> None:
        self._paths = {id(module): path for path, module in model.named_modules() if isinstance(module, Metric)}
        self._owned = [module for module in model.modules() if isinstance(module, Metric)]
        self.clear(0)

    def clear(self, samples: int) -> None:
        self.weight = samples
        """The number of samples behind what is logged now: the batch's, or the site's between batches."""
        self._sums: dict[str, Any] = {}
        self._weights: dict[str, int] = defaultdict(int)
        self._metrics: dict[str, Metric] = {}

    def reset_metrics(self) -> None:
        for metric in self._owned:
            metric.reset()

    def log(
        self, name: str, value: Any, *_: Any, batch_size: int | None = None, reduce_fx: Any = "mean", **__: Any
    ) -> None:
        if isinstance(value, Metric):
            require(id(value) in self._paths, f"self.log({name!r}): the metric must be an attribute of the module.")
            self._metrics[name] = value
            return
        if reduce_fx not in ("mean", "avg", torch.mean):
            refuse(f"self.log({name!r}, reduce_fx=...)", "log a torchmetrics SumMetric, MaxMetric or MinMetric")
        if isinstance(value, Tensor):
            require(value.numel() == 1, f"self.log({name!r}) needs one number, not shape {tuple(value.shape)}.")
            value = value.detach().float().reshape(())
        weight = batch_size or self.weight
        self._sums[name] = self._sums[name] + value * weight if name in self._sums else value * weight
        self._weights[name] += weight

    @property
    def has_metrics(self) -> bool:
        return bool(self._metrics)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Drop whatever is logged inside."""
        kept = dict(vars(self))
        self.clear(self.weight)
        try:
            yield
        finally:
            vars(self).update(kept)

    def take(self) -> tuple[dict[str, Any], dict[str, int]]:
        """Hand over the sums and weights of the plain values so far, and forget them."""
        taken = dict(self._sums), dict(self._weights)
        self._sums.clear()
        self._weights.clear()
        return taken

    def tensors(self) -> Tensors:
        tensors = {value_key(name): pair(total, self._weights[name]) for name, total in self._sums.items()}
        for name, metric in self._metrics.items():
            for state, value in metric.metric_state.items():
                if isinstance(value, list):
                    if not value:
                        continue
                    value = torch.cat([torch.atleast_1d(part) for part in value])
                tensors[json.dumps([name, self._paths[id(metric)], state])] = value
        return to_wire(tensors, None)


def direction(score: str) -> int:
    """1 if more is better, and −1 if less is."""
    return -1 if re.search(r"(^|[/_])(loss|error|r?mse|mae|nll|perplexity)($|[/_])", score.lower()) else 1


def pair(total: Tensor | float, weight: float) -> Tensor:
    """A plain value as it travels. A total on a device stays there."""
    total = torch.as_tensor(total, dtype=torch.float32)
    return torch.stack([total, torch.full_like(total, weight)])


def value_key(name: str) -> str:
    """The name under which a plain value travels, as [sum, weight]."""
    return json.dumps([name])


USED_PERSONAL = value_key("_personal")
"""Among a site's scores, if it has scored its personal model."""


def without_samples(model: LightningModule, report: Tensors) -> Tensors:
    """A report less the metrics that keep a value for each sample, as a ranking keeps embeddings."""
    keys = {key: json.loads(key) for key in report}
    listing = {parts[1] for parts in keys.values() if parts[1:] and isinstance(_default(model, *parts[1:]), list)}
    return {key: report[key] for key, parts in keys.items() if not (parts[1:] and parts[1] in listing)}


def find_score_fault(model: LightningModule, report: Tensors, allow_nan: bool) -> str | None:
    """Say why a report from another machine cannot be merged, if it cannot."""
    for key, tensor in report.items():
        try:
            name, *state = parts = json.loads(key)
            if not isinstance(parts, list) or not isinstance(name, str):
                raise ValueError(key)
            like = _default(model, *state) if state else torch.zeros(2)
        except (ValueError, TypeError, AttributeError, KeyError):
            return f"scores holds {key}, which the server does not expect"
        if isinstance(like, Tensor) and like.ndim and tensor.shape != like.shape:
            return f"scores {name} has shape {tuple(tensor.shape)}, not {tuple(like.shape)}"
        if not allow_nan and tensor.isnan().any():
            return f"scores {name} is not a number"
    return None


def _default(model: LightningModule, path: str, state: str) -> Tensor | list[Tensor]:
    metric: Any = model.get_submodule(path)
    return metric._defaults[state]


def merge_scores(model: LightningModule, reports: Iterable[Tensors]) -> dict[str, float]:
    """The scores of several sites taken together."""
    gathered: dict[str, list[Tensor]] = defaultdict(list)
    for report in reports:
        for key, tensor in report.items():
            gathered[key].append(tensor)
    scores: dict[str, float] = {}
    states: dict[tuple[str, str], dict[str, list[Tensor]]] = defaultdict(dict)
    for key, parts in gathered.items():
        match json.loads(key):
            case [name]:
                total, weight = torch.stack(parts).cpu().double().sum(0)
                scores[name] = float(total / weight)
            case [name, path, state]:
                states[name, path][state] = parts
    for (name, path), state in states.items():
        metric = model.get_submodule(path)
        assert isinstance(metric, Metric)
        value = _compute(metric, state)
        for key, number in value.items() if isinstance(value, dict) else [("", value)]:
            require(
                isinstance(number, Tensor) and number.numel() == 1,
                f"self.log({name!r}): the metric must give one number, or a dict of them.",
            )
            scores["/".join(filter(None, (name, key)))] = float(number)
    return dict(sorted(scores.items()))


def _compute(metric: Metric, state: dict[str, list[Tensor]]) -> Any:
    """Reduce the sites' states as torchmetrics reduces those of processes."""
    metric.reset()
    for name, parts in state.items():
        reduce = metric._reductions[name]
        if isinstance(getattr(metric, name), list):
            setattr(metric, name, parts)
        else:
            setattr(metric, name, reduce(torch.stack(parts)) if callable(reduce) else torch.stack(parts))
    metric._update_count = 1
    try:
        return metric.compute()
    finally:
        metric.reset()
