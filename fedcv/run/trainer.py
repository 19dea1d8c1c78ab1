"""The trainer: a run's options, and the two things to do with them."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.fabric import Fabric
from lightning.fabric.accelerators import MPSAccelerator
from lightning.fabric.loggers import Logger
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from fedcv.data.partition import Partitioner
from fedcv.data.policy import SitePolicy
from fedcv.data.sites import FederatedDataModule
from fedcv.engine.callback import Callback
from fedcv.engine.client.lightning_api import uncompiled
from fedcv.engine.link import Link
from fedcv.engine.message import WIRES
from fedcv.engine.plan import Phase, Plan, make_phases
from fedcv.engine.processes.group import Processes, launch
from fedcv.engine.processes.ranks import dismiss, from_first, serve
from fedcv.engine.processes.worker import InProcessLink
from fedcv.engine.roles import arrange, find_summation
from fedcv.errors import FedCVError, require, require_choice, require_non_negative, require_positive, warn_unused
from fedcv.privacy import find_privacy
from fedcv.run.attempt import Attempt
from fedcv.run.best import BestRound, EarlyStopping
from fedcv.run.federation import Federation
from fedcv.run.folders import claim, leave_finished, starting_checkpoint
from fedcv.run.loggers import check_loggers, make_logger
from fedcv.run.origin import Origin, find_origin, refuse_overlap
from fedcv.run.run import Run
from fedcv.run.setup import Setup
from fedcv.run.simulation import Simulation
from fedcv.storage.checkpoint import of_the_model, read_server_state
from fedcv.storage.client_states import ClientStates
from fedcv.storage.run_folder import RunFolder
from fedcv.system.allocator import keep_freed_memory
from fedcv.system.devices import STATE_SHARE, fastest_precision, memory_of, refusing_fp64_on_mps

Federate = Callable[[Setup, ClientStates, Path | None], Federation]
"""Makes the federation of a run, from its set-up, a place for clients' state, and the checkpoint that it resumes."""


class Trainer:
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
            auto chooses from the model's shapes, and config.yaml records the choice.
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
        )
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

    def fit(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | os.PathLike | None = None,
    ) -> dict[str, Any]:
        """Train a federation.

        Args:
            model: The module. It ends with the global model's weights, which another ``fit`` would start from.
            datamodule: The data.
            ckpt_path: Resume from "last" (the newest checkpoint in the run folder, or the start if it has none),
                from another run folder, or from a checkpoint's folder.

        Returns:
            The contents of ``summary.json``.
        """
        return self.fit_with(None, model, datamodule, ckpt_path)

    def fit_with(
        self,
        federate: Federate | None,
        model: LightningModule,
        datamodule: LightningDataModule | None,
        ckpt_path: str | os.PathLike | None,
    ) -> dict[str, Any]:
        """``fit``, with a federation that ``federate`` makes in place of the simulated one."""
        folder = None if self.run_dir is None else RunFolder(self.run_dir)
        refuse_overlap(self.init_from, self.run_dir)
        with ExitStack() as stack:
            processes = stack.enter_context(Processes(self.fabric))
            if processes.rank:
                summary, self.history = self._assist(processes, model, datamodule, fits=True)
                return summary
            if folder is not None:
                stack.enter_context(folder.locked())
            checkpoint = starting_checkpoint(ckpt_path, self.run_dir)
            origin = find_origin(self.init_from, checkpoint)
            continues, resuming, exports = False, ckpt_path == "last", getattr(datamodule, "exports", {})
            if folder is not None:
                continues = claim(folder, checkpoint, resuming, self.overwrite, exports)
                attempt = stack.enter_context(Attempt(folder, continues, exports, not continues and not resuming))
                if not folder.holds_results():  # at once, so that a run killed while it encodes can be resumed
                    attempt.begin()
                    folder.write_config(self.config_text())
            how = origin, folder, checkpoint, federate
            run = stack.enter_context(self._run(processes, model, datamodule, True, *how))
            require(
                (done := run.federation.server.round) <= self.plan.rounds,
                f"trainer.rounds is {self.plan.rounds}, but {checkpoint} has already run {done}.",
            )
            require(
                self._stopping is None or any(site.validate is not None for site in run.federation.sites),
                "trainer.monitor needs validation data, and there is none. For video, set data.val_subjects.",
            )
            if folder is not None and continues and folder.summary.exists() and run.is_over():
                run.federation.finish(run.final_model())
                summary, self.history = leave_finished(folder, self.config_text()), run.history.rows
                dismiss(run.federation.link, processes, [run.federation.final_weights, [summary, self.history]])
                return summary
            run.loggers = [make_logger(logger, folder.logs if folder else Path()) for logger in self._loggers]
            if folder is not None:
                attempt.begin()
                # Rounds that trained nothing are quickly repeated, but real sites cannot go back.
                attempt.has_progress = partial(run.has_progress, len(run.history.rows), trained=federate is None)
                if origin is not None and not continues:
                    origin.save(folder)
                run.federation.keep_ledgers(folder.path)
                folder.write_config(self.config_text(stack_clients=run.federation.stack_size))
            self.history, status = run.history.rows, "failed"
            try:
                summary, status = run.finish(), "success"
            finally:
                for logger in run.loggers:
                    logger.finalize(status)
            dismiss(run.federation.link, processes, [run.federation.final_weights, [summary, self.history]])
            return summary

    def test(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | os.PathLike = "last",
    ) -> dict[str, float]:
        """Score a run's checkpoint, without changing the run.

        Args:
            model: The module. It ends with the global model's weights.
            datamodule: The data. Its training part must be the run's; what it holds out may differ.
            ckpt_path: "last" (the newest checkpoint in the run folder), a run folder, or a checkpoint's folder.
                If the run had a ``monitor``, the first two mean its best round.

        Returns:
            The test and validation scores.
        """
        with Processes(self.fabric) as processes:
            if processes.rank:
                return self._assist(processes, model, datamodule, fits=False)
            checkpoint = starting_checkpoint(ckpt_path, self.run_dir)
            require(checkpoint, f"There is no checkpoint to test in {self.run_dir}.")
            origin = find_origin(self.init_from, checkpoint)
            if checkpoint is not None and checkpoint != Path(ckpt_path).expanduser():
                checkpoint = of_the_model(checkpoint)
            with self._run(processes, model, datamodule, False, origin, None, checkpoint) as run:
                weights, scores = run.federation.score()
                scores |= run.federation.score_variants(weights)
                run.federation.finish(weights)
            dismiss(run.federation.link, processes, [weights, scores])
        return scores

    @property
    def is_global_zero(self) -> bool:
        """Whether this process has the server and the run folder. It starts the others, if there are any."""
        launch(self.fabric)
        return self.fabric.is_global_zero

    def _assist(
        self, processes: Processes, model: LightningModule, data: LightningDataModule | None, fits: bool
    ) -> Any:
        """Work for the first process, and end with its model and its result."""
        with self._run(processes, model, data, fits) as run:
            assert isinstance(run.federation, Simulation)
            weights, result = serve(run.federation.worker, processes)
            run.federation.finish(weights)
        return result

    @contextmanager
    def _run(
        self,
        processes: Processes,
        model: LightningModule,
        data: LightningDataModule | None,
        fits: bool,
        origin: Origin | None = None,
        folder: RunFolder | None = None,
        checkpoint: Path | None = None,
        federate: Federate | None = None,
    ) -> Iterator[Run]:
        keep_freed_memory()
        with ExitStack() as stack, refusing_fp64_on_mps():
            stack.enter_context(isolate_rng(include_cuda=self.fabric.device.type == "cuda"))
            spill = folder.spill if folder else Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedcv-")))
            if given := from_first(processes, origin and origin.for_others()):
                origin = origin or Origin(**given)
            if isinstance(data, FederatedDataModule) and is_overridden("resume", data, FederatedDataModule):
                stored = checkpoint and read_server_state(checkpoint)["identity"]["data settings"]
                if stored := from_first(processes, stored):
                    data.resume(stored)
            setup = Setup(uncompiled(model), data, self.callbacks, self.plan, fits, origin)
            stack.callback(setup.close)
            states = ClientStates(spill, self._state_bytes, STATE_SHARE * memory_of(self.fabric.device))
            federation: Federation
            if federate is None:
                federation = Simulation(setup, self.fabric, processes, self._partitioner, states, self._connect)
            else:
                federation = federate(setup, states, checkpoint)
            run = Run(federation, folder, [], self._stopping, *self._cadence)
            if self._stopping is not None:
                run.best = BestRound(self._stopping, federation, spill / "best")
            if checkpoint is not None:
                run.restore(checkpoint)
            federation.start()
            yield run

    def _connect(self, local: InProcessLink) -> Link:
        return local
