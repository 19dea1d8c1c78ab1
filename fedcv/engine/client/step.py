"""The one local step. It trains a single client, or many whose tensors are stacked."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any, Protocol

from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from fedcv.engine.callback import Callback, having
from fedcv.engine.client.interface import Client
from fedcv.engine.client.lightning_api import step_of
from fedcv.engine.plan import Plan
from fedcv.engine.scores import Recorder
from fedcv.errors import FedCVError, refuse, require

Window = list[tuple[int, Any]]
"""The numbered batches of one optimiser step."""


class Trainee(Protocol):
    """Whom the step trains.

    Attributes:
        clients: None takes more steps than the first, which may stand for all.
        loader: The batches of an epoch.
    """

    clients: list[Client]
    loader: Any

    def configure(self, make: Callable[[], Optimizer]) -> Optimizer:
        """The optimiser from ``make``, pointed at the tensors that train."""

    def begin(self, window: Window) -> Window:
        """Start a step, and return its batches as ``backward`` takes them."""

    def backward(self, batch: Any, index: int, zero_gradients: Callable[[], None]) -> Tensor | None:
        """Add the gradient of ``Step.loss`` on one of those, weighted by its share of the step's samples.

        Returns the loss, or None if the module has skipped the batch.
        """

    def edit_gradients(self, limit: float | None, between: Callable[[], None]) -> None:
        """Call the callbacks' ``on_gradients``, then ``between``, and then clip each client's norm."""

    def update(self, step: Callable[[], None]) -> None:
        """Call the optimiser's ``step``, and count it."""

    def parameters(self) -> list[Tensor]:
        """The tensors that get gradients."""

    def moved(self) -> bool:
        """Whether any parameter has left its starting value."""


class Step:
    """Lightning's hooks in Lightning's order, with the callbacks' between them.

    Attributes:
        reached: Whether a loss has given any parameter a gradient since this was last cleared.
    """

    def __init__(
        self, fabric: Fabric, model: LightningModule, recorder: Recorder, callbacks: list[Callback], plan: Plan
    ) -> None:
        self._fabric, self._model, self._recorder, self._plan = fabric, model, recorder, plan
        self.reached, self.autocast = False, fabric.autocast
        self._training_step = step_of(model, "training_step")
        self.adders, self.editors = having("loss_terms", callbacks), having("on_gradients", callbacks)
        self.sources = having("step_gradients", callbacks)
        self._loss_weights: Mapping[str, float] = getattr(model, "loss_weights", {})

    def run(self, trainee: Trainee, optimizer: Optimizer, window: Window, after_update: Callable[[], None]) -> None:
        """One optimiser step on the mean gradient of the samples in ``window``, whose batches may be unequal."""
        model, latest = self._model, None

        def zero_gradients() -> None:
            if index == window[0][0]:
                model.on_before_zero_grad(optimizer)
                for parameter in trainee.parameters():
                    parameter.grad = None

        for index, batch in trainee.begin(window):
            if model.on_train_batch_start(batch, index) == -1:
                refuse("Ending an epoch from on_train_batch_start", "use trainer.local_steps")
            if (loss := trainee.backward(batch, index, zero_gradients)) is not None:
                latest = loss
            if index == window[-1][0]:
                self._update(trainee, optimizer, latest)
                after_update()
            model.on_train_batch_end(trainee.clients[0].outputs, batch, index)

    def loss(
        self, client: Client, batch: Any, index: int, before_terms: Callable[[], None] = lambda: None
    ) -> Tensor | None:
        """One client's loss on one batch: the module's, and the callbacks' terms."""
        client.batch = batch
        with self.autocast():
            try:
                outputs = self._training_step(batch, index)
            except ValueError as error:
                if str(error).startswith("Expected more than 1 value per channel"):
                    message = f"{client.site.name} has a batch of one sample, which BatchNorm cannot train on."
                    raise FedCVError(message) from error
                raise
            before_terms()
            if outputs is None:  # Lightning's way to skip a batch
                client.outputs = {}
                return None
            client.outputs = dict(outputs) if isinstance(outputs, Mapping) else {"loss": outputs}
            require("loss" in client.outputs, "training_step must return the loss, or a dict with the key 'loss'.")
            loss = client.outputs["loss"]
            for callback in self.adders:
                for name, term in callback.loss_terms(client, batch).items():
                    self._recorder.log(f"loss/{name}", term)
                    loss = loss + self._loss_weights.get(name, 1.0) * term
        require(isinstance(loss, Tensor), "The loss that training_step returns must be a tensor.")
        self._recorder.log("loss", loss)
        return loss

    def backward(self, loss: Tensor) -> None:
        require(
            loss.requires_grad,
            "The loss depends on no trainable weight. Either all that it uses is frozen, or it was detached.",
        )
        self._fabric.backward(loss)

    def _update(self, trainee: Trainee, optimizer: Optimizer, loss: Tensor | None) -> None:
        """A step whose batches were all skipped counts for the module, as in Lightning, but not for callbacks."""
        if loss is None:
            self._model.on_before_optimizer_step(optimizer)
        else:
            self.reached = self.reached or any(parameter.grad is not None for parameter in trainee.parameters())
            limit = self._plan.gradient_clip_val
            trainee.edit_gradients(limit, lambda: self._model.on_before_optimizer_step(optimizer))
        if isinstance(optimizer, SparseAdam):  # a callback may have been given dense gradients
            for parameter in optimised(optimizer):
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_sparse(1)
        step = partial(optimizer.step, **{"closure": _closure(optimizer, loss)} if _takes_closure(optimizer) else {})
        step() if loss is None else trainee.update(step)
        self._model.trainer.global_step += 1  # type: ignore[misc]


def optimised(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _takes_closure(optimizer: Optimizer) -> bool:
    return not optimizer.__module__.startswith("torch.optim") and "closure" in signature(optimizer.step).parameters


def _closure(optimizer: Optimizer, loss: Tensor | None) -> Callable[[], Any]:
    """An optimiser may insist on a closure. This one serves if it asks for the gradient that there is, once."""

    def state() -> list[Any]:
        return [(parameter._version, id(parameter.grad)) for parameter in optimised(optimizer)]

    expected = [state()]

    def closure() -> Tensor | None:
        if not expected or expected.pop() != state():
            feature = f"{type(optimizer).__name__}, an optimiser that evaluates the loss again,"
            refuse(feature, "use client.recompute_gradients in a callback")
        return loss

    return closure
