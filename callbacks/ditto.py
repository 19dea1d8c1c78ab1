"""Ditto (Li et al., ICML 2021)."""

from fedcv import Callback, Client, Server, Tensors
from fedcv.errors import require, require_non_negative, require_positive


class Ditto(Callback):
    """Beside FedAvg, each client trains a personal model v with the gradient g + λ (v − x). It never travels.

    x is the global model that the client got this round, and v starts as the first such. The client is scored with v.

    Args:
        pull: λ. With 0 a client trains alone, and a large one holds v at x.
        epochs: The personal model's passes over the data in a round. By default it has the round's local work.
    """

    variants = ("global",)
    single_replies = ()
    any_device = True

    def __init__(self, pull: float = 0.1, epochs: int | None = None) -> None:
        require_non_negative("Ditto", pull=pull)
        require_positive("Ditto", epochs=epochs)
        self.pull, self.epochs = pull, epochs

    def on_round_start(self, server: Server) -> None:
        require(server.plan.trains, "Ditto needs a network to train, and this run solves for its model.")

    def relative_work(self, server: Server, client_id: int) -> float:
        return 1 + (self.epochs or server.phase.local_epochs) / server.phase.local_epochs

    def on_train_end(self, client: Client) -> None:
        def pull(parameters: Tensors, gradients: Tensors) -> None:
            for name in gradients.keys() & client.global_weights.keys():
                gradients[name].add_(parameters[name] - client.global_weights[name], alpha=self.pull)

        client.personal = client.train_copy(client.personal or client.global_weights, self.epochs, pull)
