"""Running a central method that trains no network."""

from typing import Any

from lightning.pytorch import LightningModule

from fedcv import Callback, Client, Server
from fedcv.errors import require


class Solve(Callback):
    """In round 1, calls the module's ``solve()`` on the pooled data. What that returns by name becomes the model."""

    provides = ("a call of solve",)
    single_replies = ()
    any_device = True

    def setup(self, model: LightningModule) -> None:
        require(
            hasattr(model, "solve"), f"Solve needs a module with a method solve, and {type(model).__name__} has none."
        )

    def on_round_start(self, server: Server) -> None:
        require(
            server.plan.pooled and not server.plan.trains, "Solve needs trainer.pooled, and a phase with train: false."
        )
        if server.round == 1:
            answered = list(server.exchange("solve", {"solution": server.weights}, with_weights=True))
            require(answered, "The solution is not finite.")
            server.put(server.sum("solution"))

    def on_request(self, client: Client) -> None:
        if client.exchange == "solve":
            model: Any = client.model
            client.send("solution", client.start_weights | model.solve(), exact=True)
