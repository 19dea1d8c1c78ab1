"""FedDyn, dynamic regularisation (Acar et al., ICLR 2021)."""

import torch
from lightning.pytorch import LightningModule

from callbacks.fedopt import ServerOptimizer
from callbacks.scaffold import Scaffold
from callbacks.sla import SLA
from fedcv import Aggregator, Callback, Client, Server, Tensors
from fedcv.errors import require_positive


class FedDyn(Aggregator):
    """Bends each client's loss until its optimum is the federation's.

    A client's gradient is g − qᵢ + α (w − x), and afterwards qᵢ −= α (yᵢ − x). The server keeps h, the mean of all
    N clients' qᵢ: h −= (α / N) Σ (yᵢ − x), and sets x = mean(yᵢ) − h / α. As in the paper, clients count equally
    whatever their size. Nothing extra travels.

    Args:
        alpha: The regulariser's strength. It must be large enough for a round's steps to feel it: if it is not, the
            server's h acts as momentum that never decays.
    """

    saved = ("mean_dual",)
    single_replies = ()
    means = ("buffers",)
    any_device = True

    def __init__(self, alpha: float = 0.01) -> None:
        require_positive("FedDyn", alpha=alpha)
        self.alpha = alpha

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, Scaffold):
            return "both cancel the same client drift, which would be subtracted twice"
        if isinstance(other, ServerOptimizer):
            return "FedDyn's fixed point needs its own server step, x = mean(y) − h / α"
        if isinstance(other, SLA):
            return "FedDyn's server step needs every block in full, and SLA damps or gates blocks"
        return None

    def covered(self, unit: str) -> tuple[str, ...]:
        return ()

    def setup(self, model: LightningModule) -> None:
        self.mean_dual = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}

    def on_train_start(self, client: Client) -> None:
        for name in client.parameters.keys() - client.state["dual"].keys():
            client.state["dual"][name] = torch.zeros_like(client.parameters[name])

    def on_gradients(self, client: Client) -> None:
        for name, gradient in client.gradients().items():
            gradient.add_(client.parameters[name] - client.global_weights[name], alpha=self.alpha)
            gradient.sub_(client.state["dual"][name])

    def on_update_sent(self, client: Client) -> None:
        for name, change in client.update.items():
            client.state["dual"][name].sub_(change, alpha=self.alpha)

    def aggregate(self, server: Server) -> Tensors:
        update = server.mean("update", weighted=False)
        for name, change in update.items():
            self.mean_dual[name].sub_(change, alpha=self.alpha * len(server.accepted) / len(server.samples))
            update[name] = change - self.mean_dual[name] / self.alpha
        return update | server.mean("buffers")
