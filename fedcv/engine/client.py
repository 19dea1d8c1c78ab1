"""What a callback's client half sees."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fedcv.engine.message import Message, Tensors, from_wire, to_wire
from fedcv.engine.plan import Phase, Plan
from fedcv.engine.sites import Site


@dataclass
class Client:
    """One client during one exchange. Its tensors are on the model's device.

    Attributes:
        id: The site's place in the list of sites.
        round: The round, from 1.
        exchange: The name of the exchange.
        site: Its data.
        model: The resident module, loaded with this client's weights.
        state: Groups of named tensors that it keeps between rounds; a new group starts empty. Changes count only
            if the server accepts the reply.
        received: What the server sent, by kind.
        global_weights: The global values that it holds. Tensors that are never shared are absent.
        start_weights: The values that its model was loaded with, its own among them. They must not be changed, and
            some may be on the CPU.
        parameters: The live parameters that it will upload this round.
        update: After training, each of those parameters less its global value.
        steps: The optimiser steps that it has taken this round.
        outputs: What ``training_step`` returned for the current batch, as a dict.
        scratch: Anything that a callback needs until this exchange ends.
    """

    id: int
    round: int
    exchange: str
    site: Site
    model: LightningModule
    plan: Plan
    state: MutableMapping[str, Tensors]
    received: Message = field(default_factory=dict)
    global_weights: Tensors = field(default_factory=dict)
    start_weights: Tensors = field(default_factory=dict)
    parameters: Tensors = field(default_factory=dict)
    update: Tensors = field(default_factory=dict)
    steps: int = 0
    outputs: dict[str, Any] = field(default_factory=dict)
    scratch: dict[str, Any] = field(default_factory=dict)
    reply: Message = field(default_factory=dict)

    @property
    def phase(self) -> Phase:
        return self.plan.locate(self.round)[0]

    def send(self, kind: str, tensors: Mapping[str, Tensor], exact: bool = False) -> Tensors:
        """Add tensors to the reply, and return them as the server will read them.

        Floats are rounded to the wire's type unless ``exact``. The server must ``expect`` them.
        """
        sent = to_wire(tensors, None if exact else self.plan.wire)
        self.reply.setdefault(kind, {}).update(sent)
        return from_wire(sent, self.model.device)

    def batches(self) -> Iterator[Any]:
        """One pass over the site's training batches, on the model's device."""
        for batch in self.site.train or ():
            yield move_data_to_device(batch, self.model.device)

    def gradients(self) -> Tensors:
        """The gradients of ``parameters``, to edit in place. Frozen ones are absent; unused ones get zeros."""
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients[name] = parameter.grad
        return gradients

    def embed(self, batch: Any, weights: Mapping[str, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The batch's embeddings [B, d] and labels [B], from the model's ``embed``.

        With ``weights``, they come from a frozen model in eval mode that has those in place of its own.
        """
        if weights is None:
            if "embedding" not in self.outputs or "labels" not in self.outputs:
                self.outputs["embedding"], self.outputs["labels"] = self.model.embed(batch)  # type: ignore[operator]
            return self.outputs["embedding"], self.outputs["labels"]
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                swapped = {f"model.{name}": tensor for name, tensor in weights.items()}
                return torch.func.functional_call(_Embedder(self.model), swapped, (batch,))
        finally:
            for module, training in modes:
                module.training = training


class _Embedder(nn.Module):
    """Makes ``embed`` the forward pass, which is the only method that ``functional_call`` can run."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> tuple[Tensor, Tensor]:
        return self.model.embed(batch)
