"""Frozen weights, held once: the module's tensor and the server's share their memory until either is written to.

PyTorch then copies it, whatever the way of writing, so the server's values stay and show what a client has changed.
It also copies when code asks for the memory itself, with ``data_ptr`` or ``numpy``.
"""

import torch
from torch import Tensor


def shared(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until one of the two is written to."""
    return torch._lazy_clone(tensor.detach())


def is_shared(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def address(tensor: Tensor) -> int:
    """Where its values are. Unlike ``data_ptr``, this copies nothing."""
    return torch._C._data_address(tensor)  # type: ignore[attr-defined]


def fills_its_memory(tensor: Tensor) -> bool:
    """Whether it has all of a block that PyTorch allocated, and is no part of a larger one, a file or an array."""
    memory = tensor.untyped_storage()
    return memory.resizable() and memory.nbytes() == tensor.nbytes > 0


def laid_out_as(own: Tensor, values: Tensor) -> Tensor:
    """The values in memory that could stand in for that of ``own``. They are copied only if theirs could not."""
    alike = (values.device, values.dtype, values.stride()) == (own.device, own.dtype, own.stride())
    return values if alike and fills_its_memory(values) else torch.empty_like(own).copy_(values)
