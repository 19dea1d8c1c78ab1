"""Pulling one person's pictures together across cameras, when each camera has a classifier of its own."""

from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.cv_align import CVAlign
from fedcv import Client, Server
from fedcv.errors import require_positive


class LinkIdentities(CVAlign):
    """CV-Align for short rounds. Clients add up their embeddings over several rounds before the server asks for them.

    So most people have enough pictures behind their mean to pass a minimum count. With data.identities local, no
    label means anything on another camera, and it does nothing.

    Args:
        every: Rounds between two queries.
        momentum: The share of a person's prototype that stays at a query.
        temperature: Divides the cosines before the softmax.
    """

    single_replies = ()
    any_device = True

    def __init__(self, every: int = 4, momentum: float = 0.3, temperature: float = 0.07) -> None:
        super().__init__(momentum, temperature)
        require_positive("LinkIdentities", every=every)
        self.every = every

    def setup(self, model: LightningModule) -> None:
        super().setup(model)
        self._linked = getattr(model, "description", {}).get("identities") != "local"

    def on_round_start(self, server: Server) -> None:
        if self._linked:
            super().on_round_start(server)

    def on_train_start(self, client: Client) -> None:
        if self._linked:
            super().on_train_start(client)
            client.scratch["class_statistics"] |= client.state["cv_align"]

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        return super().loss_terms(client, batch) if self._linked else {}

    def on_train_end(self, client: Client) -> None:
        if self._linked:
            super().on_train_end(client)

    def on_round_end(self, server: Server) -> None:
        if self._linked and server.phase.train and server.round % self.every == 0:
            super().on_round_end(server)
