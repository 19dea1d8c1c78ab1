"""What keeps clients from training as stacked tensors, besides the functions that their step calls."""

import random
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode

from fedcv.engine.client.frozen import address
from fedcv.engine.client.lightning_api import TRANSFER_HOOKS
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.message import Tensors
from fedcv.engine.stacked.operations import DESCRIBING, describe
from fedcv.engine.stacked.trees import Differs, Unstackable, leaves

_MODULE_HOOKS = (
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end", "on_train_end"),
)
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.Adadelta, optim.NAdam, optim.RAdam, optim.RMSprop),
)


def check_module(resident: Resident, snapshot: Snapshot) -> None:
    model, data = resident.model, resident.trainer.datamodule
    if resident.plan.keep_optimizer_state:
        raise Unstackable("each keeps its optimiser's state")
    for owner, hook in [(model, h) for h in _MODULE_HOOKS] + [(o, h) for o in (model, data) for h in TRANSFER_HOOKS]:
        if is_overridden(hook, owner, LightningModule if owner is model else None):
            raise Unstackable(f"{type(owner).__name__} has {hook}")
    for module in model.modules():
        name = type(module).__name__
        compiled = "_compiler_ctx", "_compiled_call_impl", "dynamo_ctx"
        if isinstance(module, torch.jit.ScriptModule) or any(vars(module).get(key) for key in compiled):
            raise Unstackable(f"{name} is compiled")
        if module._backward_hooks or module._backward_pre_hooks:
            raise Unstackable(f"{name} has a backward hook")
        if isinstance(module, nn.RNNBase):
            raise Unstackable(f"{name} keeps references of its own to its weights")
    if snapshot.hidden:
        raise Unstackable(f"{snapshot.hidden} is an iterator or a generator, which clients would share")


def check_tensors(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise Unstackable(f"{name} has a gradient hook")
        if tensor.layout != torch.strided or tensor.is_complex() or type(tensor) not in (torch.Tensor, nn.Parameter):
            raise Unstackable(f"{name} is not a plain tensor")


def check_loaders(generators_of_each: Iterable[set[Any]]) -> None:
    generators = list(chain.from_iterable(generators_of_each))
    if len(set(map(id, generators))) < len(generators):
        raise Unstackable("their loaders share a generator")


def check_optimizer(optimizer: optim.Optimizer, held: bool) -> None:
    if type(optimizer) not in _ELEMENTWISE:
        raise Unstackable(f"{type(optimizer).__name__} may not treat every element alike")
    patched = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    if patched or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise Unstackable("the optimiser has a hook")
    if held:
        raise Unstackable("the module keeps its optimiser")


class Unread(TorchFunctionMode):
    """Refuses code that reads or writes the values of these tensors, which are no client's while a stack trains."""

    def __init__(self, own: Container[int], who: str) -> None:
        super().__init__()
        self._own, self._who = own, who

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, writes = describe(func)
        harmless = name in DESCRIBING or (name in ("requires_grad", "is_leaf", "retains_grad") and not writes)
        if not harmless and any(id(leaf) in self._own for leaf in leaves((args, kwargs))):
            raise Unstackable(f"{self._who} uses the weights themselves")
        return func(*args, **kwargs or {})


class OtherDraws:
    """Watches the generators of Python and NumPy, which are too slow to swap for each client."""

    def __init__(self) -> None:
        self._states = self._now()

    def check(self) -> None:
        if self._now() != self._states:
            raise Unstackable("a step or a hook draws random numbers from Python or NumPy, not from PyTorch")

    @contextmanager
    def suspected(self) -> Iterator[None]:
        """If a pass differs from the plain one, such a draw is the likeliest cause."""
        try:
            yield
        except Differs:
            self.check()
            raise

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self.check()
        yield
        self._states = self._now()

    @staticmethod
    def _now() -> tuple[Any, ...]:
        numpy: Any = np.random.get_state()
        return random.getstate(), numpy[1].tobytes(), numpy[2:]


def aliases(own: list[Tensor], held: list[Tensor]) -> set[int]:
    """The ids of the module's own tensors, and of those ``held`` that share memory with one."""
    memory = set(map(address, own)) - {0} if held else set()
    shared = [t for t in held if t.layout == torch.strided and address(t) in memory]
    return set(map(id, own + shared))


def generators_of(loader: Any) -> set[Any]:
    batches = getattr(loader, "batch_sampler", None)
    return {getattr(part, "generator", None) for part in (loader, getattr(batches, "sampler", None))} - {None}
