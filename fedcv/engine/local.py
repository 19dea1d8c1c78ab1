"""The loops that run at a site: training for one round, and scoring."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedcv.engine.callback import Callback
from fedcv.engine.client import Client
from fedcv.engine.lightning_api import LocalTrainer, batch_length, batch_mover, read_optimizers, refuse
from fedcv.engine.loaders import quickened
from fedcv.engine.message import VALIDATE, Tensors, from_wire
from fedcv.engine.plan import Plan
from fedcv.engine.scores import Recorder
from fedcv.errors import require

_OPTIMIZER = "_optimizer"

Window = list[tuple[int, Any]]


class LocalLoop:
    """Runs a LightningModule's steps and hooks in Lightning's order, with the callbacks' client hooks between."""

    def __init__(
        self,
        fabric: Fabric,
        model: LightningModule,
        data: LightningDataModule | None,
        callbacks: list[Callback],
        plan: Plan,
    ) -> None:
        self._fabric, self._model, self._callbacks, self._plan = fabric, model, callbacks, plan
        self.to_device = batch_mover(model, data)
        self.recorder = Recorder(model)
        self._loaders: dict[int, Any] = {}
        self._parameters = list(model.parameters())
        self.trainer = LocalTrainer(model, data, plan)
        self._loss_weights: Mapping[str, float] = getattr(model, "loss_weights", {})
        model.trainer = self.trainer  # type: ignore[assignment]
        model.log = self.recorder.log  # type: ignore[method-assign]

    def train(self, client: Client) -> Tensors:
        """Train for one round, and return what was logged."""
        self.run_epochs(client, self.loader(client), partial(self._step, client))
        return self.recorder.tensors()

    def loader(self, client: Client) -> Any:
        if client.id not in self._loaders:
            self._loaders[client.id] = quickened(client.site.train)
        return self._loaders[client.id]

    def run_epochs(self, client: Client, loader: Any, step: Callable[[Optimizer, Window], None]) -> None:
        """A round's schedule. ``step`` trains on the numbered batches of one optimiser step."""
        model, trainer = self._model, self.trainer
        steps_an_epoch = math.ceil(len(loader) / self._plan.accumulate_grad_batches)
        steps = client.phase.local_steps or client.phase.local_epochs * steps_an_epoch
        epochs = math.ceil(steps / steps_an_epoch)
        self._enter(client, epochs, steps)
        trainer.training, trainer.num_training_batches = True, len(loader)
        self.recorder.reset(client.site.samples)
        optimizer, scheduler, interval = self._optimizer(client)
        base_rates = [group["lr"] for group in optimizer.param_groups]

        model.on_train_start()
        for _ in range(epochs):
            model.on_train_epoch_start()
            batches = enumerate(loader)
            while client.steps < steps and (window := list(islice(batches, self._plan.accumulate_grad_batches))):
                if scheduler is None:
                    factor = self._plan.lr_factor(client.round, client.steps, steps)
                    for group, rate in zip(optimizer.param_groups, base_rates, strict=True):
                        group["lr"] = rate * factor
                step(optimizer, window)
                if scheduler is not None and interval == "step":
                    scheduler.step()
            self.recorder.weight = client.site.samples
            model.on_train_epoch_end()
            if scheduler is not None and interval == "epoch":
                scheduler.step()
            trainer.current_epoch += 1
        model.on_train_end()

        self._clear_gradients()
        trainer.optimizers = []
        if self._plan.keep_optimizer_state:
            client.state[_OPTIMIZER] = _flatten_optimizer(optimizer)

    def score(self, client: Client) -> Tensors:
        """Run the site's validation or test batches, and return what was logged."""
        model, validating = self._model, client.exchange == VALIDATE
        stage, loader = ("validation", client.site.validate) if validating else ("test", client.site.test)
        self._enter(client, client.phase.local_epochs, 0)
        self.trainer.validating, self.trainer.testing = validating, not validating
        self.recorder.reset(1)
        samples = 0

        def call(hook: str, *arguments: Any) -> Any:
            return getattr(model, hook.format(stage))(*arguments)

        call("on_{}_model_eval")
        with torch.no_grad():
            call("on_{}_start")
            call("on_{}_epoch_start")
            for index, batch in enumerate(loader or ()):
                batch = self.to_device(batch)
                self.recorder.weight = batch_length(batch)
                samples += self.recorder.weight
                call("on_{}_batch_start", batch, index)
                with self._fabric.autocast():
                    outputs = call("{}_step", batch, index)
                call("on_{}_batch_end", outputs, batch, index)
            self.recorder.weight = samples
            call("on_{}_epoch_end")
            call("on_{}_end")
        return self.recorder.tensors()

    @torch.no_grad()
    def observe(self, client: Client) -> Tensors:
        model: Any = self._model.eval()
        with self._fabric.autocast():
            parts = [from_wire(model.observe(self.to_device(batch))) for batch in client.site.test or ()]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts else {}

    def _enter(self, client: Client, epochs: int, steps: int) -> None:
        trainer = self.trainer
        trainer.round, (trainer.phase, rounds_before) = client.round, self._plan.locate(client.round)
        trainer.current_epoch, trainer.max_epochs = rounds_before * epochs, trainer.phase.rounds * epochs
        trainer.global_step, trainer.estimated_stepping_batches = rounds_before * steps, trainer.phase.rounds * steps
        trainer.training = trainer.validating = trainer.testing = False

    def _optimizer(self, client: Client) -> tuple[Optimizer, LRScheduler | None, str]:
        """A new optimiser, with the module's scheduler wound forward to this round."""
        optimizer, scheduler, interval = read_optimizers(self._model.configure_optimizers())
        self.trainer.optimizers = [optimizer]
        if kept := client.state.get(_OPTIMIZER):
            _restore_optimizer(optimizer, kept)
        if scheduler is not None:
            if self._plan.lr_schedule != "constant" or self._plan.warmup_rounds or self._plan.lr_scale != 1:
                refuse("A module's scheduler beside trainer.lr_schedule, lr_scale or warmup_rounds", "keep one of them")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(self.trainer.global_step if interval == "step" else self.trainer.current_epoch):
                    scheduler.step()
        return optimizer, scheduler, interval

    def _step(self, client: Client, optimizer: Optimizer, window: Window) -> None:
        """One optimiser step on the mean gradient of the samples in ``window``, whose batches may be unequal."""
        model = self._model
        sizes = [batch_length(batch) for _, batch in window]
        model.on_before_zero_grad(optimizer)
        self._clear_gradients()
        has_gradients = False
        for (index, batch), size in zip(window, sizes, strict=True):
            batch, self.recorder.weight = self.to_device(batch), size
            if model.on_train_batch_start(batch, index) == -1:
                refuse("Ending an epoch from on_train_batch_start", "use trainer.local_steps")
            if (loss := self.loss(client, batch, index)) is not None:
                loss = loss * (size / sum(sizes))
                model.on_before_backward(loss)
                self._fabric.backward(loss)
                model.on_after_backward()
                has_gradients = True
            if index == window[-1][0] and has_gradients:
                self._apply_gradients(client, optimizer)
            model.on_train_batch_end(client.outputs, batch, index)
        client.outputs = {}

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def loss(self, client: Client, batch: Any, index: int) -> Tensor | None:
        with self._fabric.autocast():
            try:
                outputs = self._model.training_step(batch, index)
            except ValueError as error:
                lone = str(error).startswith("Expected more than 1 value per channel")
                require(not lone, f"{client.site.name} has a batch of one sample, which BatchNorm cannot train on.")
                raise
            if outputs is None:  # Lightning's way to skip a batch
                client.outputs = {}
                return None
            client.outputs = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
            require("loss" in client.outputs, "training_step must return the loss, or a dict with the key 'loss'.")
            loss = client.outputs["loss"]
            for callback in self._callbacks:
                for name, term in callback.loss_terms(client, batch).items():
                    self.recorder.log(f"loss/{name}", term)
                    loss = loss + self._loss_weights.get(name, 1.0) * term
        self.recorder.log("loss", loss)
        return loss

    def _apply_gradients(self, client: Client, optimizer: Optimizer) -> None:
        with torch.no_grad():
            for callback in self._callbacks:
                callback.on_gradients(client)
        self._model.on_before_optimizer_step(optimizer)
        if self._plan.gradient_clip_val is not None:
            torch.nn.utils.clip_grad_norm_(_parameters(optimizer), self._plan.gradient_clip_val)
        optimizer.step()
        client.steps += 1
        self.trainer.global_step += 1


def _parameters(optimizer: Optimizer) -> Iterable[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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
