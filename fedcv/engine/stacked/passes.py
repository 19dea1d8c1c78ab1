"""One forward and backward pass of several clients: ``Step.loss`` under ``vmap``."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedcv.engine.client.lightning_api import reads_index
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.step import Step
from fedcv.engine.message import Tensors
from fedcv.engine.stacked.graphs import Result
from fedcv.engine.stacked.inputs import Inputs, Members
from fedcv.engine.stacked.mapping import for_each_client, refusing_what_vmap_cannot
from fedcv.engine.stacked.stack import Rows, Stack
from fedcv.engine.stacked.trees import Unstackable, signature, zip_trees
from fedcv.engine.stacked.trial import Trial
from fedcv.engine.stacked.vectorise import Vectorised
from fedcv.engine.stacked.view import StackedClient, answers
from fedcv.engine.stacked.workspace import Workspace

_SAME_IN_A_PHASE = {"phase", "pooled", "accumulate_grad_batches", "gradient_clip_val"}


class Passes:
    """Makes the passes of one cohort, whose parameters have been frozen as they will stay.

    Args:
        around_code: Surrounds every pass in which the module's code may run.
    """

    def __init__(
        self,
        resident: Resident,
        step: Step,
        stack: Stack,
        workspace: Workspace,
        around_code: Callable[[], AbstractContextManager] = nullcontext,
    ) -> None:
        self._resident, self._step, self._stack, self._workspace = resident, step, stack, workspace
        self._device, self._trainable = resident.model.device, tuple(resident.trainable())
        self._around_code, self._reads_index = around_code, reads_index(resident.model)
        self._refused: set[Callable] = set()

    def run(self, members: Members, rows: Rows, index: int, size: int, batch: Any, shares: Tensor | None) -> Result:
        """The gradients of the members, which are these ``rows`` of the stack.

        ``batch`` has ``size`` samples of each. ``shares`` weigh their losses.
        """
        arguments: list[Tensor] = []
        zip_trees([batch], lambda parts: arguments.append(parts[0]))
        arguments += [tensor for tensor in (rows, shares) if isinstance(tensor, Tensor)]

        def compute(arguments: list[Tensor], inputs: Inputs) -> Result:
            given = list(arguments)
            own_shares, own_rows = (given.pop() if isinstance(x, Tensor) else x for x in (shares, rows))
            self._resident.recorder.clear(size)
            return self._compute(inputs, own_rows, index, partial(_filled, batch), given, own_shares)  # type: ignore[arg-type]

        graphs, client, count = self._workspace.graphs, members.clients[0], len(members.clients)
        # Rows that are gathered by their numbers are read from the whole stack, whose length a replay keeps.
        places = (rows.start, rows.stop) if isinstance(rows, slice) else self._stack.count
        code = client.phase, self._trainable
        given = index if self._reads_index else None, places, count, shares is None, size, signature(batch)
        if (key := (code, given, answers(client, self._workspace.reads))) in graphs.proven:
            return graphs.run(key, compute, arguments, members)
        with self._around_code():
            if not graphs.needs_trial(key, code):
                return graphs.run(key, compute, arguments, members)
            place = -1 - graphs.trials % count
            row = range(rows.start, rows.stop)[place] if isinstance(rows, slice) else int(rows[place])
            trial = Trial(self._resident, self._step, self._stack, row, members.clients[place], members.streams[place])
            own = zip_trees([batch], lambda parts: parts[0][place].clone())  # a step may write into its batch
            result, graphs.trials = graphs.run(key, compute, arguments, members), graphs.trials + 1
            self._workspace.check_unchanged()
            if trial.holds(graphs.path, result, place, own, index, size, 1 if shares is None else shares[place]):
                graphs.prove(key, code)
            return result

    def _compute(
        self,
        inputs: Inputs,
        rows: Rows,
        index: int,
        batch_of: Callable[[list[Tensor]], Any],
        parts: list[Tensor],
        shares: Tensor | None,
    ) -> Result:
        recorder, tensors = self._resident.recorder, self._stack.take(rows)
        shaped, weights = self._stack.as_shaped(tensors), dict[str, int]()

        def one(stacks: list[Tensor]) -> list[Tensors]:
            batched = dict(zip(shaped, stacks, strict=False))
            turned = {id(batched[name]) for name in self._stack.turned}
            mode = Vectorised(stacks[0], inputs, self._workspace.own, turned, self._refused)
            client = StackedClient(inputs, batched, mode, self._workspace.reads)
            with self._stack.substituted(batched) as replaced, mode:
                loss = self._step.loss(client, batch_of(stacks[len(shaped) :]), index)
            mode.check_generators()
            client.check_kept()
            if loss is None:
                raise Unstackable("training_step skips a batch")
            sums, counts = recorder.take()
            weights.update(counts)
            return [{"": loss}, {name: self._on_device(total) for name, total in sums.items()}, replaced]

        with refusing_what_vmap_cannot(), self._resident.trainer.watched() as read:
            losses, sums, replaced = for_each_client(one, [*shaped.values(), *parts])
        if varying := read - _SAME_IN_A_PHASE:
            inputs.obstacle = f"a step reads self.trainer.{min(varying)}"
        self._step.backward((losses[""] if shares is None else losses[""].flatten() * shares).sum())
        self._stack.give_back(rows, tensors, replaced)
        return Result({name: t.grad for name, t in tensors.items() if t.grad is not None}, sums, weights)

    def _on_device(self, total: Tensor | float) -> Tensor:
        return total.to(self._device) if isinstance(total, Tensor) else torch.full((), total, device=self._device)


def _filled(tree: Any, tensors: list[Tensor]) -> Any:
    found = iter(tensors)
    return zip_trees([tree], lambda _: next(found))
