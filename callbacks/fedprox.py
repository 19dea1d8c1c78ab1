"""FedProx (Li et al., MLSys 2020)."""

from fedcv import Callback, Client
from fedcv.errors import require_non_negative


class FedProx(Callback):
    """Keeps local training near the global model x, by adding μ (w − x) to the gradient.

    That is the gradient of (μ / 2) ‖w − x‖². Tensors that the client does not upload this round are left free.

    Args:
        mu: The strength of the pull.
    """

    single_replies = ()

    def __init__(self, mu: float = 0.01) -> None:
        require_non_negative("FedProx", mu=mu)
        self.mu = mu

    def covered(self, unit: str) -> tuple[str, ...]:
        return ()

    def on_gradients(self, client: Client) -> None:
        for name, gradient in client.gradients().items():
            gradient.add_(client.parameters[name] - client.global_weights[name], alpha=self.mu)
