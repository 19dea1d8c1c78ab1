"""Common layers for all clients at once, where the rules that ``vmap`` has are slow.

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
    if batched[1] and not any(batched[2:]):  # a frozen layer
        return [F.linear(*tensors[1:])]
    inputs, *layer = _for_all(tensors, batched)
    if torch.is_autocast_enabled(device := inputs.device.type) and inputs.dtype != torch.float64:
        inputs, *layer = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (inputs, *layer))
    outputs = _Linear.apply(inputs.reshape(len(inputs), -1, inputs.shape[-1]), *layer)
    return [outputs.view(*inputs.shape[:-1], -1)]


class _Linear(torch.autograd.Function):
    """The rule that ``vmap`` has may give the weights' gradients transposed, and copying outweighs the product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        if not weight.stride(0):  # all rows have one weight
            outputs = inputs @ weight[0].T
            return outputs if bias is None else outputs.add_(bias.unsqueeze(1))
        return inputs.bmm(weight.mT) if bias is None else bias.unsqueeze(1).baddbmm(inputs, weight.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (inputs, weight), wanted = ctx.saved_tensors, (*ctx.needs_input_grad, False)
        turned = weight.stride(2) > weight.stride(1)
        return (
            gradient @ (weight if weight.stride(0) else weight[0]) if wanted[0] else None,
            (inputs.mT.bmm(gradient).mT if turned else gradient.mT.bmm(inputs)) if wanted[1] else None,
            gradient.sum(1) if wanted[2] else None,
        )


def layer_norm(tensors: list[Tensor], batched: list[bool], eps: float) -> list[Tensor]:
    """Over the last dimension."""
    inputs, scale, shift = _for_all(tensors, batched)
    flat = F.layer_norm(inputs.reshape(len(inputs), -1, inputs.shape[-1]), inputs.shape[-1:], eps=eps)
    return [torch.addcmul(shift[:, None], flat, scale[:, None]).to(flat.dtype).view(inputs.shape)]


def is_plain_cross_entropy(args: tuple, kwargs: dict[str, Any]) -> bool:
    unweighted = all(kwargs.get(option) is None for option in ("weight", "size_average", "reduce"))
    shaped = args[0].ndim == 2 and args[1].shape == args[0].shape[:1] and args[1].dtype == torch.int64
    return unweighted and shaped and kwargs["reduction"] in ("none", "sum", "mean")


def cross_entropy(tensors: list[Tensor], batched: list[bool], **options: Any) -> list[Tensor]:
    logits, labels = _for_all(tensors, batched)
    unreduced: dict[str, Any] = options | {"reduction": "none"}
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **unreduced).view_as(labels)
    if options["reduction"] == "mean":
        return [losses.sum(1) / (labels != options["ignore_index"]).sum(1)]
    return [losses.sum(1) if options["reduction"] == "sum" else losses]


def is_plain_attention(args: tuple, kwargs: dict[str, Any]) -> bool:
    unmasked = kwargs.get("attn_mask") is None and not kwargs.get("dropout_p")
    return unmasked and len(args) == 3 and all(x.ndim == 4 and x.shape[0] == args[0].shape[0] for x in args)


def attention(tensors: list[Tensor], batched: list[bool], **options: Any) -> list[Tensor]:
    """Clients join the batch dimension, so that the fused kernels run outside ``vmap``. On few tokens they are slow."""
    query, key, value = _for_all(tensors, batched)
    if key.shape[-2] <= _FEW_TOKENS and not options:
        return [(query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value]
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    return [F.scaled_dot_product_attention(query, key, value, **options).unflatten(0, (len(tensors[0]), -1))]
