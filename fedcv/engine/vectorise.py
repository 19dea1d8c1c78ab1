"""Running code that was written for one client on the stacked tensors of many, under ``torch.vmap``."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedcv.engine.seeds import Stream

_FEW_TOKENS = 16


class Unstackable(Exception):
    """These clients must train one at a time. The message says why."""


def zip_trees(trees: Sequence[Any], combine: Callable[[Any], Any]) -> Any:
    """One tree from several of the same form, with ``combine`` applied to the tensors in each place."""
    first = trees[0]
    if isinstance(first, Tensor):
        return combine(trees)
    if type(first) in (list, tuple) or hasattr(first, "_fields"):
        parts = [zip_trees(part, combine) for part in zip(*trees, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if type(first) is dict:
        return {key: zip_trees([tree[key] for tree in trees], combine) for key in first}
    if any(other is not first and other != first for other in trees):
        raise Unstackable(f"a step reads a {type(first).__name__} that differs between clients")
    return first


def form(tree: Any) -> Hashable:
    """Equal for trees that can be stacked."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, list | tuple):
        return tuple(map(form, tree))
    if isinstance(tree, Mapping):
        return tuple((key, form(value)) for key, value in tree.items())
    return None


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(part)
    else:
        yield tree


def _outside(function: Callable[..., Iterable[Tensor]], *tensors: Tensor) -> list[Tensor]:
    """Inside ``vmap``, call a function on the plain tensors beneath, and make what it returns batched.

    The function gets the tensors, and which of them have a first dimension of clients. An ``autograd.Function`` with a
    rule for ``vmap`` could do this through public names, but takes longer than a small layer does.
    """
    functorch = torch._C._functorch
    level = functorch.current_level()
    plain = [functorch._unwrap_batched(tensor, level) for tensor in tensors]
    layer = functorch.pop_dynamic_layer_stack()
    try:
        results = function([t.movedim(dim, 0) if dim else t for t, dim in plain], [dim is not None for _, dim in plain])
    finally:
        functorch.push_dynamic_layer_stack(layer)
    return [functorch._add_batch_dim(result, 0, level) for result in results]


class Vectorised(TorchFunctionMode):
    """What ``vmap`` refuses, such as a random draw or ``if tensor:``, runs client by client, each with its own stream.

    Args:
        anchor: Any batched tensor.
        streams: The clients' generators.
        refused: The functions that ``vmap`` has refused. It is added to.
    """

    def __init__(self, anchor: Tensor, streams: list[Stream], refused: set[Callable]) -> None:
        super().__init__()
        self._anchor, self._streams, self._refused = anchor, streams, refused

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and args[1].ndim == 2 and not torch.is_autocast_enabled(args[1].device.type):
            return _outside(_linear, self._anchor, *(arg for arg in args if arg is not None))[0]
        if func is F.scaled_dot_product_attention and len(args) == 3 and not kwargs and args[0].ndim == 4:
            return _outside(_attention, self._anchor, *args)[0]
        if func not in self._refused:
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if not getattr(func, "__name__", "").startswith("__"):  # an operator is refused only for some operands
                    self._refused.add(func)
        return self._apart(func, (args, kwargs))

    def lift(self, trees: Sequence[Any]) -> tuple[Any, Callable[[], None]]:
        """The clients' trees as one batched tree, and a function that copies what is changed in place back to them."""
        originals: list[Sequence[Tensor]] = []
        zip_trees(trees, originals.append)
        stacks = [torch.stack(list(parts)) for parts in originals]
        batched = iter(_outside(lambda *_: stacks, self._anchor) if stacks else ())
        lifted = zip_trees(trees, lambda _: next(batched))
        before = list(leaves(lifted))

        def write_back() -> None:
            after = list(leaves(lifted))
            if len(after) != len(before) or any(a is not b for a, b in zip(after, before, strict=True)):
                raise Unstackable("loss_terms replaces a value of the client's, instead of changing it in place")
            for stack, parts in zip(stacks, originals, strict=True):
                if stack._version:
                    torch._foreach_copy_(list(parts), stack.unbind())

        return lifted, write_back

    def _apart(self, func: Callable, arguments: Any) -> Any:
        name, results = getattr(func, "__name__", func), []

        def each(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
            versions = [tensor._version for tensor in tensors]
            rows = [
                (t.unbind() if b else [t] * len(self._streams)) for t, b in zip(tensors[1:], batched[1:], strict=True)
            ]
            for number, stream in enumerate(self._streams):
                own = iter([row[number] for row in rows])
                args, kwargs = zip_trees([arguments], lambda _, own=own: next(own))  # type: ignore[misc]
                with stream:
                    results.append(func(*args, **(kwargs | {"inplace": False} if "inplace" in kwargs else kwargs)))
                if any(t._version != v and not b for t, v, b in zip(tensors, versions, batched, strict=True)):
                    raise Unstackable(f"{name} writes one client's values into a tensor that all of them share")
            if len(set(map(form, results))) > 1:
                raise Unstackable(f"the shape that {name} gives depends on a client's data")
            stacks: list[Tensor] = []
            zip_trees(results, lambda parts: stacks.append(torch.stack(list(parts))))
            return stacks

        given = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        batched = iter(_outside(each, self._anchor, *given))
        result = zip_trees(results[:1], lambda _: next(batched))
        return given[0].copy_(result) if arguments[1].get("inplace") else result


def _for_all(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
    """The tensors after the anchor, each with a row for every client."""
    return [t if b else t.expand(len(tensors[0]), *t.shape) for t, b in zip(tensors[1:], batched[1:], strict=True)]


def _linear(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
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


def _attention(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
    """The fused kernels have no rule for ``vmap``, so clients join the batch dimension. On few tokens they are slow."""
    query, key, value = _for_all(tensors, batched)
    if query.device.type == "cpu" and key.shape[-2] <= _FEW_TOKENS:
        return [(query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value]
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    return [F.scaled_dot_product_attention(query, key, value).unflatten(0, (len(tensors[0]), -1))]
