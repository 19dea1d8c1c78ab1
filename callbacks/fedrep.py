"""FedRep (Collins et al., ICML 2021)."""

from typing import Literal

import torch

from callbacks.fedper import FedPer
from fedcv import Callback, Client, Server, model_tensors
from fedcv.errors import require_positive
from fedcv.privacy import DifferentialPrivacy


class FedRep(FedPer):
    """A client first trains its own head with the body fixed, and then the body with the head fixed.

    Only the body is averaged. It has the round's local work, and the head's epochs come on top. It is refused
    beside SampleDP.

    Args:
        head_epochs: The head's passes over the data in a round.
        layers: Patterns for the modules that make up the head, as for FedPer.
        unseen: The head of the global model, as for FedPer. By default it is the clients' mean.
    """

    def __init__(
        self, head_epochs: int = 1, layers: list[str] | None = None, unseen: Literal["mean", "initial"] | None = None
    ) -> None:
        super().__init__(layers, unseen)
        require_positive("FedRep", head_epochs=head_epochs)
        self.head_epochs = head_epochs

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, DifferentialPrivacy) and other.unit == "sample":
            return "the head trains without noise, and every gradient of the body passes through it"
        return "FedRep keeps the head local already" if isinstance(other, FedPer) else None

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return super().covered(unit)

    def relative_work(self, server: Server, client_id: int) -> float:
        """The head's epochs pass only forward through the body, which is a third of the work."""
        return 1 + self.head_epochs / server.phase.local_epochs / 3

    def on_train_start(self, client: Client) -> None:
        trainable = {name: own for name, own in client.model.named_parameters() if own.requires_grad}
        client.scratch["head"] = head = [name for name in trainable if name in self.names]
        if not head:
            return
        for name, parameter in trainable.items():
            parameter.requires_grad = name in head
        trained = client.train_copy(epochs=self.head_epochs)
        with torch.no_grad():
            for name, tensor in model_tensors(client.model).items():
                if name in self.names:
                    tensor.copy_(trained[name])
        for name, parameter in trainable.items():
            parameter.requires_grad = name not in head

    def on_train_end(self, client: Client) -> None:
        for name in client.scratch["head"]:
            client.model.get_parameter(name).requires_grad = True
