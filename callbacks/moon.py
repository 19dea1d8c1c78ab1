"""MOON, model-contrastive federated learning (Li, He and Song, CVPR 2021)."""

from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Callback, Client, Server, Tensors, losses, model_tensors, require_embedding
from fedcv.errors import require_non_negative, require_positive


class MOON(Callback):
    """Draws embeddings towards the global model's, and away from those of the client's previous model.

    The term is μ × cross-entropy over [cos(z, z_global), cos(z, z_previous)] / T. Both references are frozen and in
    eval mode. In a client's first round they are the same model, so the term is μ log 2 and has no gradient.
    Each client keeps its previous model; nothing extra travels. z is the module's embedding, with no projection head.

    Args:
        mu: The term's weight.
        temperature: Divides the cosines.
    """

    terms = ("moon",)
    single_replies = ()

    def __init__(self, mu: float = 1.0, temperature: float = 0.5) -> None:
        require_non_negative("MOON", mu=mu)
        require_positive("MOON", temperature=temperature)
        self.mu, self.temperature = mu, temperature

    def covered(self, unit: str) -> tuple[str, ...]:
        return ()

    def setup(self, model: LightningModule) -> None:
        require_embedding(model, "MOON")

    def relative_work(self, server: Server, client_id: int) -> float:
        return 5 / 3  # two more forward passes

    def on_train_start(self, client: Client) -> None:
        client.scratch["global_model"] = _snapshot(client) | client.global_weights

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        own, _ = client.embed(batch)
        shared, _ = client.embed(batch, client.scratch["global_model"])
        previous = client.embed(batch, client.state["previous_model"])[0] if client.state["previous_model"] else shared
        return {"moon": self.mu * losses.model_contrast(own, shared, previous, self.temperature)}

    def on_train_end(self, client: Client) -> None:
        client.state["previous_model"] = _snapshot(client)


def _snapshot(client: Client) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in model_tensors(client.model).items()}
