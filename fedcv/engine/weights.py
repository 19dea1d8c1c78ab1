"""A model's tensors by name."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedcv.engine.message import Tensors, is_continuous
from fedcv.module import ClientModule


def model_tensors(model: nn.Module) -> Tensors:
    """The live parameters and persistent buffers. A tied tensor appears once, under its first name.

    A sparse buffer, such as a graph's adjacency matrix, counts as a constant of the module, and is left out.
    """
    persistent = model.state_dict().keys()
    buffers = {n: b for n, b in model.named_buffers() if n in persistent and b.layout == torch.strided}
    return dict(model.named_parameters()) | buffers


@torch.no_grad()
def load_tensors(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    own = model_tensors(model)
    for name, tensor in own.items():
        tensor.copy_(values[name])
    if isinstance(model, ClientModule):
        model.load_extras({name: tensor.cpu() for name, tensor in values.items() if name not in own})


def buffer_change(new: Tensor, old: Tensor) -> Tensor:
    """``new − old`` for a buffer of any type. A constant infinity, as in an attention mask, has not changed."""
    if is_continuous(new):
        return torch.where(new == old, 0, new - old)
    return new.long() - old.long()


def change_like(tensor: Tensor) -> Tensor:
    """A tensor with the shape and the type of ``buffer_change``'s result."""
    return tensor if is_continuous(tensor) else tensor.long()


def apply_change(tensor: Tensor, change: Tensor) -> None:
    """Add in place. Integer tensors stay integers: their change is rounded."""
    if is_continuous(tensor):
        tensor.add_(change.to(tensor.dtype))
    else:
        tensor.copy_(tensor.long() + change.double().round().long())


class Update(dict[str, Tensor]):
    """Changes of parameters by name. A frozen one is not among them, reads as zeros, and is dropped if it is set."""

    def __init__(
        self, changes: Any = (), parameters: Mapping[str, Tensor] | None = None, frozen: Container[str] = ()
    ) -> None:
        super().__init__(changes)
        self._parameters, self._frozen = parameters or {}, frozen

    def __missing__(self, name: str) -> Tensor:
        if name not in self._frozen:
            raise KeyError(name)
        return torch.zeros_like(self._parameters[name])
