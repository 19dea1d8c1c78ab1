"""Running code that was written for one client on the stacked tensors of many, under ``torch.vmap``."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedcv.engine.client.frozen import address
from fedcv.engine.seeds import torch_state
from fedcv.engine.stacked import kernels
from fedcv.engine.stacked.autocast import in_plain_types
from fedcv.engine.stacked.inputs import Inputs, Members, Source
from fedcv.engine.stacked.mapping import beneath, current_level, is_batched, outside
from fedcv.engine.stacked.operations import (
    ATTENDING,
    BATCHED,
    BEYOND_VALUES,
    DESCRIBING,
    DRAWS,
    RESHAPING,
    VIEWS,
    describe,
    is_pytorchs,
)
from fedcv.engine.stacked.trees import TURNED, Unstackable, Unsuited, form, leaves, zip_trees

_ON_THE_HOST = "a step uses a tensor on the host"


def _is_a_plain_draw(args: tuple, kwargs: dict[str, Any]) -> bool:
    return not kwargs.get("requires_grad") and not any(isinstance(x, Tensor) for x in leaves((args, kwargs)))


def _draws(draw: Callable[[], Tensor], members: Members) -> list[list[Tensor]]:
    drawn = []
    for stream in members.streams:
        with stream:
            drawn.append(draw())
    return [drawn]


class Vectorised(TorchFunctionMode):
    """Batches the functions that are known to be equal under ``vmap``, and runs any other client by client.

    So a random draw, or ``if tensor:``, gives each client what it would have got alone.

    Args:
        anchor: Any batched tensor.
        inputs: The clients, and what the pass takes from them.
        own: The ids of the module's own tensors, which the stacks stand in for.
        turned: The ids of the matrices that lie transposed in memory.
        refused: The functions that ``vmap`` has refused. It is added to.
    """

    def __init__(
        self, anchor: Tensor, inputs: Inputs, own: Container[int], turned: Container[int], refused: set[Callable]
    ) -> None:
        super().__init__()
        self._anchor, self._inputs, self._own, self._refused = anchor, inputs, own, refused
        self._level, self._device = current_level(), anchor.device
        self._streams, self._off_host = inputs.members.streams, self._device.type != "cpu"
        self._turned = turned
        self._generators, self._suspended = self._generators_now(), False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, (name, writes) = kwargs or {}, describe(func)
        if name in DESCRIBING or self._suspended:
            return func(*args, **kwargs)
        if current_level() != self._level:
            raise Unstackable("a step uses torch.func, or an autograd.Function of its own")
        if name == "requires_grad" and not writes:
            return beneath(args[0]).requires_grad
        if func is F.linear and not kwargs and args[1].ndim == 2:
            self._any_batched(args[::2] if id(args[1]) in self._turned else args)
            return outside(kernels.linear, self._anchor, *(arg for arg in args if arg is not None))[0]
        batched = self._any_batched((args, kwargs) if kwargs else args)
        if (name in BEYOND_VALUES and (batched or writes)) or (name in RESHAPING and writes and batched):
            raise Unstackable(f"a step uses {name}, which reaches beyond a tensor's values")
        if name == "embedding" or name == "embedding_bag":
            if kwargs.get("sparse") or kwargs.get("max_norm") is not None:
                raise Unstackable("an embedding is sparse, or has a max_norm")
            if func is not F.embedding or kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq"):
                return self._apart(func, args, kwargs)
        if func is F.cross_entropy and kernels.is_plain_cross_entropy(args, kwargs):
            return outside(partial(kernels.cross_entropy, **kwargs), self._anchor, *args)[0]
        if func is F.scaled_dot_product_attention and kernels.is_plain_attention(args, kwargs):
            return outside(partial(kernels.attention, **kwargs), self._anchor, *args)[0]
        if func is F.layer_norm and len(args) == 2 and len(args[1]) == 1 and args[0].shape[-1:] == tuple(args[1]):
            weight, bias = kwargs.get("weight"), kwargs.get("bias")
            if weight is not None and bias is not None and weight.shape == bias.shape == args[0].shape[-1:]:
                return outside(partial(kernels.layer_norm, eps=kwargs["eps"]), self._anchor, args[0], weight, bias)[0]
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return self._dropout(args[0], kwargs["p"])
        as_bytes = name == "view" and len(args) == 2 and args[1] is torch.uint8 and args[0].ndim
        if as_bytes and batched and not args[0].requires_grad:  # PyTorch 2.11 has no rule for it
            return outside(lambda stacks, _: [stacks[0].contiguous().view(torch.uint8)], args[0])[0]
        if name in DRAWS and is_pytorchs(func) and _is_a_plain_draw(args, kwargs):
            return self.take(Source(name, partial(_draws, partial(func, *args, **kwargs))))[0]
        if func not in self._refused and (not batched or ((name in BATCHED or name in VIEWS) and is_pytorchs(func))):
            try:
                with sdpa_kernel(SDPBackend.MATH) if batched and name in ATTENDING else nullcontext():
                    if batched and not writes and torch.is_autocast_enabled(self._device.type):
                        return in_plain_types(func, args, kwargs, self._device)
                    return func(*args, **kwargs)
            except RuntimeError as error:  # a draw or a missing rule; a mistake of the module's will be raised again
                if self._inputs.capturing or isinstance(error, torch.OutOfMemoryError):
                    raise
                if not getattr(func, "__name__", "").startswith("__"):  # an operator is refused only for some operands
                    self._refused.add(func)
        return self._apart(func, args, kwargs)

    def take(self, source: Source) -> list[Tensor]:
        """A source's tensors, batched."""
        self.check_generators()
        batched = outside(lambda *_: self._inputs.take(source), self._anchor)
        self._generators = self._generators_now()
        if self._off_host and any(tensor.device != self._device for tensor in batched):
            self._inputs.obstacle = _ON_THE_HOST
        return batched

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For the engine's own work on plain tensors."""
        self._suspended = True
        try:
            yield
        finally:
            self._suspended = False

    def check_generators(self) -> None:
        if not all(map(torch.equal, self._generators_now(), self._generators)):
            raise Unstackable("a step sets PyTorch's seed")

    def _generators_now(self) -> list[Tensor]:
        return [] if self._inputs.capturing else torch_state(self._device)

    def _dropout(self, values: Tensor, rate: float) -> Tensor:
        """Each client's mask is what dropout makes of ones. They lie in memory as its values do, which orders draws."""
        ones: list[Tensor] = []

        def note(tensors: list[Tensor], batched: list[bool]) -> list[Tensor]:
            ones.append(torch.ones_like(tensors[0][0] if batched[0] else tensors[0], requires_grad=False))
            return []

        if not self._inputs.capturing:
            outside(note, values)
        (noise,) = self.take(Source("dropout", partial(_draws, lambda: F.dropout(ones[0], rate))))
        return values * noise if values.element_size() >= 4 else values * (noise != 0) * (1 / (1 - rate))

    def _any_batched(self, arguments: Any) -> bool:
        found = False
        for part in arguments.values() if isinstance(arguments, dict) else arguments:
            if isinstance(part, Tensor):
                if is_batched(part):
                    found = True
                    if id(part) in self._turned:
                        raise Unsuited(TURNED)
                elif id(part) in self._own or part.requires_grad:
                    raise Unstackable("a step uses a weight through a reference of its own, not through the module")
                elif self._off_host and part.device != self._device:
                    self._inputs.obstacle = _ON_THE_HOST
            elif isinstance(part, list | tuple | dict):
                found |= self._any_batched(part)
            elif isinstance(part, torch.Generator):
                raise Unstackable("a step draws from a generator of its own")
        return found

    def _apart(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        (name, writes), results = describe(func), []
        self._inputs.obstacle = f"{name} runs client by client"
        if self._inputs.capturing:
            raise Unstackable("a step depends on something that changes unseen")
        given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if (writes or kwargs.get("inplace")) and not (given and is_batched(given[0])):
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
            memory = set(map(address, tensors)) - {0}
            stacks: list[Tensor] = []
            if len(set(map(form, results))) > 1:
                raise Unstackable(f"the shape that {name} gives depends on a client's data")
            zip_trees(results, lambda parts: stacks.append(torch.stack(list(parts))))
            if any(isinstance(t, Tensor) and address(t) in memory for t in leaves(results[0])):
                raise Unstackable(f"{name} gives a view of a tensor")
            return stacks

        self.check_generators()
        batched = iter(outside(each, self._anchor, *given))
        self._generators = self._generators_now()
        if returned:
            return None if results[0] is None else returned[0]
        result = zip_trees(results[:1], lambda _: next(batched))
        return given[0].copy_(result) if kwargs.get("inplace") else result
