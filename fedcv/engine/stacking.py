"""Deciding which clients train together, and falling back when they cannot."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torchmetrics import Metric

from fedcv.console import say
from fedcv.engine.cohort import Cohort
from fedcv.engine.lightning_api import TRANSFER_HOOKS
from fedcv.engine.local import LocalLoop
from fedcv.engine.message import MASK, TRAIN
from fedcv.engine.resident import Call, Job, Outcome, Resident
from fedcv.engine.vectorise import Unstackable

_MODULE_HOOKS = (
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
)
# Stacking saves Python's time for each operation, so it pays while tensors are small.
_FEWEST_CLIENTS = 8
_LARGEST_LAYER = {"cpu": 2**15}
_STACK_BYTES = {"cpu": 2**26}
_ON_A_GPU = 2**28


class Stacker:
    """Trains what it can of a list of jobs as stacked tensors.

    Attributes:
        size: The most clients in one stack.
        refusals: By phase, why its clients train one at a time after all.
    """

    def __init__(self, fabric: Fabric, resident: Resident, loop: LocalLoop) -> None:
        self._fabric, self._resident, self._loop = fabric, resident, loop
        self.size = resident.plan.stack_clients or _suitable_size(resident)
        self.refusals: dict[str, str] = {}

    def at_once(self, call: Call) -> int:
        phase = self._resident.plan.locate(call.round)[0]
        return self.size if call.exchange == TRAIN and phase.name not in self.refusals else 1

    def train(self, call: Call, jobs: list[Job]) -> dict[int, Outcome]:
        """The outcomes, by site, of the jobs that had company. A job changes nothing, so a failure loses only time."""
        if len(jobs) < 2 or self.at_once(call) < 2:
            return {}
        outcomes: dict[int, Outcome] = {}
        try:
            for cohort in self._cohorts(jobs):
                outcomes.update(zip((job.site_id for job in cohort), self._together(call, cohort), strict=True))
        except Exception as error:  # if it is the user's mistake, the one-at-a-time path will raise it plainly
            reason = str(error) if isinstance(error, Unstackable) else f"stacking raised {_first_sentence(error)}"
            self.refusals[self._resident.plan.locate(call.round)[0].name] = reason
            say(f"Training one client at a time, because {reason}.")
        return outcomes

    def _cohorts(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Clients with as many batches, and the same part of the model to upload."""
        sites: Any = self._resident.sites
        alike: dict[tuple[Any, ...], dict[int, list[Job]]] = defaultdict(lambda: defaultdict(list))
        for job in jobs:
            masks = (bits.numpy().tobytes() for bits in job.message.get(MASK, {}).values())
            alike[len(sites[job.site_id].train), *masks][sites[job.site_id].samples].append(job)
        for (batches, *_), by_samples in alike.items():
            # Each size of last batch takes a pass of its own, and a stacked pass costs at least two plain ones.
            everyone = [job for equals in by_samples.values() for job in equals]
            mixes = 2 * (batches - 1 + len(by_samples)) <= batches * len(everyone)
            for group in [everyone] if mixes else by_samples.values():
                stacks = -(-len(group) // self.size)
                yield from (part for part in (group[i::stacks] for i in range(stacks)) if len(part) > 1)

    def _together(self, call: Call, jobs: list[Job]) -> list[Outcome]:
        if reason := _obstacle(self._resident):
            raise Unstackable(reason)
        model = self._resident.model
        self._resident.reset()
        with _unchanged([*model.modules(), *self._resident.callbacks]) as check:
            return Cohort(self._fabric, self._resident, self._loop, call, jobs).train(check)


def _suitable_size(resident: Resident) -> int:
    """It depends on the model's shapes and never on a timing, so that one command always gives one result."""
    model, clients = resident.model, sum(site.train is not None for site in resident.sites.values())
    sizes, device = [tensor.numel() for tensor in resident.parameters.values()], model.device.type
    slow_to_stack = device == "cpu" and any(
        isinstance(m, nn.modules.conv._ConvNd | nn.RNNBase) for m in model.modules()
    )
    if clients < _FEWEST_CLIENTS or slow_to_stack or max(sizes, default=0) > _LARGEST_LAYER.get(device, _ON_A_GPU):
        return 1
    return max(1, min(clients, 128, _STACK_BYTES.get(device, _ON_A_GPU) // max(4 * sum(sizes), 1)))


def _obstacle(resident: Resident) -> str | None:
    model, data = resident.model, resident.model.trainer.datamodule  # type: ignore[attr-defined]
    if resident.plan.keep_optimizer_state:
        return "each keeps its optimiser's state"
    hooks = [(model, hook) for hook in _MODULE_HOOKS] + [(o, hook) for o in (model, data) for hook in TRANSFER_HOOKS]
    for owner, hook in hooks:
        if is_overridden(hook, owner, LightningModule if owner is model else None):
            return f"{type(owner).__name__} has {hook}"
    return None


@contextmanager
def _unchanged(owners: list[Any]) -> Iterator[Callable[[], None]]:
    """Yield a check that no attribute of these objects has been set or grown. After an error, all are put back."""
    metrics = [owner for owner in owners if isinstance(owner, Metric)]
    saved = [
        (
            owner,
            dict(vars(owner)),
            {k: copy.copy(v) for k, v in vars(owner).items() if type(v) in (list, dict) and k[0] != "_"},
        )
        for owner in owners
        if not isinstance(owner, Metric)
    ]

    def check() -> None:
        for owner, attributes, contents in saved:
            for name, value in vars(owner).items():
                if attributes.get(name, check) is not value or (name in contents and _differs(value, contents[name])):
                    raise Unstackable(f"{type(owner).__name__} keeps a value in self.{name} while a client trains")
        if any(metric.update_called for metric in metrics):
            raise Unstackable("training_step updates a torchmetrics metric")

    for metric in metrics:
        metric.reset()
    try:
        yield check
    except Exception:
        for owner, attributes, contents in saved:
            vars(owner).clear()
            vars(owner).update(attributes)
            for name, content in contents.items():
                attributes[name].clear()
                (attributes[name].extend if isinstance(content, list) else attributes[name].update)(content)
        raise


def _differs(now: Any, before: Any) -> bool:
    one, other = (c.values() if isinstance(c, dict) else c for c in (now, before))
    return len(one) != len(other) or any(a is not b for a, b in zip(one, other, strict=True))


def _first_sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('. ')[0].partition(chr(10))[0].rstrip('.')}"
