"""A model's tensors by name."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedcv.engine.message import Tensors
from fedcv.module import ClientModule


def model_tensors(model: nn.Module) -> Tensors:
    """The live parameters and persistent buffers. A tied tensor appears once, under its first name."""
    persistent = model.state_dict().keys()
    return {**dict(model.named_parameters()), **{n: b for n, b in model.named_buffers() if n in persistent}}


@torch.no_grad()
def load_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    own = model_tensors(model)
    for name, tensor in own.items():
        tensor.copy_(values[name])
    if isinstance(model, ClientModule):
        model.load_extras({name: tensor for name, tensor in values.items() if name not in own})


def buffer_change(new: Tensor, old: Tensor) -> Tensor:
    """``new − old`` for a buffer of any type. A constant infinity, as in an attention mask, has not changed."""
    if new.is_floating_point():
        return torch.where(new == old, 0, new - old)
    return new.long() - old.long()


def apply_change(tensor: Tensor, change: Tensor) -> None:
    """Add in place. Integer tensors stay integers: their change is rounded."""
    if tensor.is_floating_point():
        tensor.add_(change.to(tensor.dtype))
    else:
        tensor.copy_(tensor.long() + change.round().long())
