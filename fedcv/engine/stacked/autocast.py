"""Giving a function under ``vmap`` the types that autocast gives it for one client."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedcv.engine.seeds import RandomState
from fedcv.engine.stacked.mapping import outside
from fedcv.engine.stacked.trees import leaves, zip_trees

_PLAIN_TYPES: dict[tuple[Any, ...], torch.dtype | None] = {}


def in_plain_types(func: Callable, args: tuple, kwargs: dict[str, Any], device: torch.device) -> Any:
    """``vmap`` takes a function apart before autocast sees it. So one client's row shows which type it gives."""
    given = list(leaves((args, kwargs)))
    key = func, device.type, torch.get_autocast_dtype(device.type), *kwargs, *map(_type_of, given)

    def try_one(stacks: list[Tensor], batched: list[bool]) -> list[Tensor]:
        rows = ((t[0] if b else t).detach().clone() for t, b in zip(stacks, batched, strict=True))
        own_args, own_kwargs = zip_trees([(args, kwargs)], lambda _: next(rows))
        drawn = RandomState(device)
        floats = [x for x in leaves(func(*own_args, **own_kwargs)) if _is_float(x)]
        drawn.restore()
        _PLAIN_TYPES[key] = floats[0].dtype if floats else None
        return []

    if key not in _PLAIN_TYPES:
        outside(try_one, *(leaf for leaf in given if isinstance(leaf, Tensor)))
    if (wanted := _PLAIN_TYPES[key]) is torch.float32:
        args, kwargs = zip_trees([(args, kwargs)], lambda x: x[0].float() if _is_float(x[0], below=4) else x[0])
    found = func(*args, **kwargs)
    return zip_trees([found], lambda x: x[0].to(wanted) if _is_float(x[0]) else x[0]) if wanted else found


def _is_float(value: Any, below: int = 16) -> bool:
    """Whether it is a tensor of floats with fewer bytes than this."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < below


def _type_of(argument: Any) -> Any:
    """What the type of a result can depend on."""
    if isinstance(argument, Tensor):
        return argument.dtype, not argument.ndim
    return argument if isinstance(argument, torch.dtype) else type(argument)
