"""The gate and the head of H²-FedMVC's mixture of experts."""

import torch
from torch import Tensor, nn


class Mixture(nn.Module):
    """G = W · LN(mean of the experts' h) + b. A softmax over the top k of G mixes those h, and a head gives logits.

    The buffer ``top_k`` is 0 until the server has collected experts.
    """

    top_k: Tensor

    def __init__(self, experts: int, width: int, clusters: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.gate = nn.Linear(width, experts)
        self.head = nn.Linear(width, clusters)
        self.register_buffer("top_k", torch.tensor(0))

    def route(self, features: Tensor, usable: Tensor) -> Tensor:
        """The experts' weights [B, E], from their h [B, E, d]. One that is not ``usable`` [B, E] gets none."""
        mean = (features * usable[..., None]).sum(1) / usable.sum(1, keepdim=True).clamp(min=1)
        logits = self.gate(self.norm(mean)).float().masked_fill(~usable, torch.finfo(torch.float32).min)
        top, chosen = logits.topk(min(int(self.top_k), logits.shape[1]))
        return torch.zeros_like(logits).scatter(1, chosen, top.softmax(1)) * usable

    def forward(self, features: Tensor, usable: Tensor) -> Tensor:
        return self.head((self.route(features, usable)[..., None] * features).sum(1))
