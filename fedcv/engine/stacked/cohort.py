"""Clients that take the same number of steps, as one trainee of the local step.

Their forward pass is ``Step.loss`` under ``vmap``. Every other hook runs client by client, on views of the stack.
Batches are never padded: clients whose batches differ in shape make separate passes, and then step together.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcv.data.loaders import TensorBatches
from fedcv.engine.callback import having
from fedcv.engine.client.lightning_api import batch_length
from fedcv.engine.client.loop import ClientLoop
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.single import Replay
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.client.step import Window, optimised
from fedcv.engine.link import Call, Job, Outcome
from fedcv.engine.message import Tensors
from fedcv.engine.scores import Recorder, value_key
from fedcv.engine.seeds import Stream
from fedcv.engine.stacked.obstacles import aliases, check_optimizer, check_unchanged
from fedcv.engine.stacked.stack import Stack
from fedcv.engine.stacked.trees import Unstackable, form, zip_trees
from fedcv.engine.stacked.vectorise import Unread, Vectorised, refusing_what_vmap_cannot
from fedcv.engine.stacked.view import StackedClient

Pass = tuple[list[int], int, Any]
"""Clients whose batches have one form: their numbers in the cohort, the size of each one's batch, and the stack."""


class Cohort:
    """Trains its clients for one round.

    Args:
        snapshot: What all clients share, which none of them may change.
    """

    def __init__(self, resident: Resident, loop: ClientLoop, call: Call, jobs: list[Job], snapshot: Snapshot) -> None:
        self._resident, self._loop, self._snapshot, self._device = resident, loop, snapshot, resident.model.device
        self._streams = [
            Stream(resident.plan.seed, call.round, call.exchange, j.site_id, device=self._device) for j in jobs
        ]
        self._logs = _Logs(resident.recorder, len(jobs), self._device)
        self.clients = []
        with _torch_draws_only():
            for job, stream in zip(jobs, self._streams, strict=True):
                with stream if resident.codec else nullcontext():
                    self.clients.append(resident.receive(call, job, loop))
        self.loader = _Batches([loop.loader(client) for client in self.clients], self._streams)
        self._stack = Stack(resident.model, [client.start_weights for client in self.clients])
        self._own = aliases(resident.model, snapshot)
        self._kinds: list[Hashable] = [None] * len(jobs)
        self._refused: set[Callable] = set()

    def train(self) -> list[Outcome]:
        resident, clients = self._resident, self.clients
        self._start()
        self._leaves, trainable = self._stack.follow_module(), resident.trainable()
        self._loop.run_round(self)
        check_unchanged(self._snapshot)
        hooked = having("on_train_end", resident.callbacks) or having("on_update_sent", resident.callbacks)
        outcomes = []
        with self._one_by_one() as each:
            for number in each:
                with self._turn(number) if hooked or resident.codec else nullcontext():
                    resident.conclude(clients[number])
                with self._streams[number] if resident.codec else nullcontext():
                    outcomes.append(resident.outcome(clients[number], self._logs.of(number)))
                if hooked:
                    resident.set_trainable(trainable)
        if hooked or resident.codec:
            check_unchanged(self._snapshot)
        return outcomes

    # The trainee

    def configure(self, make: Callable[[], Optimizer]) -> Optimizer:
        drawn = torch.get_rng_state()
        with Unread(self._own, "configure_optimizers"), _torch_draws_only():
            self._optimizer = optimizer = make()
        if not torch.equal(drawn, torch.get_rng_state()):
            raise Unstackable("configure_optimizers draws random numbers")
        check_optimizer(optimizer, self._snapshot)
        for group in optimizer.param_groups:
            group["params"] = [self._leaves[parameter] for parameter in group["params"]]
        return optimizer

    def begin(self, window: Window) -> Window:
        self._window, self._samples, stacked = window, [0] * len(self.clients), []
        self._first_draws = [stream.state for stream in self._streams]
        for index, batches in window:
            groups: dict[Hashable, list[int]] = defaultdict(list)
            for number, batch in enumerate(batches):
                groups[self._kinds[number], form(batch)].append(number)
            passes = []
            for members in groups.values():
                size = batch_length(batches[members[0]])
                passes.append((members, size, zip_trees([batches[number] for number in members], torch.stack)))
                for number in members:
                    self._samples[number] += size
            stacked.append((index, passes))
        self._split = any(len(passes) > 1 for _, passes in stacked)
        self._reached: dict[str, set[int]] = defaultdict(set)
        return stacked

    def loss(self, batch: list[Pass], index: int, zero_gradients: Callable[[], None]) -> Tensor | None:
        zero_gradients()
        losses = [self._pass(index, *part) for part in batch]
        if not self.clients[0].steps:
            check_unchanged(self._snapshot)
        return sum(losses[1:], losses[0])

    def edit_gradients(self, limit: float | None, between: Callable[[], None]) -> None:
        if any(len(numbers) < len(self.clients) for numbers in self._reached.values()):
            raise Unstackable("a parameter has a gradient at only some clients")
        with torch.no_grad():
            if self._loop.step.editors:
                with self._one_by_one(gradients=True) as each:
                    for number in each:
                        self._edit(number)
            between()
            gradients = [leaf.grad for leaf in optimised(self._optimizer) if leaf.grad is not None] if limit else []
            if limit and gradients:
                norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
                factors = (limit / (norms + 1e-6)).clamp(max=1)  # as clip_grad_norm_ has it
                for gradient in gradients:
                    gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def parameters(self) -> list[Tensor]:
        return list(self._leaves.values())

    def moved(self) -> bool:
        rows = ((name, number) for name in reversed(self._stack.parameters) for number in range(len(self.clients)))
        return any(not torch.equal(self._stack.tensors[n][i], self.clients[i].start_weights[n]) for n, i in rows)

    # Client by client

    @contextmanager
    def _one_by_one(self, gradients: bool = False) -> Iterator[Iterator[int]]:
        """The clients' numbers, each while the module holds that client's tensors."""
        with closing(self._stack.each(gradients)) as each, _torch_draws_only():
            yield each

    @contextmanager
    def _turn(self, number: int, weight: int | None = None) -> Iterator[None]:
        """Random draws and logs are one client's."""
        recorder = self._resident.recorder
        recorder.weight = weight or self.clients[number].site.samples
        with self._streams[number]:
            yield
        self._logs.add(number, [number], *recorder.take())

    def _start(self) -> None:
        resident, callbacks = self._resident, self._resident.callbacks
        resident.set_trainable(trainable := resident.trainable_for(self.clients[0]))
        if starters := having("on_train_start", callbacks):
            chosen = set()
            with self._one_by_one() as each:
                for number in each:
                    resident.set_trainable(trainable)
                    with self._turn(number):
                        resident.start_training(self.clients[number], starters)
                    chosen.add(tuple(resident.trainable()))
            check_unchanged(self._snapshot)
            if len(chosen) > 1:
                raise Unstackable("clients freeze different parameters")
        if having("loss_terms", callbacks):
            numbers: dict[Hashable, int] = {}
            kinds = ((form(c.scratch), form(c.received), tuple(c.state), *c.parameters) for c in self.clients)
            self._kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]

    def _edit(self, number: int) -> None:
        client, window = self.clients[number], [(index, batches[number]) for index, batches in self._window]
        if self._device.type != "cpu":
            window = [(index, self._resident.to_device(batch)) for index, batch in window]
        client.batch = window[-1][1]
        client.outputs = _Unkept()
        settings = _settings(self._optimizer)
        with self._turn(number, batch_length(client.batch)):
            rewind = partial(self._streams[number].rewind, self._first_draws[number])
            self._loop.edit_gradients(client, Replay(window, rewind))
        client.outputs = {}
        if _settings(self._optimizer) != settings:
            raise Unstackable("on_gradients changes the optimiser, or looks into its state")

    # All clients at once

    def _pass(self, index: int, members: list[int], size: int, batch: Any) -> Tensor:
        """The sum of these clients' losses, each by its batch's share of its step."""
        stacks, whole = self._stack.tensors, len(members) == len(self.clients)
        rows = slice(None) if whole else torch.tensor(members, device=self._device)
        tensors = {name: stack[rows] for name, stack in stacks.items()} if self._split else stacks
        for name, part in tensors.items() if self._split else ():
            if part.requires_grad:
                part.register_hook(partial(self._note_reached, name, members))
        loss, sums, weights, replaced = self._forward(tensors, members, index, size, self._resident.to_device(batch))
        with torch.no_grad():
            self._logs.add(rows, members, sums, weights)
            for name in replaced if whole else [name for name in stacks if name not in self._stack.parameters]:
                self._stack.set_rows(name, rows, replaced.get(name, tensors[name]))
            for name in () if whole else self._stack.parameters:
                if tensors[name]._version:
                    stacks[name][rows] = tensors[name]
        return (loss.flatten() * loss.new_tensor([size / self._samples[number] for number in members])).sum()

    def _note_reached(self, name: str, members: list[int], gradient: Tensor | None) -> None:
        if gradient is not None:
            self._reached[name].update(members)

    def _forward(
        self, tensors: Tensors, members: list[int], index: int, size: int, batch: Any
    ) -> tuple[Tensor, Tensors, dict[str, int], Tensors]:
        """By client: the loss, the sums and weights of what was logged, and the buffers that were replaced."""
        recorder = self._resident.recorder
        clients, streams = [self.clients[n] for n in members], [self._streams[n] for n in members]
        weights: dict[str, int] = {}
        undo: list[Callable[[], None]] = []

        def one(batched: Tensors, batch: Any) -> tuple[Tensor, Tensors, Tensors]:
            mode = Vectorised(next(iter(batched.values())), streams, self._own, self._refused)
            client = StackedClient(clients, batched, mode, undo)
            with self._stack.substituted(batched) as replaced, mode:
                loss = self._loop.step.loss(client, batch, index)
            mode.check_generators()
            if loss is None:
                raise Unstackable("training_step skips a batch")
            sums, counts = recorder.take()
            weights.update(counts)
            return loss, {name: torch.as_tensor(total, device=self._device) for name, total in sums.items()}, replaced

        recorder.weight = size
        places: list[Tensor] = []
        zip_trees([batch], lambda parts: places.append(parts[0]))

        def with_batch(batched: Tensors, parts: list[Tensor]) -> tuple[Tensor, Tensors, Tensors]:
            found = iter(parts)
            return one(batched, zip_trees([batch], lambda _: next(found)))

        with _torch_draws_only(), refusing_what_vmap_cannot():
            loss, sums, replaced = torch.vmap(with_batch)(tensors, places)
        with torch.no_grad():
            for write_back in undo:
                write_back()
        return loss, sums, weights, replaced


def _settings(optimizer: Optimizer) -> list[int]:
    return [len(optimizer.state), *(id(value) for group in optimizer.param_groups for value in group.values())]


class _Logs:
    """What each client has logged, as the [sum, weight] that travels."""

    def __init__(self, recorder: Recorder, count: int, device: torch.device) -> None:
        self._recorder = recorder
        self._totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(count, 2, device=device))
        self._loggers: dict[str, set[int]] = defaultdict(set)

    def add(self, rows: Any, members: list[int], sums: Tensors, weights: dict[str, int]) -> None:
        if self._recorder.has_metrics:
            raise Unstackable("a step or a hook logs a torchmetrics metric")
        for name, total in sums.items():
            self._totals[key := value_key(name)][rows, 0] += total
            self._totals[key][rows, 1] += weights[name]
            self._loggers[key].update(members)

    def of(self, number: int) -> Tensors:
        return {key: totals[number] for key, totals in self._totals.items() if number in self._loggers[key]}


class _Unkept(dict[str, Any]):
    """``client.outputs`` in ``on_gradients``. The step's were all clients' together."""

    def _refuse(self, *_: Any) -> Any:
        raise Unstackable("on_gradients reads client.outputs")

    __getitem__ = __contains__ = __iter__ = __len__ = get = keys = values = items = _refuse


class _Batches:
    """A loader whose batches are lists, with one for each client."""

    def __init__(self, loaders: list[Any], streams: list[Stream]) -> None:
        self._loaders, self._streams = loaders, streams

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> Iterator[list[Any]]:
        end = object()
        for batches in zip_longest(*map(_one_pass, self._loaders, self._streams), fillvalue=end):
            if any(batch is end for batch in batches):
                raise Unstackable("a loader gives another number of batches than its length")
            yield list(batches)


def _one_pass(loader: Any, stream: Stream) -> Iterator[Any]:
    if isinstance(loader, TensorBatches):
        with stream:
            batches = iter(loader)
        yield from batches
        return
    with stream.whole():
        batches, end = iter(loader), object()
    while True:
        with stream.whole():
            batch = next(batches, end)
        if batch is end:
            return
        yield batch


@contextmanager
def _torch_draws_only() -> Iterator[None]:
    def states() -> tuple[Any, ...]:
        numpy: Any = np.random.get_state()
        return random.getstate(), numpy[1].tobytes(), numpy[2:]

    before = states()
    yield
    if states() != before:
        raise Unstackable("a step or a hook draws random numbers from Python or NumPy, not from PyTorch")
