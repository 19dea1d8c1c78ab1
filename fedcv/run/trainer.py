"""The trainer: a run's options, checked and made into its plan."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.fabric import Fabric
from lightning.fabric.accelerators import MPSAccelerator
from lightning.fabric.loggers import Logger

from fedcv.data.partition import Partitioner
from fedcv.data.policy import SitePolicy
from fedcv.engine.asynchronous import find_asynchronous
from fedcv.engine.callback import Callback
from fedcv.engine.message import WIRES
from fedcv.engine.plan import Phase, Plan, make_phases
from fedcv.engine.roles import arrange, find_summation
from fedcv.errors import FedCVError, require, require_choice, require_non_negative, require_positive, warn_unused
from fedcv.privacy import find_privacy
from fedcv.run.best import EarlyStopping
from fedcv.run.clock import Clock
from fedcv.run.driver import Driver
from fedcv.run.loggers import check_loggers
from fedcv.system.devices import fastest_precision


class Trainer(Driver):
    """Trains a LightningModule in a federation. Without callbacks the algorithm is FedAvg.

    Args:
        rounds: Rounds of training. By default 10, or those of the phases.
        local_epochs: A client's passes over its data in a round. By default 1.
        local_steps: A client's optimiser steps in a round, in place of local_epochs.
        participation: The fraction of clients sampled for each round.
        callbacks: The algorithms.
        partitioner: Splits an ordinary LightningDataModule among clients.
        pooled: Train on all data in one place, as a reference. The optimiser keeps its state, and nothing travels.
        phases: Stretches of rounds with their own local work. If set, rounds stretches or shortens them,
            and local_epochs or local_steps replaces their local work.
        lr_schedule: Scales the module's learning rate across all rounds.
        lr_scale: Multiplies the module's learning rate, whatever that is.
        warmup_rounds: Rounds over which the learning rate first rises from 0.
        accumulate_grad_batches: Batches in one optimiser step.
        gradient_clip_val: The largest norm that a step's gradient may have.
        keep_optimizer_state: Keep each client's optimiser state from round to round.
        wire: The type of the floats in messages. The server's own weights are never rounded.
        evaluate_every: Rounds between scorings. The last round is always scored.
        monitor: A validation score, such as val/unseen/top1. Training stops when it no longer improves, and the
            run's model is that of its best round.
        patience: Scorings without improvement before training stops.
        monitor_mode: Whether a higher or a lower score is better.
        accelerator: cpu, cuda or mps. auto is cuda if there is one, or else cpu: mps lacks the FP64 of some methods.
        devices: How many processes share the clients on each machine, or a list of GPUs with a process for each.
        num_nodes: How many machines.
        stack_clients: The most clients that a process trains at once, as stacked tensors. 1 trains them one at a time.
            auto chooses from the model's shapes, and config.yaml records the choice. Under DP-SGD it counts samples.
            On a CPU, auto stacks up to 128 clients and 64 MB of weights, if no tensor has more than 65,536 values.
        precision: The precision of training and scoring. auto is bf16-mixed where the hardware has BF16, else 32-true.
        run_dir: The run folder. The command picks a new one under runs/; from Python, none means nothing is written.
        overwrite: Replace the run that run_dir holds. That is kept until the new one has finished.
        checkpoint_every: Rounds between checkpoints.
        keep_checkpoints: How many of the newest checkpoints to keep.
        state_memory_mb: Client state beyond this many megabytes of the host's memory is kept on disk.
        logger: csv or tensorboard (under run_dir/logs), a Lightning logger, or a list of these.
        enable_progress_bar: Show progress.
        seed: By default that of seed_everything, or else 0.
        replay: Record a stack's forward and backward pass, on a GPU as a CUDA graph, and replay it in later steps.
        init_from: Start from a stored model: a run's folder, which has its clients' own layers too, or a model's file.
        site_policy: Hold a simulation to the rules of real sites, as method/site_policy does. Real sites set their own.
        clock: Give each simulated client a speed and a link, and record simulated_seconds, as method/stragglers does.
    """

    def __init__(
        self,
        *,
        rounds: int | None = None,
        local_epochs: int | None = None,
        local_steps: int | None = None,
        participation: float = 1.0,
        callbacks: list[Callback] | None = None,
        partitioner: Partitioner | None = None,
        pooled: bool = False,
        phases: list[Phase] | None = None,
        lr_schedule: Literal["constant", "cosine"] = "constant",
        lr_scale: float = 1.0,
        warmup_rounds: float = 0.0,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        keep_optimizer_state: bool = False,
        wire: Literal["bf16", "fp32"] = "bf16",
        evaluate_every: int = 1,
        monitor: str | None = None,
        patience: int = 5,
        monitor_mode: Literal["max", "min"] = "max",
        accelerator: str = "auto",
        devices: int | list[int] = 1,
        num_nodes: int = 1,
        stack_clients: int | Literal["auto"] = "auto",
        precision: Literal["32-true", "bf16-mixed", "auto", 32] = "32-true",
        run_dir: str | os.PathLike | None = None,
        overwrite: bool = False,
        checkpoint_every: int = 1,
        keep_checkpoints: int = 1,
        state_memory_mb: float = 1000.0,
        logger: Literal["csv", "tensorboard"] | Logger | list[Literal["csv", "tensorboard"] | Logger] | None = None,
        enable_progress_bar: bool = True,
        seed: int | None = None,
        replay: bool = True,
        init_from: str | os.PathLike | None = None,
        site_policy: SitePolicy | None = None,
        clock: Clock | None = None,
    ) -> None:
        require_positive(
            "trainer",
            accumulate_grad_batches=accumulate_grad_batches,
            gradient_clip_val=gradient_clip_val,
            evaluate_every=evaluate_every,
            lr_scale=lr_scale,
            patience=patience,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            num_nodes=num_nodes,
            stack_clients=None if stack_clients == "auto" else stack_clients,
        )
        require_non_negative("trainer", warmup_rounds=warmup_rounds, state_memory_mb=state_memory_mb)
        require(0 < participation <= 1, f"trainer: participation must be above 0 and at most 1, not {participation}.")
        require_choice("trainer", "lr_schedule", lr_schedule, ("constant", "cosine"))
        require_choice("trainer", "wire", wire, WIRES)
        require_choice("trainer", "monitor_mode", monitor_mode, ("max", "min"))
        require_choice("trainer", "precision", precision, ("32-true", "bf16-mixed", "auto", 32))
        if local_epochs and local_steps:
            warn_unused("trainer.local_epochs", "trainer.local_steps is set")
        for name, given in (("patience", patience != 5), ("monitor_mode", monitor_mode != "max")):
            if given and monitor is None:
                warn_unused(f"trainer.{name}", "trainer.monitor is not set")
        self.callbacks = arrange(callbacks or [])
        if not all(callback.stackable for callback in self.callbacks):
            stack_clients = 1
        self.run_dir = None if run_dir is None else Path(run_dir).expanduser()
        self.init_from = None if init_from is None else Path(init_from).expanduser()
        self.history: list[dict[str, float]] = []
        """The rows of ``metrics.csv`` from the last ``fit``."""
        self.plan = Plan(
            phases=make_phases(phases, rounds, local_epochs, local_steps),
            seed=int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed,
            wire=WIRES["fp32" if pooled else wire],
            participation=participation,
            accumulate_grad_batches=accumulate_grad_batches,
            gradient_clip_val=gradient_clip_val,
            lr_schedule=lr_schedule,
            lr_scale=lr_scale,
            warmup_rounds=warmup_rounds,
            keep_optimizer_state=keep_optimizer_state or pooled,
            pooled=pooled,
            replay=replay,
            policy=site_policy,
            summed=find_summation(self.callbacks) is not None,
            private=(privacy := find_privacy(self.callbacks)) is not None,
            stack_clients=None if stack_clients == "auto" else stack_clients,
            asynchronous=find_asynchronous(self.callbacks) is not None,
            monitored=monitor is not None,
        )
        self._clock = clock
        self._loggers: list[Any] = logger if isinstance(logger, list) else [logger] if logger else []
        check_loggers(self._loggers, has_folder=run_dir is not None)
        self._partitioner, self.overwrite, self._state_bytes = partitioner, overwrite, state_memory_mb * 1e6
        require(
            monitor is None or privacy is None or privacy.public_scores,
            f"trainer.monitor would choose the model by scores that have no noise, which {type(privacy).__name__}'s "
            "epsilon does not cover. Remove it; or, if the validation data is public, set public_scores.",
        )
        self._stopping = None if monitor is None else EarlyStopping(monitor, patience, monitor_mode)
        self._cadence = (evaluate_every, checkpoint_every, keep_checkpoints, enable_progress_bar)
        self.config_text: Callable[..., str | None] = lambda **_: None
        """Gives the run folder's config.yaml, from the options that the run has chosen itself. The command sets it."""
        if accelerator == "auto" and MPSAccelerator.is_available():
            accelerator = "cpu"
        try:
            make = partial(Fabric, accelerator=accelerator, devices=devices, num_nodes=num_nodes)
            self.fabric = make(precision=fastest_precision(make().device) if precision == "auto" else precision)
        except Exception as error:  # Fabric raises several types for a device that is not there
            raise FedCVError(f"trainer.accelerator {accelerator} with trainer.devices {devices}: {error}") from error
