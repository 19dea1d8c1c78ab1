"""The loops that run at a site: training for one round, and scoring."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fedcv.data.loaders import DeviceData, fast_loader
from fedcv.engine.client.batchless import BatchlessClient, clipped_gradients, hooks_that_only_read
from fedcv.engine.client.interface import Client, GradientEdit, Identity, dense_gradients
from fedcv.engine.client.lightning_api import TRANSFER_HOOKS, batch_length, read_optimizers, step_of
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.single import Replay, SingleClient, recompute_gradients, without_trace
from fedcv.engine.client.step import Step, Trainee, optimised
from fedcv.engine.message import LOCAL_WORK, SCORING, STALLED, TEST, VALIDATE, Tensors, from_wire, to_wire
from fedcv.engine.seeds import generator_from, reseed
from fedcv.engine.stalls import find_stall
from fedcv.errors import FedCVError, refuse, require, require_positive

_OPTIMIZER = "_optimizer"


class ClientLoop:
    """Runs a LightningModule's epochs and hooks in Lightning's order.

    Attributes:
        entropy: Gives so many secret bytes for a client's turn.
        stacked_samples: Does the work of ``clipped_gradients`` faster, or returns None.
    """

    def __init__(self, fabric: Fabric, resident: Resident) -> None:
        self._fabric, self._resident, self._model, self._plan = fabric, resident, resident.model, resident.plan
        self._trainer, self._recorder = resident.trainer, resident.recorder
        self.step = Step(fabric, resident.model, resident.recorder, resident.callbacks, resident.plan)
        self._bare_step = Step(fabric, resident.model, resident.recorder, [], resident.plan)
        self.entropy: Callable[[Client, int], bytes] = lambda client, count: os.urandom(count)
        self.stacked_samples: Callable[[Client, list[int], float], Tensors | None] = lambda *_: None
        self.identity: Identity | None = None
        self.callbacks = resident.callbacks
        self._loaders: dict[int, Any] = {}
        owners = self._model, self._trainer.datamodule
        moves_batches = any(is_overridden(hook, owner) for hook in TRANSFER_HOOKS for owner in owners)
        self._data = None if moves_batches else DeviceData(self._model.device)
        self._replay: Replay | None = None
        self._last_optimizer: Optimizer | None = None

    def train(self, client: Client) -> None:
        self._recorder.reset_metrics()
        if self.step.sources:
            with hooks_that_only_read(self._resident, client):
                self.run_round(BatchlessClient(self._resident, self.step, client, self.edit_gradients))
            return
        edit = self.edit_gradients if self.step.editors else None
        self.run_round(SingleClient(self._resident, self.step, client, self.loader(client), edit))

    def loader(self, client: Client) -> Any:
        return self.loader_at(client.id)

    def loader_at(self, site_id: int) -> Any:
        if site_id not in self._loaders:
            self._loaders[site_id] = fast_loader(self._resident.sites[site_id].train, self._data)
        return self._loaders[site_id]

    def run_round(self, trainee: Trainee) -> None:
        client = trainee.clients[0]
        kept, self.step.reached = client.state.get(_OPTIMIZER), False
        optimizer = self._run_epochs(self.step, trainee, *local_work(client), kept)
        if client.steps and not (self.step.reached and trainee.moved()):
            stall = find_stall(trainee.parameters(), optimizer, self.step.reached, client.round == 1)
            for each in trainee.clients if stall else ():
                each.reply[STALLED] = stall
        for parameter in trainee.parameters():
            parameter.grad = None
        if self._plan.keep_optimizer_state:
            client.state[_OPTIMIZER] = _flatten_optimizer(optimizer)

    def edit_gradients(self, client: Client, replay: Replay | None) -> None:
        self._replay = replay
        try:
            for callback in self.step.editors:
                callback.on_gradients(client)
        finally:
            self._replay = None
        for name in client.frozen:
            if not (parameter := self._resident.parameters[name]).requires_grad:
                parameter.grad = None

    def score(self, client: Client) -> None:
        """Run the site's validation or test batches."""
        model, recorder, validating = self._model, self._recorder, client.exchange == VALIDATE
        stage, loader = ("validation", client.site.validate) if validating else ("test", client.site.test)
        self._enter(client, client.phase.local_epochs, 0)
        self._trainer.validating, self._trainer.testing = validating, not validating
        recorder.reset_metrics()
        step, samples, recorder.weight = step_of(model, f"{stage}_step"), 0, 1

        def call(hook: str, *arguments: Any) -> Any:
            return getattr(model, hook.format(stage))(*arguments)

        call("on_{}_model_eval")
        with torch.no_grad():
            call("on_{}_start")
            call("on_{}_epoch_start")
            for index, batch in enumerate(loader or ()):
                batch = self._resident.to_device(batch)
                recorder.weight = batch_length(batch)
                samples += recorder.weight
                call("on_{}_batch_start", batch, index)
                with self._fabric.autocast():
                    outputs = step(batch, index)
                call("on_{}_batch_end", outputs, batch, index)
            recorder.weight = samples
            call("on_{}_epoch_end")
            call("on_{}_end")

    @torch.no_grad()
    def observe(self, client: Client) -> Tensors:
        model: Any = self._model.eval()
        with self._fabric.autocast():
            parts = [from_wire(model.observe(self._resident.to_device(batch))) for batch in client.site.test or ()]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}

    # What Client hands on

    def autocast(self) -> AbstractContextManager:
        return self._fabric.autocast()

    def log(self, name: str, value: Tensor | float) -> None:
        self._recorder.log(name, value)

    def secret_generator(self, client: Client) -> torch.Generator:
        return generator_from(partial(self.entropy, client))

    def recompute_gradients(self, client: Client, weights: Mapping[str, Tensor]) -> Tensors:
        if self._replay is None:
            raise FedCVError("client.recompute_gradients repeats a step's pass, so it belongs in on_gradients.")
        return recompute_gradients(self._resident, self.step, client, self._replay, weights)

    def clipped_gradients(self, client: Client, rows: list[int], limit: float) -> Tensors:
        if rows and isinstance(client.site.train, DataLoader) and (sums := self.stacked_samples(client, rows, limit)):
            return sums
        return clipped_gradients(self._resident, self.step, client, rows, limit)

    def train_copy(
        self,
        client: Client,
        weights: Mapping[str, Tensor],
        epochs: int | None,
        edit: GradientEdit | None,
        lr_scale: float | None,
    ) -> Tensors:
        resident = self._resident
        require_positive("client.train_copy", epochs=epochs, lr_scale=lr_scale)
        require(client.site.train is not None, f"client.train_copy: {client.site.name} has no training data.")

        def edit_copy(*_: object) -> None:
            gradients = dense_gradients(resident.parameters)
            assert edit is not None
            edit({name: resident.parameters[name] for name in gradients}, gradients)

        with without_trace(resident, client, weights):
            exchange = TEST if client.exchange in SCORING else client.exchange  # so both score one and the same copy
            reseed(self._plan.seed, client.round, exchange, client.id, "copy", device=self._model.device)
            resident.reset_modes()
            twin = replace(client, steps=0)
            trainee = SingleClient(resident, self._bare_step, twin, self.loader(client), edit and edit_copy)
            work = local_work(client) if epochs is None else (epochs, 0)
            self._run_epochs(self._bare_step, trainee, *work, None, lr_scale)
            return to_wire(resident.tensors(), None)

    def _run_epochs(
        self, step: Step, trainee: Trainee, epochs: int, steps: int, kept: Tensors | None, lr_scale: float | None = None
    ) -> Optimizer:
        """Train for so many steps, or else epochs, with a new optimiser that starts from the ``kept`` state."""
        model, trainer, plan, client = self._model, self._trainer, self._plan, trainee.clients[0]
        length = len(trainee.loader)
        steps_an_epoch = math.ceil(length / plan.accumulate_grad_batches)
        steps = steps or epochs * steps_an_epoch
        self._enter(client, epochs := math.ceil(steps / steps_an_epoch), steps)
        if lr_scale is not None:  # a module's own scheduler starts again too
            plan = replace(plan, lr_schedule="constant", warmup_rounds=0, lr_scale=plan.lr_scale * lr_scale)
            trainer.current_epoch = trainer.global_step = 0
        trainer.training, trainer.num_training_batches = True, length
        self._recorder.weight = client.site.samples
        optimizer = trainee.configure(partial(self._optimizer, kept))

        def schedule(ends_epoch: bool) -> None:
            for config in trainer.lr_scheduler_configs:
                if config.interval == "step" or ends_epoch:
                    config.scheduler.step()  # type: ignore[call-arg]

        model.on_train_start()
        for _ in range(epochs):
            model.on_train_epoch_start()
            batches = enumerate(trainee.loader)
            while client.steps < steps and (window := list(islice(batches, plan.accumulate_grad_batches))):
                # The plan's schedule holds only within the step, so that a module's hooks may change the rate beneath.
                rates = [(group, group["lr"]) for group in optimizer.param_groups] if plan.scales_rate else []
                for group, rate in rates:
                    group["lr"] = rate * plan.lr_factor(client.round, client.steps, steps)
                step.run(trainee, optimizer, window, partial(schedule, window[-1][0] == length - 1))
                for group, rate in rates:
                    group["lr"] = rate
            for each in trainee.clients:
                each.outputs, each.batch = {}, None
            self._recorder.weight = client.site.samples
            model.on_train_epoch_end()
            trainer.current_epoch += 1
        model.on_train_end()
        trainer.optimizers, trainer.lr_scheduler_configs = [], []
        return optimizer

    def _enter(self, client: Client, epochs: int, steps: int) -> None:
        trainer = self._trainer
        trainer.round, (trainer.phase, rounds_before) = client.round, self._plan.locate(client.round)
        trainer.current_epoch, trainer.max_epochs = rounds_before * epochs, trainer.phase.rounds * epochs
        trainer.global_step, trainer.estimated_stepping_batches = rounds_before * steps, trainer.phase.rounds * steps
        trainer.training = trainer.validating = trainer.testing = False

    def _optimizer(self, kept: Tensors | None) -> Optimizer:
        """A new optimiser, with the module's scheduler wound forward to this round."""
        trainer = self._trainer
        optimizer, scheduler, interval = read_optimizers(self._model.configure_optimizers())
        if not set(map(id, optimised(optimizer))) <= set(map(id, self._resident.parameters.values())):
            advice = "it could be neither sent nor averaged; register it, with nn.Parameter, nn.ModuleList or the like"
            refuse("Optimising a tensor that is not one of the module's parameters", advice)
        if optimizer is self._last_optimizer:  # the module keeps one, and it has another client's state
            if scheduler is not None:
                refuse("A scheduler that outlives a round", "create it and the optimiser in configure_optimizers")
            optimizer.state.clear()
        self._last_optimizer, trainer.optimizers, trainer.lr_scheduler_configs = optimizer, [optimizer], []
        if kept:
            _restore_optimizer(optimizer, kept)
        if scheduler is not None:
            if self._plan.scales_rate:
                refuse("A module's scheduler beside trainer.lr_schedule, lr_scale or warmup_rounds", "keep one of them")
            trainer.lr_scheduler_configs = [LRSchedulerConfig(scheduler, interval=interval)]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(trainer.global_step if interval == "step" else trainer.current_epoch):
                    scheduler.step()
        return optimizer


def local_work(client: Client) -> tuple[int, int]:
    """Epochs, and steps or 0: the phase's, or those that the server has set for this client."""
    work = {unit: int(count) for unit, count in client.received.get(LOCAL_WORK, {}).items()}
    work = work or {"epochs": client.phase.local_epochs, "steps": client.phase.local_steps or 0}
    return work.get("epochs", 1), work.get("steps", 0)


def _flatten_optimizer(optimizer: Optimizer) -> Tensors:
    return {
        f"{index}/{key}": torch.as_tensor(value)
        for index, state in optimizer.state_dict()["state"].items()
        for key, value in state.items()
        if value is not None
    }


def _restore_optimizer(optimizer: Optimizer, flat: Tensors) -> None:
    state: dict[int, Tensors] = {}
    for name, tensor in flat.items():
        index, key = name.split("/", 1)
        state.setdefault(int(index), {})[key] = tensor.cpu() if key == "step" else tensor
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
