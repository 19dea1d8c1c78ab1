"""The two things to do with a run's options: fit and test."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng

from fedcv.data.partition import Partitioner
from fedcv.data.sites import FederatedDataModule
from fedcv.engine.callback import Callback
from fedcv.engine.client.lightning_api import uncompiled
from fedcv.engine.link import Link
from fedcv.engine.plan import Plan
from fedcv.engine.processes.group import Processes, launch
from fedcv.engine.processes.ranks import dismiss, from_first, serve
from fedcv.engine.processes.worker import InProcessLink
from fedcv.errors import require, warn_unused
from fedcv.run.attempt import Attempt
from fedcv.run.best import BestRound, EarlyStopping
from fedcv.run.clock import Clock
from fedcv.run.federation import Federation
from fedcv.run.folders import claim, leave_finished, starting_checkpoint
from fedcv.run.loggers import make_logger
from fedcv.run.origin import Origin, find_origin, refuse_overlap
from fedcv.run.run import Run
from fedcv.run.setup import Setup
from fedcv.run.simulation import Simulation
from fedcv.storage.checkpoint import of_the_model, read_server_state
from fedcv.storage.client_states import ClientStates
from fedcv.storage.run_folder import RunFolder
from fedcv.system.allocator import keep_freed_memory
from fedcv.system.devices import STATE_SHARE, memory_of, refusing_fp64_on_mps

Federate = Callable[[Setup, ClientStates, Path | None], Federation]
"""Makes the federation of a run, from its set-up, a place for clients' state, and the checkpoint that it resumes."""


class Driver:
    """Takes a run through its processes, its folder and its federation. ``Trainer`` sets these attributes."""

    callbacks: list[Callback]
    plan: Plan
    fabric: Fabric
    run_dir: Path | None
    init_from: Path | None
    overwrite: bool
    history: list[dict[str, float]]
    config_text: Callable[..., str | None]
    _loggers: list[Any]
    _partitioner: Partitioner | None
    _clock: Clock | None
    _stopping: EarlyStopping | None
    _cadence: tuple[int, int, int, bool]
    _state_bytes: float

    def fit(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | os.PathLike | None = None,
    ) -> dict[str, Any]:
        """Train a federation.

        Args:
            model: The module. It ends with the global model's weights, which another ``fit`` would start from.
                Its other attributes are put back as they were, unless it has an ``on_fit_end`` that may want them.
                Lazy layers get their shapes from the first client's first batch, so real sites cannot use them.
                Its frozen parameters do not travel, unless it changes or unfreezes them itself.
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
                how = self._partitioner, self._clock, states, self._connect
                federation = Simulation(setup, self.fabric, processes, *how)
            else:
                if self._clock is not None:
                    warn_unused("trainer.clock", "real sites take their own time")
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
