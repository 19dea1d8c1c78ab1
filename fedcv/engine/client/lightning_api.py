"""The part of Lightning's API that a federated module may use. The rest is refused, never ignored."""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, MethodType
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.compile import from_compiled
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fedcv.engine.plan import Phase, Plan
from fedcv.errors import FedCVError, refuse, require, require_choice

_STATE = "state that lasts belongs in a buffer, or in a callback"
_UNSUPPORTED_HOOKS = {
    "backward": "use on_before_backward or on_after_backward",
    "optimizer_step": "use on_before_optimizer_step, or trainer.warmup_rounds for a warm-up",
    "optimizer_zero_grad": "use on_before_zero_grad",
    "configure_gradient_clipping": "use trainer.gradient_clip_val",
    "lr_scheduler_step": "use a PyTorch scheduler, or trainer.lr_schedule",
    "configure_callbacks": "list fedcv callbacks in trainer.callbacks",
    "configure_sharded_model": "use configure_model",
    "on_save_checkpoint": _STATE,
    "on_load_checkpoint": _STATE,
    "get_extra_state": _STATE,
    "on_validation_model_train": "use on_train_start",
    "on_validation_model_zero_grad": "gradients are always cleared",
    "on_test_model_train": "use on_train_start",
}
_UNSUPPORTED_DATA_HOOKS = {
    **dict.fromkeys(("state_dict", "load_state_dict"), "a loader is reseeded every round, and keeps no state"),
    "on_exception": "catch the exception around fit",
}
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def uncompiled(model: Any) -> LightningModule:
    """The module inside what ``torch.compile`` returns, with its steps compiled, as Lightning's trainer takes it."""
    return from_compiled(model) if isinstance(getattr(model, "_orig_mod", None), LightningModule) else model


def check_supported(model: LightningModule, data: LightningDataModule | None, trains: bool = True) -> None:
    require(isinstance(model, LightningModule), f"The model must be a LightningModule, not {type(model).__name__}.")
    name = type(model).__name__
    for hook in ("training_step", "configure_optimizers") if trains else ():
        require(is_overridden(hook, model), f"{name} has no {hook}.")
    if not model.automatic_optimization:
        refuse(f"{name}'s manual optimisation", "return the loss from training_step")
    for owner, hooks in ((model, _UNSUPPORTED_HOOKS), (data, _UNSUPPORTED_DATA_HOOKS)):
        for hook, advice in hooks.items():
            if is_overridden(hook, owner):
                refuse(f"{type(owner).__name__}.{hook}", advice)
    for stage, hook in (("training", "train"), ("validation", "validation"), ("test", "test")):
        if callable(getattr(model, f"{stage}_epoch_end", None)):
            refuse(f"{name}.{stage}_epoch_end", f"Lightning 2 has on_{hook}_epoch_end in its place")
        if is_param_in_hook_signature(getattr(model, f"{stage}_step"), "dataloader_iter", explicit=True):
            refuse(f"{name}.{stage}_step with dataloader_iter", "take one batch at a time")


def check_layers(model: LightningModule) -> None:
    """Refuse what a built module holds that cannot be swapped between clients, or averaged."""
    for path, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            refuse(f"{type(module).__name__}.get_extra_state, at {path},", _STATE)
    for name, parameter in model.named_parameters():
        if parameter.layout != torch.strided:
            refuse(f"The sparse parameter {name}", "keep its values in a dense one, and its indices in a buffer")


def step_of(model: LightningModule, name: str) -> Callable[[Any, int], Any]:
    """One of a module's steps, which need not take the batch's index."""
    step = getattr(model, name)
    return step if is_param_in_hook_signature(step, "batch_idx", min_args=2) else lambda batch, index: step(batch)


def reads_index(model: LightningModule) -> bool:
    """Whether ``training_step`` could depend on the batch's index."""
    step = model.training_step
    return not isinstance(step, MethodType) or not hasattr(step, "__code__") or _reads_beyond_batch(step.__code__)


@cache
def _reads_beyond_batch(code: CodeType) -> bool:
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or {"locals", "vars"} & set(code.co_names):
        return True
    used = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "FAST" in instruction.opname:  # Python 3.13 and later load two variables at once
            used.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    return not used.isdisjoint(code.co_varnames[2 : code.co_argcount])


def batch_mover(model: LightningModule, data: LightningDataModule | None) -> Callable[[Any], Any]:
    """Lightning's three transfer hooks as one function. The data module's take precedence, as they do there."""
    before, transfer, after = (getattr(data if is_overridden(h, data) else model, h) for h in TRANSFER_HOOKS)
    return lambda batch: after(transfer(before(batch, 0), model.device, 0), 0)


def batch_length(batch: Any) -> int:
    """The number of samples in a batch, as Lightning counts them. A batch that it cannot look into counts as one."""
    try:
        return extract_batch_size(batch)
    except MisconfigurationException:
        return 1


def read_optimizers(configured: Any) -> tuple[Optimizer, LRScheduler | None, str]:
    """The optimiser, the scheduler and its interval, from any form that ``configure_optimizers`` may return."""
    optimizers, schedulers = configured if isinstance(configured, list | tuple) else [configured], []
    if len(optimizers) == 2 and isinstance(optimizers[0], list | tuple):
        optimizers, schedulers = optimizers
    if len(optimizers) != 1 or len(schedulers) > 1:
        refuse("More than one optimiser or scheduler", "use parameter groups, or a ChainedScheduler")
    optimizer: Any = optimizers[0]
    schedule: Any = schedulers[0] if schedulers else None
    if isinstance(optimizer, dict):
        optimizer, schedule = optimizer.get("optimizer"), optimizer.get("lr_scheduler")
    require(isinstance(optimizer, Optimizer), f"configure_optimizers must return an optimiser, not {optimizer!r}.")
    if isinstance(optimizer, LBFGS):
        refuse("LBFGS", "use an optimiser that needs no closure")
    schedule = schedule if isinstance(schedule, dict) else {"scheduler": schedule}
    if isinstance(schedule["scheduler"], ReduceLROnPlateau):
        refuse("ReduceLROnPlateau", "clients do not see the validation score; use trainer.lr_schedule")
    if schedule.get("frequency", 1) != 1:
        refuse("A scheduler's frequency", "leave it at 1")
    require_choice("configure_optimizers", "interval", interval := schedule.get("interval", "epoch"), ("epoch", "step"))
    return optimizer, schedule["scheduler"], interval


class _NoLogger:
    """False, so that ``if self.logger:`` skips what it guards. Any use of it is refused."""

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingAttribute("self.logger is not supported in a federation: loggers are the server's. Use self.log.")


class TrainerStandIn:
    """Stands in for Lightning's ``Trainer`` as a module's ``self.trainer``.

    Epochs and steps are counted as if this client had trained in every round of the phase.
    """

    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = True
    sanity_checking = predicting = fast_dev_run = False
    progress_bar_callback = None
    logger = _NoLogger()
    loggers = ()

    def __init__(self, model: LightningModule, datamodule: LightningDataModule | None, plan: Plan) -> None:
        self.model = self.lightning_module = model
        self.datamodule = datamodule
        self.accumulate_grad_batches = plan.accumulate_grad_batches
        self.gradient_clip_val, self.pooled = plan.gradient_clip_val, plan.pooled
        self.phase: Phase = plan.phases[0]
        self.round = self.current_epoch = self.global_step = 0
        self.max_epochs = self.phase.rounds * self.phase.local_epochs
        self.training = self.validating = self.testing = False
        # Known once a client trains.
        self.num_training_batches: int
        self.estimated_stepping_batches: int
        self.optimizers: list[Optimizer]
        self.lr_scheduler_configs: list[LRSchedulerConfig]

    @contextmanager
    def watched(self) -> Iterator[set[str]]:
        """Yield a set, which gets the names of the attributes that are read inside."""
        outer, read, kind = vars(self).get("_read", set()), set[str](), type(self)
        self._read, self.__class__ = read, _Watched
        try:
            yield read
        finally:
            outer.update(read)
            self._read, self.__class__ = outer, kind

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            refuse("Setting self.trainer.should_stop", "a client cannot end the run; use trainer.monitor")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("num_training_batches", "estimated_stepping_batches", "optimizers", "lr_scheduler_configs"):
            raise _MissingAttribute(f"self.trainer.{name} is known only from configure_optimizers on.")
        raise _MissingAttribute(
            f"self.trainer.{name} is not supported in a federation: docs/extending.md lists what is."
        )


class _Watched(TrainerStandIn):
    def __getattribute__(self, name: str) -> Any:
        if name[0] != "_" and name != "watched":
            self._read.add(name)
        return super().__getattribute__(name)


class _MissingAttribute(FedCVError, AttributeError):
    """A user's mistake that ``hasattr`` still understands."""
