"""Deciding which clients train together. Those that cannot are left to train one at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from fedcv.console import say
from fedcv.engine.client.loop import ClientLoop
from fedcv.engine.client.resident import TRAINABLE, Resident
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.link import Call, Job, Outcome
from fedcv.engine.message import LOCAL_WORK, MASK, TRAIN
from fedcv.engine.stacked.cohort import Cohort
from fedcv.engine.stacked.obstacles import check_module
from fedcv.engine.stacked.trees import Unstackable

# Stacking saves Python's time for each operation, so it pays while tensors are small.
_FEWEST_CLIENTS = 8
_LARGEST_LAYER = {"cpu": 2**16}
_STACK_BYTES = {"cpu": 2**26}
_ON_A_GPU = 2**28


class Stacker:
    """Trains what it can of a list of jobs as stacked tensors.

    Attributes:
        size: The most clients in one stack.
        refusals: By phase, why its clients train one at a time after all.
    """

    def __init__(self, resident: Resident, loop: ClientLoop) -> None:
        self._resident, self._loop = resident, loop
        self.size = resident.plan.stack_clients or _suitable_size(resident)
        self.refusals: dict[str, str] = {}

    def at_once(self, call: Call) -> int:
        phase = self._resident.plan.locate(call.round)[0]
        return self.size if call.exchange == TRAIN and phase.name not in self.refusals else 1

    def train(self, call: Call, jobs: list[Job]) -> dict[int, Outcome]:
        """The outcomes, by site, of the jobs that had company. A job changes nothing, so giving up loses only time."""
        if len(jobs) < 2 or self.at_once(call) < 2:
            return {}
        outcomes: dict[int, Outcome] = {}
        try:
            for cohort in self._cohorts(jobs):
                outcomes.update(zip((job.site_id for job in cohort), self._together(call, cohort), strict=True))
        except Unstackable as error:
            if str(error) not in self.refusals.values():
                say(f"Training one client at a time, because {error}.")
            self.refusals[self._resident.plan.locate(call.round)[0].name] = str(error)
        return outcomes

    def _cohorts(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Clients with as many batches, the same local work, and the same part of the model to train and upload."""
        sites: Any = self._resident.sites
        alike: dict[tuple[Any, ...], dict[int, list[Job]]] = defaultdict(lambda: defaultdict(list))
        for job in jobs:
            orders = job.message.get(MASK, {}) | job.message.get(LOCAL_WORK, {}) | job.state.get(TRAINABLE, {})
            masks = ((name, values.cpu().numpy().tobytes()) for name, values in orders.items())
            alike[len(sites[job.site_id].train), *masks][sites[job.site_id].samples].append(job)
        for (batches, *_), by_samples in alike.items():
            # Each size of last batch takes a pass of its own, and a stacked pass costs at least two plain ones.
            everyone = [job for equals in by_samples.values() for job in equals]
            mixes = 2 * (batches - 1 + len(by_samples)) <= batches * len(everyone)
            for group in [everyone] if mixes else by_samples.values():
                stacks = -(-len(group) // self.size)
                yield from (part for part in (group[i::stacks] for i in range(stacks)) if len(part) > 1)

    def _together(self, call: Call, jobs: list[Job]) -> list[Outcome]:
        resident = self._resident
        resident.reset()
        resident.recorder.clear(0)
        resident.recorder.reset_metrics()
        snapshot = Snapshot((type(shared).__name__, shared) for shared in (resident.model, *resident.callbacks))
        check_module(resident, snapshot, [resident.sites[job.site_id].train for job in jobs])
        try:
            return Cohort(resident, self._loop, call, jobs, snapshot).train()
        except Unstackable:
            snapshot.restore()
            raise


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
