"""FedSAM (Qu et al., ICML 2022)."""

import torch

from fedcv import Callback, Client, Server, Stage
from fedcv.errors import require_non_negative


class FedSAM(Callback):
    """A client steps with the gradient taken at w + ρ g / ‖g‖, on the same batch and with the same dropout.

    The norm is over all tensors that the client uploads this round. Any others keep their gradient g.

    Args:
        rho: ρ. With 0 this is FedAvg.
    """

    single_replies = ()
    order = Stage.GRADIENT

    def __init__(self, rho: float = 0.05) -> None:
        require_non_negative("FedSAM", rho=rho)
        self.rho = rho

    def relative_work(self, server: Server, client_id: int) -> float:
        return 2.0 if self.rho else 1.0

    def on_gradients(self, client: Client) -> None:
        if not (self.rho and (gradients := client.gradients())):
            return
        scale = self.rho / torch.stack([gradient.norm() for gradient in gradients.values()]).norm().clamp(min=1e-12)
        uphill = client.recompute_gradients({n: client.parameters[n] + scale * g for n, g in gradients.items()})
        for name, gradient in gradients.items():
            gradient.copy_(uphill[name])
