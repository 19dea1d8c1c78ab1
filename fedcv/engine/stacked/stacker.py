"""Deciding which clients train together. Those that cannot are left to train one at a time."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from fedcv.engine.client.lightning_api import reads_index
from fedcv.engine.client.loop import ClientLoop
from fedcv.engine.client.resident import TRAINABLE, Resident
from fedcv.engine.client.turns import Turns
from fedcv.engine.link import Call, Job, Outcome
from fedcv.engine.message import LOCAL_WORK, MASK, TRAIN
from fedcv.engine.stacked.cohort import Cohort
from fedcv.engine.stacked.graphs import PATHS, PLAIN, STACKED
from fedcv.engine.stacked.obstacles import check_loaders, generators_of
from fedcv.engine.stacked.samples import Samples
from fedcv.engine.stacked.trees import SHARED, UNEVEN, Differs, Unstackable, Unsuited, reason_for
from fedcv.engine.stacked.workspace import Workspace
from fedcv.system import devices
from fedcv.system.console import say

# On a CPU, stacking saves Python's time for each operation, so it pays while tensors are small.
_FEWEST_CLIENTS, _LARGEST_LAYER, _STACK_BYTES, _MOST_CLIENTS = 8, 2**16, 2**26, 128
_GRADIENT_BYTES, _MOST_SAMPLES = 2**28, 32
_UNKNOWN_MEMORY = 2**32
_COPIES = 8
"""Of a client's weights: those that arrive, train and leave, a gradient, Adam's two moments, and room for casts."""
_WIDEST_RANGE = 4
"""A client that has taken all its steps still costs memory traffic, so the longest may not take many times more."""


class Stacker:
    """Trains what it can of a list of jobs as stacked tensors.

    Attributes:
        size: The most clients in one stack; under DP-SGD, the most samples.
        paths: By phase, the fastest way in which its steps have run.
        refusals: By phase, why its clients train one at a time after all.
        unsuited: By phase, the short cuts that its code would notice.
    """

    def __init__(self, resident: Resident, loop: ClientLoop, turns: Turns) -> None:
        self._resident, self._loop, self._turns, self._workspace = resident, loop, turns, Workspace(resident)
        self.size = resident.plan.stack_clients or _suitable_size(resident, of_samples=bool(loop.step.sources))
        self._samples = Samples(resident, loop, self._workspace, self.size) if loop.step.sources else None
        if self._samples:
            loop.stacked_samples = self._samples.clipped_gradients
        self.graphs = self._workspace.graphs
        self.refusals: dict[str, str] = {}
        self.unsuited: dict[str, list[str]] = {}
        self.paths: dict[str, str] = {}
        self._unreplayed: set[str] = set()
        self._unsaid: str | None = None
        loaders: dict[int, Any] = {i: site.train for i, site in resident.sites.items() if site.train is not None}
        self._work = {i: (len(loader), resident.sites[i].samples) for i, loader in loaders.items()}
        self._generators = {i: generators_of(loader) for i, loader in loaders.items()}

    def at_once(self, call: Call) -> int:
        stacks = call.exchange == TRAIN and not self._samples and self._phase(call) not in self.refusals
        return self.size if stacks else 1

    def train(self, call: Call, jobs: list[Job]) -> dict[int, Outcome]:
        """The outcomes, by site, of the jobs that were stacked. A job changes nothing, so giving up loses only time."""
        outcomes: dict[int, Outcome] = {}
        self.graphs.fastest = STACKED
        while self.at_once(call) > 1 and not self._try(call, [j for j in jobs if j.site_id not in outcomes], outcomes):
            self._workspace.restore()
        if call.exchange == TRAIN:
            self._note_path(self._phase(call), self.graphs.fastest if outcomes else PLAIN)
        return outcomes

    def explain(self) -> None:
        """Once the plain step has done the jobs that were given up, say why they were."""
        if self._unsaid:
            say(f"Training one client at a time, because {self._unsaid}.")
        if self._samples:
            self._samples.explain()
        self._unsaid = None

    def summary(self) -> dict[str, Any]:
        """DP-SGD's path is left out: it can depend on a sample, and has no noise."""
        graphs, found = self.graphs, {"stack_clients": self.size, "unstacked": self.refusals}
        if self._samples:
            return found
        cost = {"captured": graphs.captured, "capture_seconds": round(graphs.seconds, 3), "replays": graphs.replays}
        on_gpu = {"cuda_graphs": cost | {"obstacle": graphs.obstacle}} if graphs.on_gpu else {}
        return found | {"paths": self.paths} | on_gpu

    def state_dict(self) -> dict[str, Any]:
        return {"unstacked": self.refusals, "unsuited": self.unsuited, "paths": {} if self._samples else self.paths}

    def adopt(self, state: dict[str, Any]) -> None:
        """Take on what a checkpoint, or another process, has found out."""
        self.refusals = state["unstacked"] | self.refusals
        for phase, cuts in state.get("unsuited", {}).items():
            self.unsuited[phase] = sorted({*cuts, *self.unsuited.get(phase, ())})
        for phase, path in state.get("paths", {}).items():
            self._note_path(phase, path)

    def refuse(self, phase: str, reason: str) -> None:
        """Train one client at a time for the rest of a phase."""
        if phase not in self.refusals:
            self._unsaid = None if reason in self.refusals.values() else reason
            self.refusals[phase] = reason

    def release(self) -> None:
        self._workspace.release()

    def _note_path(self, phase: str, path: str) -> None:
        fastest = max(self.paths.get(phase, PLAIN), path, key=PATHS.index)
        self.paths[phase] = PLAIN if phase in self.refusals else fastest

    def _try(self, call: Call, jobs: list[Job], outcomes: dict[int, Outcome]) -> bool:
        """Whether it got through all cohorts. If not, the next try will go another way."""
        phase, cohort = self._phase(call), []
        try:
            for cohort in self._cohorts(jobs, phase):
                outcomes.update(zip([job.site_id for job in cohort], self._together(call, cohort), strict=True))
            return True
        except Unsuited as error:
            self.unsuited.setdefault(phase, []).append(str(error))
            return False
        except torch.OutOfMemoryError:
            self.size = -(-len(cohort) // 2)
            say(
                f"The device's memory is too small for a stack of {len(cohort)}. Continuing with {self.size} at a time."
            )
        except Exception as error:  # if the mistake is the module's, the plain step will raise it again
            if len(cohort) == 1 and type(error) is Unstackable:  # it has lost nothing but a graph
                self._unreplayed.add(phase)
            else:
                self.refuse(phase, reason_for(error))
        self._workspace.release()
        return False

    def _together(self, call: Call, jobs: list[Job]) -> list[Outcome]:
        resident = self._resident
        resident.reset()
        resident.recorder.clear(0)
        resident.recorder.reset_metrics()
        self._workspace.open()
        check_loaders(generators := [self._generators[job.site_id] for job in jobs])
        unsuited = self.unsuited.get(self._phase(call), ())
        drawn = {each: each.get_state() for own in generators for each in own if isinstance(each, torch.Generator)}
        try:
            return Cohort(resident, self._loop, self._turns, call, jobs, self._workspace, unsuited).train()
        except Exception as error:
            for generator, state in drawn.items():  # the next try must get the same batches
                generator.set_state(state)
            shared = self._workspace.shared and SHARED not in unsuited
            if shared and not isinstance(error, Unsuited | Differs | torch.OutOfMemoryError):
                raise Unsuited(SHARED) from error  # a step may write to a frozen tensor if each client has its own
            raise

    def _cohorts(self, jobs: list[Job], phase: str) -> Iterator[list[Job]]:
        """Clients with the same local work, and the same part of the model to train and upload."""
        alike: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
        for job in jobs:
            alike[_orders(job) if job.state or MASK in job.message or LOCAL_WORK in job.message else ()].append(job)
        plan, fewest = self._resident.plan, 1 if self.graphs.on_gpu and phase not in self._unreplayed else 2
        uneven = plan.accumulate_grad_batches == 1 and not reads_index(self._resident.model)
        uneven &= UNEVEN not in self.unsuited.get(phase, ())
        for group in alike.values():
            for band in self._bands(group, _WIDEST_RANGE if uneven else 1):
                each = -(-len(band) // -(-len(band) // self.size))
                parts = (band[start : start + each] for start in range(0, len(band), each))
                yield from (part for part in parts if len(part) >= fewest)

    def _bands(self, jobs: list[Job], widest: int) -> Iterator[list[Job]]:
        """Jobs whose numbers of batches differ by a factor of at most ``widest``, in falling order."""
        ranked = sorted([(self._work[job.site_id], job) for job in jobs], key=itemgetter(0), reverse=True)
        work, jobs = [pair[0] for pair in ranked], [pair[1] for pair in ranked]
        while jobs:
            count = sum(batches * widest >= work[0][0] for batches, _ in work)
            # Each size of last batch takes a pass of its own, and a stacked pass costs at least two plain ones.
            passes, plain = work[0][0] - 1 + len(set(work[:count])), sum(batches for batches, _ in work[:count])
            if 2 * passes > plain:
                count = work.count(work[0])
            yield jobs[:count]
            jobs, work = jobs[count:], work[count:]

    def _phase(self, call: Call) -> str:
        return self._resident.plan.locate(call.round)[0].name


def _orders(job: Job) -> tuple[Any, ...]:
    orders = job.message.get(MASK, {}) | job.message.get(LOCAL_WORK, {}) | job.state.get(TRAINABLE, {})
    return tuple((name, values.cpu().numpy().tobytes()) for name, values in orders.items())


def _suitable_size(resident: Resident, of_samples: bool) -> int:
    """It depends on the model's shapes and never on a timing, so that one command always gives one result."""
    model, clients = resident.model, sum(site.train is not None for site in resident.sites.values())
    sizes = [tensor.numel() for tensor in resident.parameters.values()]
    weight_bytes = max(4 * sum(sizes), 1)
    if model.device.type != "cpu":
        room = devices.STACK_SHARE * (devices.memory_of(model.device) or _UNKNOWN_MEMORY)
        rows = _MOST_CLIENTS if of_samples else max(clients, 2)  # a size of 1 would rule out a lone client's graphs
        return max(1, min(rows, _MOST_CLIENTS, int(room / _COPIES / weight_bytes)))
    if of_samples:
        return max(1, min(_MOST_SAMPLES, _GRADIENT_BYTES // weight_bytes))
    slow_to_stack = any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in model.modules())
    if clients < _FEWEST_CLIENTS or slow_to_stack or max(sizes, default=0) > _LARGEST_LAYER:
        return 1
    return max(1, min(clients, _MOST_CLIENTS, _STACK_BYTES // weight_bytes))
