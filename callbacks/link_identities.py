"""Pulling one person's pictures together across cameras, when each camera has a classifier of its own."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F

from callbacks.cv_align import CVAlign
from fedcv import Client, Server
from fedcv.errors import require, require_positive
from fedcv.video.matching import match_people


class LinkIdentities(CVAlign):
    """CV-Align for short rounds. Clients add up their embeddings over several rounds before the server asks for them.

    So most people have enough pictures behind their mean to pass a minimum count.

    With data.identities local, each mean is that of one person on one camera, under a number. The server matches those
    that are each other's nearest across cameras, anew at each query, and a person's prototype is the mean of their
    matches. Only the people of a client's own camera are in its softmax, since a match may have been missed.

    Args:
        every: Rounds between two queries. With local identities, whose pictures are fewer, it is twice as many.
        momentum: The share of a person's mean that stays at a query.
        temperature: Divides the cosines before the softmax.
        match_from: With local identities, the share of the rounds that pass before people are matched. With 1 they
            never are, which suits cameras that have no one in common.
    """

    saved = (*CVAlign.saved, "groups")
    single_replies = ()
    any_device = True

    def __init__(
        self, every: int = 4, momentum: float = 0.3, temperature: float = 0.07, match_from: float = 0.2
    ) -> None:
        super().__init__(momentum, temperature)
        require_positive("LinkIdentities", every=every)
        require(0 <= match_from <= 1, f"LinkIdentities: match_from must be from 0 to 1, not {match_from}.")
        self.every, self.match_from = every, match_from

    def setup(self, model: LightningModule) -> None:
        super().setup(model)
        self.groups = torch.arange(len(self.known), device=self.known.device)

    def on_round_start(self, server: Server) -> None:
        if not (server.phase.train and self._acts(server)):
            return
        prototypes = self.prototypes
        if self._local:
            prototypes = torch.zeros_like(prototypes).index_add_(0, self.groups, F.normalize(prototypes))[self.groups]
        server.send("prototypes", {"values": prototypes, "known": self.known})

    def on_round_end(self, server: Server) -> None:
        if server.phase.train and self._acts(server) and server.round % (self.every * (1 + self._local)) == 0:
            super().on_round_end(server)
            if self._local:
                model: Any = server.model
                self.groups = match_people(self.prototypes, model.classes, self.known)

    def _acts(self, side: Client | Server) -> bool:
        return not self._local or side.round > self.match_from * side.plan.rounds

    def _in_softmax(self, client: Client) -> Tensor:
        model: Any = client.model
        return super()._in_softmax(client) & model.identities.any(1) if self._local else super()._in_softmax(client)

    def _statistics_so_far(self, client: Client) -> dict[str, Tensor]:
        return super()._statistics_so_far(client) | client.state["cv_align"]
