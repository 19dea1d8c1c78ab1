"""Preparing a user's module: giving lazy layers their shapes, and making the server's copy."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parameter import is_lazy

from fedcv.engine.client.lightning_api import batch_mover, step_of
from fedcv.engine.client.snapshot import Snapshot
from fedcv.errors import listing, require


def lazy_tensors(model: nn.Module) -> list[str]:
    return [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]


def materialise(model: LightningModule, data: LightningDataModule | None, batch: Any) -> None:
    """Run one training step for the shapes alone. Nothing else of the batch stays in the module."""
    lazy = [m for m in model.modules() if any(map(is_lazy, (*m.parameters(False), *m.buffers(False))))]
    snapshot = Snapshot([("", model)], with_code=False, apart_from=lazy)
    with without_logs(model):
        step_of(model, "training_step")(batch_mover(model, data)(batch), 0)
    snapshot.restore()
    for module in lazy:
        if isinstance(module, _NormBase) and not lazy_tensors(module):
            module.reset_running_stats()
    left = lazy_tensors(model)
    require(not left, f"training_step does not use the lazy {listing(left)}, whose shapes are therefore unknown.")


@contextmanager
def without_logs(model: LightningModule) -> Iterator[None]:
    """Outside a round, there is no row of metrics to log to."""
    vars(model)["log"] = lambda *_, **__: None
    try:
        yield
    finally:
        vars(model).pop("log", None)


def copy_of(model: LightningModule) -> LightningModule:
    """A deep copy. It shares the attributes that cannot be copied, such as locks and open files."""
    memo: dict[int, Any] = {}
    held = [value for module in model.modules() for value in vars(module).values()]
    for value in held:
        if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm keeps
            memo[id(value)] = value.detach().clone()
    try:
        return copy.deepcopy(model, dict(memo))
    except (TypeError, RuntimeError, copy.Error):
        parts = parts_of(model) | {id(getattr(model, "_trainer", None)): None}
        for value in held:
            try:
                copy.deepcopy(value, memo | parts)
            except (TypeError, RuntimeError, copy.Error):
                memo[id(value)] = value
        return copy.deepcopy(model, memo)


def parts_of(model: nn.Module) -> dict[int, Any]:
    """As a memo of ``deepcopy``, it makes references to the module and its parts stay what they are."""
    return {id(part): part for part in (*model.modules(), *model.parameters(), *model.buffers())}
