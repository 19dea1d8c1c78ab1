"""Entering ``torch.vmap`` and stepping out of it. All use of its private interface is here."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fedcv.engine.message import Tensors
from fedcv.engine.stacked.trees import Unstackable

_functorch = torch._C._functorch
current_level, is_batched = _functorch.current_level, _functorch.is_batchedtensor
_CHECKPOINTS = "a step recomputes or offloads activations"
_OF_VMAP = re.compile(rf"vmap|functorch|BatchedTensor|Batching rule|{_CHECKPOINTS}")


@contextmanager
def refusing_what_vmap_cannot() -> Iterator[None]:
    """What no function's name gives away, such as an ``autograd.Function``, PyTorch itself reports."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTS):
            yield
    except RuntimeError as error:
        if not _OF_VMAP.search(text := str(error)):
            raise
        if "autograd.Function" in text or "vmap over" in text:
            raise Unstackable("a step uses an autograd.Function of its own") from error
        raise Unstackable(text if _CHECKPOINTS in text else f"vmap says: {text.partition('. ')[0].strip()}") from error


def for_each_client(function: Callable[[list[Tensor]], list[Tensors]], stacks: list[Tensor]) -> list[Tensors]:
    """``torch.vmap(function)(stacks)``, which would spend longer on trees of tensors than a small model on its pass."""
    results: list[Tensors] = []

    def batched(anchor: Tensor) -> Tensor:
        level, count = _functorch.current_level(), stacks[0].shape[0]
        for found in function([_functorch._add_batch_dim(stack, 0, level) for stack in stacks]):
            results.append({name: _functorch._remove_batch_dim(t, level, count, 0) for name, t in found.items()})
        return anchor

    torch.vmap(batched)(stacks[0])
    return results


def outside(function: Callable[..., Iterable[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Inside ``vmap``, call a function on the plain tensors beneath, and make what it returns batched.

    The function gets the tensors, and which of them have a first dimension of clients. An ``autograd.Function`` with a
    rule for ``vmap`` could do this through public names, but takes longer than a small layer does.
    """
    level = _functorch.current_level()
    plain = [_functorch._unwrap_batched(tensor, level) for tensor in tensors]
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        results = function([t.movedim(dim, 0) if dim else t for t, dim in plain], [dim is not None for _, dim in plain])
    finally:
        _functorch.push_dynamic_layer_stack(layer)
    return [_functorch._add_batch_dim(result, 0, level) for result in results]


def beneath(tensor: Tensor) -> Tensor:
    """Inside ``vmap``, the plain tensor with all clients' rows."""
    return _functorch._unwrap_batched(tensor, current_level())[0]
