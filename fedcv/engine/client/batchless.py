"""Training without a pass over a batch: a callback gives each step's gradients, from passes over single samples."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import Metric

from fedcv.engine.client.interface import Client, dense_gradients
from fedcv.engine.client.isolation import Isolation
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.single import Replay, SingleClient
from fedcv.engine.client.state import Draft
from fedcv.engine.client.step import Step, Window
from fedcv.engine.message import Tensors
from fedcv.engine.seeds import RandomState, reseed
from fedcv.errors import FedCVError, require

_BETWEEN_PASSES = (
    *("on_train_start", "on_train_epoch_start", "on_before_zero_grad", "on_before_optimizer_step"),
    *("on_train_epoch_end", "on_train_end"),
)
_log = logging.getLogger("fedcv")


class BatchlessClient(SingleClient):
    """The trainee under a callback's ``step_gradients``. The site's loader only says how many steps an epoch has."""

    def __init__(
        self, resident: Resident, step: Step, client: Client, edit: Callable[[Client, Replay | None], None]
    ) -> None:
        super().__init__(resident, step, client, [None] * len(client.site.train), None)  # type: ignore[arg-type]
        self._edit_gradients = edit

    def begin(self, window: Window) -> Window:
        self._first = window[0][0]
        return window

    def backward(self, batch: Any, index: int, zero_gradients: Callable[[], None]) -> Tensor:
        zero_gradients()
        if index == self._first:
            with torch.no_grad():
                for name, gradient in self._step.sources[0].step_gradients(self._client).items():
                    self._resident.parameters[name].grad = gradient
                self._edit_gradients(self._client, None)
        return torch.zeros(())


def hooks_between_passes(model: LightningModule) -> list[str]:
    """The module's hooks that run in training, but not within a sample's pass."""
    return [hook for hook in _BETWEEN_PASSES if has_hook(model, hook)]


def has_hook(model: LightningModule, hook: str) -> bool:
    return getattr(getattr(model, hook), "__func__", None) is not getattr(LightningModule, hook)


@contextmanager
def hooks_that_only_read(resident: Resident, client: Client) -> Iterator[None]:
    """A hook can reach all of a site's data, so what it leaves in the module could have come from there."""
    model = resident.model

    def guarded(name: str, hook: Callable[..., None], *arguments: Any) -> None:
        metrics = [module for module in model.modules() if isinstance(module, Metric)]
        start = f"Differential privacy for a sample cannot cover {type(model).__name__}.{name}"
        with (isolation := Isolation(resident, client.site, ignored=metrics)):
            try:
                hook(*arguments)
            except Exception as error:
                why = "Nothing that training_step stores outlasts a sample, and"
                raise FedCVError(f"{start}. {why} the hook has failed with {error!r}.") from error
            changed = isolation.changed()
        require(
            not changed,
            f"{start}, which changes {changed}, and could read the data. Work that out in training_step, from "
            "self.current_epoch or self.global_step; or use method/dp_client.",
        )

    names = hooks_between_passes(model)
    own = {name: vars(model)[name] for name in names if name in vars(model)}
    vars(model).update({name: partial(guarded, name, getattr(model, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(model)[name]
        vars(model).update(own)


def clipped_gradients(resident: Resident, step: Step, client: Client, rows: list[int], limit: float) -> Tensors:
    """See ``Client.clipped_gradients``."""
    loader, model = client.site.train, resident.model
    require(isinstance(loader, DataLoader), f"client.clipped_gradients: {client.site.name} has no DataLoader.")
    trainable = {name: own for name, own in resident.parameters.items() if own.requires_grad}
    total = {name: torch.zeros_like(own, requires_grad=False) for name, own in trainable.items()}
    if not rows:
        return total
    isolation, random = isolation_of(resident, client), RandomState(model.device)
    before = client.batch, client.outputs, [own.grad for own in resident.parameters.values()]

    def add(row: int, into: list[Tensor]) -> Exception | None:
        reseed(client.secret_bytes(8), device=model.device)
        for own in resident.parameters.values():
            own.grad = None
        with isolation, torch.enable_grad(), resident.recorder.aside():
            try:
                if (loss := step.loss(client, resident.to_device(fetch(loader, row)), 0)) is None:
                    return None
                model.on_before_backward(loss)
                step.backward(loss)
                model.on_after_backward()
                gradients = [gradient.detach() for gradient in dense_gradients(trainable).values()]
                norm = float(torch.stack(torch._foreach_norm(gradients)).norm()) if gradients else 0.0
            except Exception as error:
                return error
            if into and len(gradients) == len(into) and norm < float("inf"):
                torch._foreach_add_(into, gradients, alpha=limit / max(norm, limit))
        return None

    try:
        first, failed = None, 0
        for row in rows:
            if error := add(row, list(total.values())):
                first, failed = first or error, failed + 1
        # To stop at a sample's error would tell on it. If all of a site's samples fail, the fault is the module's.
        if first and failed == len(rows) and all(add(row, []) for row in range(client.site.samples)):
            raise first
        if first:
            _warn(client.site.name, f"{type(first).__name__}: {first}")
    finally:
        client.batch, client.outputs, gradients = before
        for own, gradient in zip(resident.parameters.values(), gradients, strict=True):
            own.grad = gradient
        random.restore()
    return total


def isolation_of(resident: Resident, client: Client) -> Isolation:
    """All that a sample's pass can reach."""
    state = client.state
    assert isinstance(state, Draft)
    others = [vars(resident.trainer), resident.callbacks, client.scratch, client.reply, state.opened, state.groups]
    return Isolation(resident, client.site, others)


def fetch(loader: Any, row: int) -> Any:
    """A batch of one sample, as the loader would make it."""
    several = getattr(loader.dataset, "__getitems__", None)
    return loader.collate_fn(several([row]) if several else [loader.dataset[row]])


@cache
def _warn(site: str, error: str) -> None:
    _log.warning("%s: a sample counts as zero, because its pass has failed (%s).", site, error)
