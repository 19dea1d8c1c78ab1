"""SCAFFOLD (Karimireddy et al., ICML 2020)."""

import torch
from lightning.pytorch import LightningModule

from fedcv import Callback, Client, Server, Stage, Tensors


class Scaffold(Callback):
    """Corrects client drift with control variates: a client steps with g + c − cᵢ.

    The new cᵢ is the mean raw gradient over the round's steps, before correction and clipping. Under plain SGD that
    is the paper's option II, cᵢ − c + (x − yᵢ) / (K η); unlike that formula, it also holds under momentum and Adam.
    The server's c is always the sample-weighted mean of all cᵢ. Both have the parameters' shapes, so traffic doubles.
    Tensors that are not uploaded in a round are not corrected, and their variates do not travel.
    """

    saved = ("control",)
    single_replies = ()
    means = ("control",)
    any_device = True
    order = Stage.RAW_GRADIENTS  # it reads gradients before other callbacks add to them

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return ("control",) if unit == "sample" else None  # it is a mean of private gradients

    def setup(self, model: LightningModule) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.control = {name: torch.zeros_like(p) for name, p in trained.items()}

    def on_round_start(self, server: Server) -> None:
        control = {name: self.control.setdefault(name, torch.zeros_like(p)) for name, p in server.shared.items()}
        server.send("control", control)
        server.expect("control", control)

    def on_train_start(self, client: Client) -> None:
        control, own = client.received["control"], client.state["control"]
        for name in control.keys() - own.keys():
            own[name] = torch.zeros_like(control[name])
        client.scratch["correction"] = {name: c - own[name] for name, c in control.items()}
        client.scratch["gradient_sum"] = {name: torch.zeros_like(c) for name, c in control.items()}

    def on_gradients(self, client: Client) -> None:
        for name, gradient in client.gradients().items():
            client.scratch["gradient_sum"][name] += gradient
            gradient += client.scratch["correction"][name]

    def on_train_end(self, client: Client) -> None:
        own, sums = client.state["control"], client.scratch["gradient_sum"]
        change = {name: total / client.steps - own[name] if client.steps else total for name, total in sums.items()}
        # cᵢ moves by what the server will read, so rounding on the wire cannot part c from the mean of the cᵢ.
        for name, sent in client.send("control", change).items():
            own[name] += sent

    def on_server_update(self, server: Server, update: Tensors) -> None:
        share = sum(server.samples[i] for i in server.accepted) / sum(server.samples.values())
        for name, change in server.mean("control").items():
            self.control[name] += share * change
