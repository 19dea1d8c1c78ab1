"""One client as the step's trainee, and the second passes that its callbacks may ask for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcv.engine.client.interface import Client, dense_gradients
from fedcv.engine.client.lightning_api import batch_length
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.client.state import Draft
from fedcv.engine.client.step import Step, Window, optimised
from fedcv.engine.message import Tensors
from fedcv.engine.seeds import RandomState
from fedcv.errors import listing, require


@dataclass
class Replay:
    """What it takes to repeat a client's step: its batches with their indices, and a way back to its first draw."""

    window: Window
    rewind: Callable[[], None]


class SingleClient:
    """It trains in the resident module's own tensors.

    Args:
        edit: Called once a step, without autograd, with what it takes to repeat the step.
    """

    def __init__(
        self,
        resident: Resident,
        step: Step,
        client: Client,
        loader: Any,
        edit: Callable[[Client, Replay], None] | None,
    ) -> None:
        self.clients, self.loader = [client], loader
        self._resident, self._step, self._client, self._edit = resident, step, client, edit
        self._parameters = list(resident.parameters.values())

    def configure(self, make: Callable[[], Optimizer]) -> Optimizer:
        self._optimizer = make()
        return self._optimizer

    def begin(self, window: Window) -> Window:
        self._sizes = {index: batch_length(batch) for index, batch in window}
        self._window = [(index, self._resident.to_device(batch)) for index, batch in window]
        self._random: RandomState | None = None
        self._resident.recorder.weight = self._sizes[window[0][0]]
        return self._window

    def backward(self, batch: Any, index: int, zero_gradients: Callable[[], None]) -> Tensor | None:
        if self._edit and self._random is None:
            self._random = RandomState(self._resident.model.device)
        self._resident.recorder.weight = size = self._sizes[index]
        if (loss := self._step.loss(self._client, batch, index, zero_gradients)) is not None:
            loss = loss if len(self._sizes) == 1 else loss * (size / sum(self._sizes.values()))
            self._resident.model.on_before_backward(loss)
            self._step.backward(loss)
            self._resident.model.on_after_backward()
        return loss

    def edit_gradients(self, limit: float | None, between: Callable[[], None]) -> None:
        if self._edit and self._random:
            with torch.no_grad():
                self._edit(self._client, Replay(self._window, self._random.restore))
        between()
        if limit is not None:
            for parameter in (parameters := optimised(self._optimizer)):
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
            torch.nn.utils.clip_grad_norm_(parameters, limit)

    def update(self, step: Callable[[], None]) -> None:
        step()
        self._client.steps += 1

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def moved(self) -> bool:
        start, named = self._client.start_weights, self._resident.parameters.items()
        return any(not torch.equal(now, start[name]) for name, now in sorted(named, key=lambda it: it[1].grad is None))


def recompute_gradients(
    resident: Resident, step: Step, client: Client, replay: Replay, weights: Mapping[str, Tensor]
) -> Tensors:
    sizes = [batch_length(batch) for _, batch in replay.window]
    with without_trace(resident, client, weights):
        replay.rewind()
        for (index, batch), size in zip(replay.window, sizes, strict=True):
            if (loss := step.loss(client, batch, index)) is not None:
                step.backward(loss * (size / sum(sizes)))
        return dense_gradients(resident.parameters)


@contextmanager
def without_trace(resident: Resident, client: Client, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside, the module holds copies of these weights, and autograd is on. Afterwards all is as it was."""
    model, state, parameters = resident.model, client.state, resident.parameters
    unknown = weights.keys() - (tensors := resident.tensors()).keys()
    require(not unknown, f"The model has no {listing(sorted(unknown))}.")
    assert isinstance(state, Draft)
    roots = [model, resident.callbacks, client.scratch, client.reply, state.opened, state.groups]
    snapshot, random = Snapshot((("", root) for root in roots), with_code=False), RandomState(model.device)
    attributes = [(owner, dict(vars(owner))) for owner in (client, model.trainer)]
    kept = [(own, own.data, own.grad, own.requires_grad) for own in parameters.values()]
    try:
        with torch.no_grad():
            for name, own in parameters.items():
                own.grad = None
                if own.requires_grad or name not in client.frozen:
                    own.data = own.data.clone().copy_(weights.get(name, own))
            for name in weights.keys() - parameters.keys():
                tensors[name].copy_(weights[name])
        with torch.enable_grad(), resident.recorder.aside():
            yield
    finally:
        for own, data, gradient, trainable in kept:
            own.data, own.grad, own.requires_grad = data, gradient, trainable
        for owner, held in attributes:
            vars(owner).update(held)
        snapshot.restore()
        random.restore()
