"""Several clients as one trainee of the local step.

Their passes are made together. Every other hook runs client by client, on views of the stack. Batches are never
padded: clients whose batches differ in shape make separate passes, and then step together. A client that has taken
all its steps sits the rest out.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Generator, Hashable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from fedcv.data.loaders import TensorBatches
from fedcv.engine.callback import having
from fedcv.engine.client.interface import Client
from fedcv.engine.client.lightning_api import batch_length
from fedcv.engine.client.loop import ClientLoop, local_work
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.single import Replay
from fedcv.engine.client.state import Draft
from fedcv.engine.client.step import Window, optimised
from fedcv.engine.client.turns import Turns
from fedcv.engine.link import Call, CallForSums, Job, Outcome
from fedcv.engine.message import TRAIN
from fedcv.engine.seeds import Stream
from fedcv.engine.stacked.batches import CohortBatches, Joint, Part
from fedcv.engine.stacked.inputs import Members
from fedcv.engine.stacked.logs import Logs
from fedcv.engine.stacked.obstacles import OtherDraws, Unread, check_optimizer
from fedcv.engine.stacked.passes import Passes
from fedcv.engine.stacked.replies import summed_replies
from fedcv.engine.stacked.stack import Rows, Stack
from fedcv.engine.stacked.trees import SHARED, TURNED, UNEVEN, Unstackable, Unsuited, form
from fedcv.engine.stacked.view import UnkeptOutputs
from fedcv.engine.stacked.workspace import Workspace

_BY_CLIENT = {
    *("current_epoch", "max_epochs", "global_step", "estimated_stepping_batches", "num_training_batches"),
    *("optimizers", "lr_scheduler_configs"),
}
"""What ``self.trainer`` would say differently to clients with different numbers of batches."""
_BEYOND_DESCENT = ("momentum", "weight_decay", "maximize", "differentiable", "fused")
_UNREAD_LOSS = torch.zeros(())  # only optimisers that are never stacked would read a step's


class Cohort:
    """Trains its clients for one round. Their jobs come in falling order of their numbers of batches.

    Args:
        unsuited: The short cuts not to take.

    Attributes:
        clients: One for each job; or only the first, if nothing could tell the others from it.
    """

    def __init__(
        self,
        resident: Resident,
        loop: ClientLoop,
        turns: Turns,
        call: Call,
        jobs: list[Job],
        workspace: Workspace,
        unsuited: Container[str],
    ) -> None:
        self._resident, self._loop, self._workspace, self._device = resident, loop, workspace, resident.model.device
        self._streams = [
            Stream(resident.plan.seed, call.round, call.exchange, j.site_id, device=self._device) for j in jobs
        ]
        self._logs = Logs(resident.recorder, len(jobs), self._device)
        self._turns, self._call, self.jobs, self._draws = turns, call, jobs, OtherDraws()
        alike = turns.receive_alike(call, jobs)
        self.clients = [alike] if alike else list(map(self._receive, jobs, self._streams))
        self._everyone = Members([alike] * len(jobs) if alike else self.clients, self._streams)
        loaders, (epochs, steps) = [loop.loader_at(job.site_id) for job in jobs], local_work(self.clients[0])
        joint = workspace.joint(*loaders) if set(map(type, loaders)) == {TensorBatches} else Joint(loaders)
        self._totals = [steps or epochs * length for length in joint.lengths]
        self._uneven = joint.lengths[0] != joint.lengths[-1]
        starts, shared = [client.start_weights for client in self.clients], set[str]()
        if SHARED not in unsuited and self.clients[0].frozen:
            shared = resident.share(starts[0]).intersection(*{id(c.frozen): c.frozen for c in self.clients}.values())
        workspace.share(shared)
        turned = self._device.type == "cpu" and turns.unwatched(call.exchange) and TURNED not in unsuited
        self._stack = Stack(resident.model, len(jobs), workspace.rows, turned, shared)
        self._stack.load(starts)
        self._kinds: list[Hashable] = [None] * len(jobs)
        self._start()
        self.loader = CohortBatches(joint, self._streams, self._totals, self._draws)

    def train(self) -> list[Outcome]:
        resident = self._resident
        self._leaves = self._stack.follow_module()
        self._passes = Passes(resident, self._loop.step, self._stack, self._workspace, self._around_code)
        self._loop.run_round(self)
        del self._passes  # it refers to this cohort, whose memory would then wait for the garbage collector
        self._workspace.check_unchanged()
        total: Any = None
        if isinstance(self._call, CallForSums) and len(self.clients) == 1 and self._turns.unwatched(TRAIN):
            sites, scores = [job.site_id for job in self.jobs], self._logs.together()
            total = None if scores is None else summed_replies(self._call, self.clients[0], sites, self._stack, scores)
        outcomes = [Outcome(total, {})] * len(self.jobs) if total else self._conclude_each()
        self._draws.check()
        return outcomes

    # The trainee

    def configure(self, make: Callable[[], Optimizer]) -> Optimizer:
        drawn, trainer = torch.get_rng_state(), self._resident.trainer
        with Unread(self._workspace.own, "configure_optimizers"), self._alike():
            self._optimizer = optimizer = make()
        if not torch.equal(drawn, torch.get_rng_state()):
            raise Unstackable("configure_optimizers draws random numbers")
        if self._uneven and trainer.lr_scheduler_configs:
            raise Unsuited(UNEVEN)
        check_optimizer(optimizer, self._workspace.holds(optimizer))
        self._descends = not trainer.lr_scheduler_configs and _is_plain_sgd(optimizer)
        for group in optimizer.param_groups:
            group["params"] = [self._leaves.get(parameter, parameter) for parameter in group["params"]]
        return optimizer

    def begin(self, window: Window) -> Window:
        self._window, self._active = window, len(window[0][1])
        if self._loop.step.editors:
            self._first_draws = [stream.state for stream in self._streams]
        stacked = [(index, self.loader.parts(entries, self._kinds)) for index, entries in window]
        self._samples = [0] * self._active
        for members, size, _ in (part for _, parts in stacked for part in parts if len(window) > 1):
            for number in members:
                self._samples[number] += size
        self._reached: dict[str, set[int]] = defaultdict(set)
        return stacked

    def backward(self, batch: list[Part], index: int, zero_gradients: Callable[[], None]) -> Tensor | None:
        zero_gradients()
        for part in batch:
            self._pass(index, *part)
        if not self.clients[0].steps:
            self._workspace.check_unchanged()
        return _UNREAD_LOSS

    def edit_gradients(self, limit: float | None, between: Callable[[], None]) -> None:
        if any(len(numbers) < self._active for numbers in self._reached.values()):
            raise Unstackable("a parameter has a gradient at only some clients")
        if not (limit or self._loop.step.editors):  # a module that has a hook for ``between`` is never stacked
            return
        with torch.no_grad():
            if self._loop.step.editors:
                with self._one_by_one(self._active, gradients=True) as each:
                    for number in each:
                        self._edit(number)
            between()
            gradients = [leaf.grad for leaf in optimised(self._optimizer) if leaf.grad is not None] if limit else []
            if limit and gradients:
                norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
                factors = (limit / (norms + 1e-6)).clamp(max=1)  # as clip_grad_norm_ has it
                for gradient in gradients:
                    gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def update(self, step: Callable[[], None]) -> None:
        """Every optimiser that is stacked steps in proportion to its rate, so a client can take its own share."""
        shares = self._shares_of_step()
        moving = [leaf.detach() for leaf in optimised(self._optimizer) if leaf.grad is not None] if shares else []
        before = [stack.clone() for stack in moving]
        _descend(self._optimizer) if self._descends else step()
        factors = self._tensor(shares) if shares else None
        for stack, old in zip(moving, before, strict=True):
            assert factors is not None
            torch.lerp(old, stack, factors.to(stack.dtype).view(-1, *[1] * (stack.ndim - 1)), out=stack)
        for client in self.clients[: self._active]:
            client.steps += 1

    def parameters(self) -> list[Tensor]:
        return list(self._leaves.values())

    def moved(self) -> bool:
        names = sorted(self._stack.parameters, key=lambda name: self._stack.leaves[name].grad is None)
        rows = ((name, *row) for name in names for row in enumerate(self._everyone.clients))
        return any(not torch.equal(self._stack.tensors[name][i], own.start_weights[name]) for name, i, own in rows)

    # All clients at once

    def _pass(self, index: int, numbers: list[int], size: int, batch: Any) -> None:
        adjacent = numbers[-1] - numbers[0] + 1 == len(numbers)
        rows: Rows = slice(numbers[0], numbers[-1] + 1) if adjacent else self._tensor(numbers)
        shares = self._tensor([size / self._samples[number] for number in numbers]) if len(self._window) > 1 else None
        members = self._everyone
        if len(numbers) < len(self.jobs):
            members = Members([members.clients[n] for n in numbers], [members.streams[n] for n in numbers])
        batch = batch if self._device.type == "cpu" else self._resident.to_device(batch)
        result = self._passes.run(members, rows, index, size, batch, shares)
        if len(self.jobs) == 1 and self._workspace.graphs.obstacle:
            raise Unstackable(self._workspace.graphs.obstacle)  # a lone client is stacked only for the graph's sake
        alone = len(numbers) == len(self.jobs) and len(self._window) == 1
        self._stack.add_gradients(None if alone else rows, result.gradients)
        for name in () if alone else result.gradients:
            self._reached[name].update(numbers)
        self._logs.add(rows, numbers, result.sums, result.weights)

    def _shares_of_step(self) -> list[float] | None:
        """Each client's learning rate over the first one's, unless they are all equal."""
        if self._totals[0] == self._totals[-1]:
            return None
        first, plan = self.clients[0], self._resident.plan
        rates = [plan.lr_factor(first.round, first.steps, total) for total in self._totals[: self._active]]
        shares = [rate / rates[0] for rate in rates] + [0.0] * (len(self.jobs) - self._active)
        return shares if set(shares) != {1} else None

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values).to(self._device, non_blocking=True)

    @contextmanager
    def _alike(self) -> Iterator[None]:
        """Around the users' code, which is shown the first client's progress."""
        with self._resident.trainer.watched() as read:
            yield
        if self._uneven and read & _BY_CLIENT:
            raise Unsuited(UNEVEN)

    @contextmanager
    def _around_code(self) -> Iterator[None]:
        with self._draws.suspected(), self._alike():
            yield

    # Client by client

    def _receive(self, job: Job, stream: Stream) -> Client:
        with stream if self._turns.codec else nullcontext():
            return self._turns.receive(self._call, job)

    def _client_at(self, number: int) -> Client:
        """After training. If the first has stood for all, this is a copy of it that can form a reply of its own."""
        if len(self.clients) == len(self.jobs):
            return self.clients[number]
        first, site_id = self.clients[0], self.jobs[number].site_id
        site, state = self._resident.sites[site_id], Draft({}, self._device)
        return replace(first, id=site_id, site=site, state=state, reply=dict(first.reply))

    def _one_by_one(self, count: int, gradients: bool = False) -> closing[Generator[int, None, None]]:
        """The first clients' numbers, each while the module holds that client's tensors."""
        return closing(self._stack.each(count, gradients))

    @contextmanager
    def _turn(self, number: int, weight: int | None = None) -> Iterator[None]:
        """Random draws and logs are one client's."""
        recorder = self._resident.recorder
        recorder.weight = weight or self.clients[number].site.samples
        with self._streams[number], self._alike():
            yield
        self._logs.add(number, [number], *recorder.take())

    def _start(self) -> None:
        resident, callbacks = self._resident, self._resident.callbacks
        resident.set_trainable(trainable := resident.trainable_for(self.clients[0]))
        if starters := having("on_train_start", callbacks):
            chosen = set()
            with self._one_by_one(len(self.clients)) as each:
                for number in each:
                    resident.set_trainable(trainable)
                    with self._turn(number):
                        self._turns.start_training(self.clients[number], starters)
                    chosen.add(tuple(resident.trainable()))
            self._workspace.check_unchanged()
            if len(chosen) > 1:
                raise Unstackable("clients freeze different parameters")
        if having("loss_terms", callbacks):
            numbers: dict[Hashable, int] = {}
            kinds = ((form(c.scratch), form(c.received), tuple(c.state), *c.parameters) for c in self.clients)
            self._kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]

    def _edit(self, number: int) -> None:
        client, to_device = self.clients[number], self._resident.to_device
        window = [(index, self.loader.own(entries, number)) for index, entries in self._window]
        if self._device.type != "cpu":
            window = [(index, to_device(batch)) for index, batch in window]
        client.batch = window[-1][1]
        client.outputs = UnkeptOutputs()
        settings = _settings(self._optimizer)
        with self._turn(number, batch_length(client.batch)):
            rewind = partial(self._streams[number].rewind, self._first_draws[number])
            self._loop.edit_gradients(client, Replay(window, rewind))
        client.outputs = {}
        if _settings(self._optimizer) != settings:
            raise Unstackable("on_gradients changes the optimiser, or looks into its state")

    def _conclude_each(self) -> list[Outcome]:
        resident, turns, trainable, outcomes = self._resident, self._turns, self._resident.trainable(), []
        hooked = having("on_train_end", resident.callbacks) or having("on_update_sent", resident.callbacks)
        with self._one_by_one(len(self.jobs)) as each:
            for number in each:
                client = self._client_at(number)
                with self._turn(number) if hooked or turns.codec else nullcontext():
                    turns.conclude(client)
                with self._streams[number] if turns.codec or turns.senders else nullcontext():
                    outcomes.append(turns.outcome(client, self._logs.of(number)))
                if hooked:
                    resident.set_trainable(trainable)
        if hooked or turns.codec:
            self._workspace.check_unchanged()
        return outcomes


def _is_plain_sgd(optimizer: Optimizer) -> bool:
    extras = (group.get(name) for group in optimizer.param_groups for name in _BEYOND_DESCENT)
    return type(optimizer) is SGD and not any(extras) and all(type(g["lr"]) is float for g in optimizer.param_groups)


@torch.no_grad()
def _descend(optimizer: Optimizer) -> None:
    """The step of plain SGD, without the wrappers that take longer than a small model's arithmetic."""
    for group in optimizer.param_groups:
        if moving := [leaf for leaf in group["params"] if leaf.grad is not None]:
            torch._foreach_add_(moving, [leaf.grad for leaf in moving], alpha=-group["lr"])


def _settings(optimizer: Optimizer) -> list[int]:
    return [len(optimizer.state), *(id(value) for group in optimizer.param_groups for value in group.values())]
