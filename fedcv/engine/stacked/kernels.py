"""Two layers for all clients at once, where the rules that ``vmap`` has are slow.

Each gets any tensor with a row for every client, then its arguments, and which of those have such rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_FEW_TOKENS = 16


def _for_all(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
    """The tensors after the anchor, each with a row for every client."""
    return [t if b else t.expand(len(tensors[0]), *t.shape) for t, b in zip(tensors[1:], batched[1:], strict=True)]


def linear(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
    inputs, *layer = _for_all(tensors, batched)
    outputs = _Linear.apply(inputs.reshape(len(inputs), -1, inputs.shape[-1]), *layer)
    return [outputs.view(*inputs.shape[:-1], -1)]


class _Linear(torch.autograd.Function):
    """The rule that ``vmap`` has gives the weights' gradients transposed, and copying them outweighs the product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return inputs.bmm(weight.mT) if bias is None else bias.unsqueeze(1).baddbmm(inputs, weight.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight), wanted = ctx.saved_tensors, (*ctx.needs_input_grad, False)
        return (
            gradient.bmm(weight) if wanted[0] else None,
            gradient.mT.bmm(inputs) if wanted[1] else None,
            gradient.sum(1) if wanted[2] else None,
        )


def attention(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
    """The fused kernels have no rule for ``vmap``, so clients join the batch dimension. On few tokens they are slow."""
    query, key, value = _for_all(tensors, batched)
    if query.device.type == "cpu" and key.shape[-2] <= _FEW_TOKENS:
        return [(query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value]
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    return [F.scaled_dot_product_attention(query, key, value).unflatten(0, (len(tensors[0]), -1))]
