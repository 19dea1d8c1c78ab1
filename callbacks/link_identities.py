"""Pulling one person's pictures together across cameras, when each camera has a classifier of its own."""

from torch import Tensor

from callbacks.cv_align import CVAlign
from fedcv import Client, Server
from fedcv.errors import require_positive


class LinkIdentities(CVAlign):
    """CV-Align for short rounds. Clients add up their embeddings over several rounds before the server asks for them.

    So most people have enough pictures behind their mean to pass a minimum count.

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

    def on_round_end(self, server: Server) -> None:
        if server.phase.train and server.round % self.every == 0:
            super().on_round_end(server)

    def _statistics_so_far(self, client: Client) -> dict[str, Tensor]:
        return super()._statistics_so_far(client) | client.state["cv_align"]
