"""FedNova (Wang et al., NeurIPS 2020)."""

import torch

from callbacks.feddyn import FedDyn
from callbacks.sla import SLA
from fedcv import Callback, Client, Server, Tensors


class FedNova(Callback):
    """The step is (Σ pᵢ τᵢ) Σ pᵢ Δᵢ / τᵢ, for shares of samples pᵢ, changes Δᵢ, and effective numbers of steps τᵢ.

    Under SGD a change is a weighted sum of gradients, and τ is the sum of the weights: the number of steps, or more
    with momentum. Under Adam and other optimisers a change is no such sum, and τ is the plain number of steps. That
    still keeps a client from counting for more because it takes more steps, but the paper's proof does not cover it.
    """

    single_replies = ()
    means = ("steps",)
    any_device = True

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, SLA):
            return "a gated block's change comes from more steps than one round's"
        return "FedDyn's state must follow the changes as they are" if isinstance(other, FedDyn) else None

    def on_round_start(self, server: Server) -> None:
        server.expect("steps", {"effective": torch.zeros(())})

    def on_gradients(self, client: Client) -> None:
        """τ is how far the optimiser would go if every gradient, and the learning rate, were 1."""
        optimizer = client.model.trainer.optimizers[0]
        group = optimizer.param_groups[0] if isinstance(optimizer, torch.optim.SGD) else {}
        momentum, (velocity, steps) = group.get("momentum", 0), client.scratch.get("nova", (0.0, 0.0))
        velocity = momentum * velocity + 1 - group["dampening"] if momentum and steps else 1.0
        client.scratch["nova"] = velocity, steps + (1 + momentum * velocity if group.get("nesterov") else velocity)

    def on_train_end(self, client: Client) -> None:
        _, steps = client.scratch.get("nova", (0.0, 1.0))
        for name in client.update:
            client.update[name] /= steps
        client.send("steps", {"effective": torch.tensor(steps)}, exact=True)

    def on_server_update(self, server: Server, update: Tensors) -> None:
        server.log("effective_steps", steps := float(server.mean("steps")["effective"]))
        for name in update:
            update[name] *= steps
