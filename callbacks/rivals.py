"""The simplest baselines for a federated method: training alone, and fine-tuning the global model."""

from typing import Any

import torch
from lightning.pytorch import LightningModule

from fedcv import Aggregator, Callback, Client, Codec, Server, Stage, Summation, model_tensors
from fedcv.errors import require, require_non_negative, require_positive


class TrainAlone(Callback):
    """Each client trains a model of its own, with the run's rounds and schedule. No weight travels.

    There is no global model, so sites that do not train are not scored.
    """

    single_replies = ()
    any_device = True
    order = Stage.LOCAL_TENSORS

    def conflict(self, other: Callback) -> str | None:
        steps = type(other).on_server_update is not Callback.on_server_update
        keeps = other.saved and other.order > self.order  # a server half with state, other than for local layers
        shares = steps or keeps or isinstance(other, Aggregator | Codec | Summation)
        return "nothing is shared, so it would have nothing to act on" if shares else None

    def on_round_start(self, server: Server) -> None:
        require(server.plan.trains, "TrainAlone needs a network to train, and this run solves for its model.")
        server.withhold(server.weights, always=True)

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        summary["remarks"]["alone"] = "clients that train alone have no global model, so other sites are not scored"


class Rivals(Callback):
    """Beside any method, also scores the clients with other models after the last round. It changes no training.

    ``global/`` is the global model, ``finetuned/`` that model after training at the client, and ``alone/`` a model
    that the client has trained by itself, in the same rounds and with the same local work.

    Args:
        alone: Whether to train those, which doubles the clients' work.
        finetune_epochs: The passes over a client's data in fine-tuning. With 0 there is none.
        finetune_lr_scale: Its learning rate, as a multiple of the one that the run starts with.
    """

    fixed = ("alone",)
    single_replies = ()
    any_device = True

    def __init__(self, alone: bool = True, finetune_epochs: int = 1, finetune_lr_scale: float = 0.1) -> None:
        require_non_negative("Rivals", finetune_epochs=finetune_epochs)
        require_positive("Rivals", finetune_lr_scale=finetune_lr_scale)
        self.alone, self.finetune_epochs, self.finetune_lr_scale = alone, finetune_epochs, finetune_lr_scale
        self.variants = ("global", *["finetuned"] * bool(finetune_epochs), *["alone"] * alone)

    def idle_hooks(self) -> tuple[str, ...]:
        return () if self.alone else ("on_train_end",)

    def setup(self, model: LightningModule) -> None:
        self.first = {name: tensor.detach().clone() for name, tensor in model_tensors(model).items() if self.alone}

    def on_round_start(self, server: Server) -> None:
        trains = server.plan.trains or self.variants == ("global",)
        require(trains, "Rivals needs a network to train, and this run solves for its model.")

    def on_train_end(self, client: Client) -> None:
        if self.alone:
            # A buffer that never travels is the client's own already, as a camera's calibration is.
            own = dict(client.model.named_buffers()).keys() - client.global_weights.keys()
            first = {name: tensor for name, tensor in self.first.items() if name not in own}
            client.state["alone"] = client.train_copy(client.state["alone"] or first, None)

    def on_score_start(self, client: Client) -> None:
        if client.variant not in ("alone", "finetuned"):
            return
        if client.variant == "alone":
            weights = client.read_state("alone") or self.first
        else:
            weights = client.train_copy(epochs=self.finetune_epochs, lr_scale=self.finetune_lr_scale)
        with torch.no_grad():
            for name, tensor in model_tensors(client.model).items():
                tensor.copy_(weights.get(name, tensor))
