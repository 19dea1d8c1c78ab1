"""One round of training for clients that take the same number of steps, all at once.

Their forward pass is the module's ``training_step`` and the callbacks' ``loss_terms`` under ``vmap``. Every other hook
runs client by client, on views of the stack. Batches are never padded: clients whose batches differ in shape make
separate passes, and then step together.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import Tensor, optim

from fedcv.engine.callback import Callback, having
from fedcv.engine.client import Client
from fedcv.engine.lightning_api import batch_length
from fedcv.engine.loaders import TensorBatches
from fedcv.engine.local import LocalLoop, Window
from fedcv.engine.message import SCORES, Tensors
from fedcv.engine.resident import Call, Job, Outcome, Resident
from fedcv.engine.scores import value_key
from fedcv.engine.seeds import Stream
from fedcv.engine.stack import Stack
from fedcv.engine.vectorise import Unstackable, Vectorised, form, zip_trees

_ELEMENTWISE = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.Adadelta,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)


class Cohort:
    """To ``LocalLoop`` it is a loader, whose batches are lists with one for each client."""

    def __init__(self, fabric: Fabric, resident: Resident, loop: LocalLoop, call: Call, jobs: list[Job]) -> None:
        self._fabric, self._resident, self._loop = fabric, resident, loop
        device, seed = resident.model.device, resident.plan.seed
        self._streams = [Stream(seed, call.round, call.exchange, job.site_id, device=device) for job in jobs]
        self._clients = [resident.meet(call, job) for job in jobs]
        self._stack = Stack(resident.model, [client.start_weights for client in self._clients])
        self._loaders = [loop.loader(client) for client in self._clients]
        self._kinds: list[Hashable] = [None] * len(jobs)
        self._refused: set[Callable] = set()
        self._logged: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, len(jobs), device=device))

    def train(self, check: Callable[[], None]) -> list[Outcome]:
        """``check`` raises if the clients have left a trace on what they share."""
        resident, clients = self._resident, self._clients
        self._start(check)
        self._leaves = self._stack.follow_module()

        def step(optimizer: optim.Optimizer, window: Window) -> None:
            first = not clients[0].steps
            self._step(optimizer, window)
            if first:
                check()

        self._loop.run_epochs(clients[0], self, step)
        check()
        logged = {value_key(name): totals.T.cpu().contiguous().unbind() for name, totals in self._logged.items()}
        hooked = having("on_train_end", resident.callbacks) or having("on_update_sent", resident.callbacks)
        outcomes = []
        with self._one_by_one() as each:
            for number in each:
                clients[number].reply[SCORES] = {key: rows[number] for key, rows in logged.items()}
                with self._streams[number] if hooked or resident.codec else nullcontext():
                    resident.conclude(clients[number])
                outcomes.append(resident.outcome(clients[number]))
        return outcomes

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> Iterator[list[Any]]:
        return map(list, zip(*map(_one_pass, self._loaders, self._streams), strict=True))

    @contextmanager
    def _one_by_one(self, gradients: bool = False) -> Iterator[Iterator[int]]:
        """The clients' numbers, each while the module holds that client's tensors."""
        with closing(self._stack.each(gradients)) as each, _torch_draws_only():
            yield each

    def _call(self, callbacks: list[Callback], hook: str, number: int) -> None:
        with self._streams[number]:
            for callback in callbacks:
                getattr(callback, hook)(self._clients[number])

    def _start(self, check: Callable[[], None]) -> None:
        callbacks, frozen = self._resident.callbacks, set()
        if starters := having("on_train_start", callbacks):
            with self._one_by_one() as each:
                for number in each:
                    self._call(starters, "on_train_start", number)
                    frozen.add(tuple(own.requires_grad for own in self._stack.parameters.values()))
                    if number == 0:
                        check()
        if len(frozen) > 1:
            raise Unstackable("clients freeze different parameters")
        if having("loss_terms", callbacks):
            self._kinds = [(form(c.scratch), form(c.received), tuple(c.state), *c.parameters) for c in self._clients]
            numbers: dict[Hashable, int] = {}
            self._kinds = [numbers.setdefault(kind, len(numbers)) for kind in self._kinds]

    def _step(self, optimizer: optim.Optimizer, window: Window) -> None:
        if type(optimizer) not in _ELEMENTWISE:
            raise Unstackable(f"{type(optimizer).__name__} may not treat every element alike")
        if not self._clients[0].steps:
            for group in optimizer.param_groups:
                group["params"] = [self._leaves[parameter] for parameter in group["params"]]
        for leaf in self._leaves.values():
            leaf.grad = None

        passes, samples = [], [0] * len(self._clients)
        for index, batches in window:
            groups: dict[Hashable, list[int]] = defaultdict(list)
            for number, batch in enumerate(batches):
                groups[self._kinds[number], form(batch)].append(number)
            for members in groups.values():
                size = batch_length(batches[members[0]])
                passes.append((index, members, size, zip_trees([batches[number] for number in members], torch.stack)))
                for number in members:
                    samples[number] += size
        reached = {leaf: [False] * len(samples) for leaf in self._leaves.values()}
        for index, members, size, batch in passes:
            for leaf in self._pass(index, members, size, batch, [size / samples[number] for number in members]):
                for number in members if len(passes) > 1 else ():
                    reached[leaf][number] = True
        if any(any(flags) != all(flags) for flags in reached.values()):
            raise Unstackable("a parameter has a gradient at only some clients")

        self._edit_gradients(optimizer)
        optimizer.step()
        for client in self._clients:
            client.steps += 1
        self._loop.trainer.global_step += 1

    def _pass(self, index: int, members: list[int], size: int, batch: Any, shares: list[float]) -> list[Tensor]:
        """Add these clients' gradients to the stack's, and return the stacks that got one."""
        stacks, whole = self._stack.tensors, len(members) == len(self._clients)
        rows = slice(None) if whole else torch.tensor(members, device=self._resident.model.device)
        tensors = stacks if whole else {n: t.detach()[rows].requires_grad_(t.requires_grad) for n, t in stacks.items()}
        loss, sums, weights = self._forward(tensors, members, index, size, self._loop.to_device(batch))
        self._fabric.backward((loss.flatten() * loss.new_tensor(shares)).sum())
        if any(own.grad is not None for own in self._leaves):
            raise Unstackable("a step uses a parameter through a reference of its own, not through the module")
        with torch.no_grad():
            for name, total in sums.items():
                self._logged[name][0, rows] += total
                self._logged[name][1, rows] += weights[name]
            for name, part in () if whole else tensors.items():
                if name not in self._stack.parameters:
                    stacks[name][rows] = part
                elif part.grad is not None:
                    gradient = torch.zeros_like(stacks[name]) if stacks[name].grad is None else stacks[name].grad
                    stacks[name].grad = gradient.index_add_(0, rows, part.grad)  # type: ignore[union-attr, arg-type]
        return [stacks[name] for name, part in tensors.items() if part.grad is not None]

    def _forward(
        self, tensors: Tensors, members: list[int], index: int, size: int, batch: Any
    ) -> tuple[Tensor, Tensors, dict[str, int]]:
        recorder, device = self._loop.recorder, self._resident.model.device
        clients, streams = [self._clients[n] for n in members], [self._streams[n] for n in members]
        weights: dict[str, int] = {}
        undo: list[Callable[[], None]] = []

        def one(batched: Tensors, batch: Any) -> tuple[Tensor, Tensors]:
            mode = Vectorised(next(iter(batched.values())), streams, self._refused)
            client = _Stacked(clients, batched, mode, undo)
            with self._stack.worn(batched), mode:
                loss = self._loop.loss(client, batch, index)
            if loss is None:
                raise Unstackable("training_step skips a batch")
            sums, counts = recorder.take()
            weights.update(counts)
            return loss, {name: torch.as_tensor(total, device=device) for name, total in sums.items()}

        recorder.weight = size
        with _torch_draws_only():
            loss, sums = torch.vmap(one)(tensors, batch)
        with torch.no_grad():
            for write_back in undo:
                write_back()
        return loss, sums, weights

    @torch.no_grad()
    def _edit_gradients(self, optimizer: optim.Optimizer) -> None:
        if editors := having("on_gradients", self._resident.callbacks):
            with self._one_by_one(gradients=True) as each:
                for number in each:
                    self._call(editors, "on_gradients", number)
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if (limit := self._resident.plan.gradient_clip_val) is not None and gradients:
            norms = torch.stack([gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients]).norm(dim=0)
            factors = (limit / (norms + 1e-6)).clamp(max=1)  # as clip_grad_norm_ has it
            for gradient in gradients:
                gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


class _Stacked(Client):
    """Several clients as ``loss_terms`` sees one. What it reads of them is stacked then."""

    def __init__(self, clients: list[Client], batched: Tensors, mode: Vectorised, undo: list[Callable]) -> None:
        first = clients[0]

        def lift(trees: Sequence[Any]) -> Any:
            lifted, write_back = mode.lift(trees)
            undo.append(write_back)
            return lifted

        lazy = ("state", "scratch", "received", "global_weights", "start_weights")
        vars(self).update({name: _Lazy([getattr(client, name) for client in clients], lift) for name in lazy})
        vars(self).update({name: getattr(first, name) for name in ("round", "exchange", "model", "plan", "steps")})
        self.parameters, self.outputs = {name: batched[name] for name in first.parameters}, {}

    def __getattr__(self, name: str) -> Any:
        raise Unstackable(f"a step reads client.{name}")


class _Lazy(Mapping[str, Any]):
    def __init__(self, mappings: list[Mapping[str, Any]], lift: Callable[[Sequence[Any]], Any]) -> None:
        self._mappings, self._lift = mappings, lift
        self._lifted: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._lifted:
            self._lifted[key] = self._lift([mapping[key] for mapping in self._mappings])
        return self._lifted[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if value is not self._lifted.get(key):
            raise Unstackable("loss_terms replaces a value of the client's, instead of changing it in place")

    def __contains__(self, key: object) -> bool:
        return key in self._mappings[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._mappings[0])

    def __len__(self) -> int:
        return len(self._mappings[0])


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
