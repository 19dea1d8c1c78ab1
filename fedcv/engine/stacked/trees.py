"""Batches, arguments and results as trees of tensors, one tree for each client."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = (list, tuple)
_COMPARABLE = (bool, int, float, complex, str, bytes, range, torch.Size, torch.dtype, torch.device)


class Unstackable(Exception):
    """These clients must train one at a time. The message says why."""


class Differs(Unstackable):
    """A fast pass has not given the plain one's result."""


UNEVEN, TURNED, SHARED = "uneven clients", "turned matrices", "shared frozen weights"


class Unsuited(Exception):
    """The users' code would notice one of those short cuts. These clients can be stacked without it."""


def reason_for(error: Exception) -> str:
    """Why a stack was given up, as the end of a sentence."""
    if isinstance(error, Unstackable):
        return str(error)
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"a stacked step failed ({type(error).__name__}: {text})"


def zip_trees(trees: Sequence[Any], combine: Callable[[Any], Any]) -> Any:
    """One tree from several of the same form, with ``combine`` applied to the tensors in each place."""
    first = trees[0]
    if isinstance(first, Tensor):
        if first.layout != torch.strided or first.is_nested:
            raise Unstackable("a step uses a sparse or nested tensor")
        return combine(trees)
    if len(trees) > 1 and len(set(map(_outline, trees))) > 1:
        raise Unstackable(f"a step reads a {type(first).__name__} that differs between clients")
    if type(first) in (list, tuple) or (
        isinstance(first, tuple) and (hasattr(first, "_fields") or hasattr(first, "n_fields"))
    ):
        parts = [zip_trees(part, combine) for part in zip(*trees, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if type(first) is dict:
        return {key: zip_trees([tree[key] for tree in trees], combine) for key in first}
    if any(other is not first and not (isinstance(first, _COMPARABLE) and other == first) for other in trees):
        raise Unstackable(f"a step reads a {type(first).__name__} that differs between clients")
    return first


def _outline(tree: Any) -> tuple[Any, Any]:
    return type(tree), tuple(tree) if isinstance(tree, dict) else isinstance(tree, _SEQUENCES) and len(tree)


def form(tree: Any) -> Hashable:
    """Equal for trees that can be stacked."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, _SEQUENCES):
        return tuple(map(form, tree))
    if isinstance(tree, Mapping):
        return tuple((key, form(value)) for key, value in tree.items())
    return None


def signature(tree: Any) -> Hashable:
    """Equal for trees that code cannot tell apart without their tensors' values."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype, tree.device.type
    if isinstance(tree, _SEQUENCES):
        return type(tree), *map(signature, tree)
    if isinstance(tree, dict):
        return type(tree), tuple(tree), *map(signature, tree.values())
    return (type(tree), tree) if tree is None or isinstance(tree, _COMPARABLE) else object()


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(part)
    else:
        yield tree
