"""Running code that was written for one client on the stacked tensors of many, under ``torch.vmap``."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedcv.engine.seeds import Stream, torch_state
from fedcv.engine.stacked import kernels
from fedcv.engine.stacked.operations import ASSIGNING, BATCHED, BEYOND_VALUES, DESCRIBING, RESHAPING, VIEWS
from fedcv.engine.stacked.trees import Unstackable, form, leaves, zip_trees

_functorch = torch._C._functorch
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


def _outside(function: Callable[..., Iterable[Tensor]], *tensors: Tensor) -> list[Tensor]:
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


@cache
def _describe(func: Any) -> tuple[str, bool]:
    """A function's name without underscores, and whether it writes into its first argument."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        owner = func.__self__
        return getattr(owner, "fget", owner).__name__, name != "__get__"
    if name in ("__bool__", "__float__", "__int__", "__index__"):
        return "item", False
    return name.strip("_"), name.strip("_") in ASSIGNING or (name.endswith("_") and not name.endswith("__"))


def _is_pytorchs(func: Any) -> bool:
    """Whether its name says what it is, which that of another library's operator need not."""
    return not isinstance(func, torch._ops.OpOverloadPacket | torch._ops.OperatorBase)


class Unread(TorchFunctionMode):
    """Refuses code that reads or writes the values of these tensors, which are no client's while a stack trains."""

    def __init__(self, own: Container[int], who: str) -> None:
        super().__init__()
        self._own, self._who = own, who

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, writes = _describe(func)
        harmless = name in DESCRIBING or (name in ("requires_grad", "is_leaf", "retains_grad") and not writes)
        if not harmless and any(id(leaf) in self._own for leaf in leaves((args, kwargs))):
            raise Unstackable(f"{self._who} uses the weights themselves")
        return func(*args, **kwargs or {})


class Vectorised(TorchFunctionMode):
    """Batches the functions that are known to be equal under ``vmap``, and runs any other client by client.

    So a random draw, or ``if tensor:``, gives each client what it would have got alone.

    Args:
        anchor: Any batched tensor.
        streams: The clients' generators.
        own: The ids of the module's own tensors, which the stacks stand in for.
        refused: The functions that ``vmap`` has refused. It is added to.
    """

    def __init__(self, anchor: Tensor, streams: list[Stream], own: Container[int], refused: set[Callable]) -> None:
        super().__init__()
        self._anchor, self._streams, self._own, self._refused = anchor, streams, own, refused
        self._level, self._device = _functorch.current_level(), anchor.device
        self._generators = torch_state(self._device)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, (name, writes) = kwargs or {}, _describe(func)
        if name in DESCRIBING:
            return func(*args, **kwargs)
        if _functorch.current_level() != self._level:
            raise Unstackable("a step uses torch.func, or an autograd.Function of its own")
        if name == "requires_grad" and not writes:
            return _functorch._unwrap_batched(args[0], self._level)[0].requires_grad
        batched = self._any_batched((args, kwargs) if kwargs else args)
        if (name in BEYOND_VALUES and (batched or writes)) or (name in RESHAPING and writes and batched):
            raise Unstackable(f"a step uses {name}, which reaches beyond a tensor's values")
        if name == "embedding" or name == "embedding_bag":
            if kwargs.get("sparse") or kwargs.get("max_norm") is not None:
                raise Unstackable("an embedding is sparse, or has a max_norm")
            if func is not F.embedding or kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq"):
                return self._apart(func, args, kwargs)
        if func is F.linear and not kwargs and args[1].ndim == 2 and not torch.is_autocast_enabled(args[1].device.type):
            return _outside(kernels.linear, self._anchor, *(arg for arg in args if arg is not None))[0]
        if func is F.scaled_dot_product_attention and len(args) == 3 and not kwargs and args[0].ndim == 4:
            return _outside(kernels.attention, self._anchor, *args)[0]
        if func not in self._refused and (not batched or ((name in BATCHED or name in VIEWS) and _is_pytorchs(func))):
            try:
                return func(*args, **kwargs)
            except RuntimeError:  # a random draw or a missing rule; a mistake of the module's will be raised again
                if not getattr(func, "__name__", "").startswith("__"):  # an operator is refused only for some operands
                    self._refused.add(func)
        return self._apart(func, args, kwargs)

    def lift(self, trees: Sequence[Any]) -> tuple[Any, Callable[[], None]]:
        """The clients' trees as one batched tree, and a function that copies what is changed in place back to them."""
        originals: list[Sequence[Tensor]] = []
        with torch._C.DisableTorchFunction():
            zip_trees(trees, originals.append)
            if any(part.requires_grad for parts in originals for part in parts):
                raise Unstackable("loss_terms reads a value of the client's that needs a gradient")
            if any(len(set(map(form, parts))) > 1 for parts in originals):
                raise Unstackable("loss_terms reads a tensor whose shape differs between clients")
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

    def check_generators(self) -> None:
        if not all(map(torch.equal, torch_state(self._device), self._generators)):
            raise Unstackable("a step sets PyTorch's seed")

    def _any_batched(self, arguments: Any) -> bool:
        found = False
        for part in arguments.values() if isinstance(arguments, dict) else arguments:
            if isinstance(part, Tensor):
                if _functorch.is_batchedtensor(part):
                    found = True
                elif id(part) in self._own or part.requires_grad:
                    raise Unstackable("a step uses a weight through a reference of its own, not through the module")
            elif isinstance(part, list | tuple | dict):
                found |= self._any_batched(part)
            elif isinstance(part, torch.Generator):
                raise Unstackable("a step draws from a generator of its own")
        return found

    def _apart(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        (name, writes), results = _describe(func), []
        given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if (writes or kwargs.get("inplace")) and not (given and _functorch.is_batchedtensor(given[0])):
            raise Unstackable(f"{name} writes one client's values into a tensor that all of them share")
        options = kwargs | {"inplace": False} if "inplace" in kwargs else kwargs
        returned: list[Tensor] = []

        def each(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
            tensors, batched = tensors[1:], batched[1:]
            versions, count = [tensor._version for tensor in tensors], len(self._streams)
            rows = [(t.unbind() if b else [t] * count) for t, b in zip(tensors, batched, strict=True)]
            for number, stream in enumerate(self._streams):
                own = [row[number] for row in rows]
                own[:1] = [tensors[0][number]] if writes else own[:1]
                parts = iter(own)
                own_args, own_options = zip_trees([(args, options)], lambda _, parts=parts: next(parts))  # type: ignore[misc]
                with stream:
                    results.append(func(*own_args, **own_options))
                if any(t._version != v for t, v in list(zip(tensors, versions, strict=True))[writes:]):
                    raise Unstackable(f"{name} changes one of its arguments")
            if writes or (own and results[-1] is own[0] and batched[0] and all(map(is_, results, rows[0]))):
                returned.append(given[0])
                return []
            memory = {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}
            stacks: list[Tensor] = []
            if len(set(map(form, results))) > 1:
                raise Unstackable(f"the shape that {name} gives depends on a client's data")
            zip_trees(results, lambda parts: stacks.append(torch.stack(list(parts))))
            if any(isinstance(t, Tensor) and t.untyped_storage().data_ptr() in memory for t in leaves(results[0])):
                raise Unstackable(f"{name} gives a view of a tensor")
            return stacks

        self.check_generators()
        batched = iter(_outside(each, self._anchor, *given))
        self._generators = torch_state(self._device)
        if returned:
            return None if results[0] is None else returned[0]
        result = zip_trees(results[:1], lambda _: next(batched))
        return given[0].copy_(result) if kwargs.get("inplace") else result
