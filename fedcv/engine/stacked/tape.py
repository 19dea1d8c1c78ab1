"""A CPU's counterpart of a CUDA graph: the operators that a pass ran, to run again without the code around them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fedcv.engine.stacked.trees import leaves
from fedcv.system.devices import Recording

_aten = torch.ops.aten
_CHANGES_MEMORY = (_aten.resize_.default, _aten.resize_as_.default, *(getattr(_aten.set_, o) for o in _aten.set_))


class _Made(NamedTuple):
    """An earlier operator's result, or a view of it with this size, stride and offset."""

    slot: int
    view: tuple[Any, ...] | None


class _Operation(NamedTuple):
    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    places: list[int]
    """Where ``args`` holds results."""
    slots: list[int | None]
    last_uses: list[int]


def record(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Recording:
    """Run a function. A replay gets other arguments, and reads and writes all other tensors where the function did."""
    with _Tape(arguments := list(map(_packed, arguments))) as tape:
        results = function(arguments)
    wanted = [tape.refer(tensor) for tensor in results]
    if tape.obstacle:
        return Recording(results, None, tape.obstacle)
    operations, count = tape.operations, len(tape.last_use)
    for slot, number in enumerate(tape.last_use):
        if number < len(operations):
            operations[number].last_uses.append(slot)

    def replay(given: list[Tensor]) -> list[Tensor]:
        with torch._C._AutoDispatchBelowADInplaceOrView():  # neither gradients nor versions are kept
            return run([x if x.is_contiguous() and not x.storage_offset() else _packed(x) for x in given])

    def run(values: list[Any]) -> list[Tensor]:
        values += [None] * (count - len(values))
        for operator, args, kwargs, places, slots, last_uses in operations:
            args = args.copy()
            for place in places:
                args[place] = _value(args[place], values)
            found = operator(*args, **kwargs)
            for slot, tensor in zip(slots, (found,) if type(found) is Tensor else found or (), strict=False):
                if slot is not None:
                    values[slot] = tensor
            for slot in last_uses:
                values[slot] = None
        return _value(wanted, values)

    return Recording(results, replay, None)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _value(argument: Any, values: list[Tensor]) -> Any:
    if type(argument) is _Made:
        return values[argument.slot].as_strided(*argument.view) if argument.view else values[argument.slot]
    return [_value(part, values) for part in argument] if type(argument) is list else argument


class _Tape(TorchDispatchMode):
    """It knows tensors by their memory, so views need no operator. It keeps no result alive: autograd would copy it."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.last_use: list[int] = []
        self.obstacle: str | None = None
        self._made: dict[StorageWeakRef, tuple[int, tuple[Any, ...], torch.dtype]] = {}
        for argument in arguments:
            self._add(argument)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        found = func(*args, **(kwargs := kwargs or {}))
        given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = list(found) if isinstance(found, list | tuple) else [found]
        tensors = [tensor for tensor in outputs if isinstance(tensor, Tensor)]
        if not _is_repeatable(func, given + tensors, kwargs):
            self.obstacle = f"{func.name()} cannot be repeated on other values"
        if self.obstacle or torch.Tag.inplace_view in func.tags:
            return found
        memory = {_memory(tensor) for tensor in given}
        if func is _aten.lift_fresh.default:  # torch.tensor(...), which the pass may go on to change
            func, args, memory = _aten.clone.default, (found.clone(),), set()
        if func._schema.is_mutable or any(_memory(tensor) not in memory for tensor in tensors):
            referred = [self.refer(argument) for argument in args]
            places = [place for place, argument in enumerate(referred) if type(argument) in (_Made, list)]
            slots = [self._add(t) if isinstance(t, Tensor) and _memory(t) not in memory else None for t in outputs]
            self.operations.append(_Operation(func._op, referred, kwargs, places, slots, []))
        return found

    def refer(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple) and any(isinstance(part, Tensor) for part in argument):
            return [self.refer(part) for part in argument]
        if not isinstance(argument, Tensor):
            return tuple(argument) if isinstance(argument, list) else argument
        if (made := self._made.get(_memory(argument))) is None:
            return argument.detach()
        slot, view, dtype = made
        if dtype != argument.dtype:
            self.obstacle = "a step views a tensor as another type"
        self.last_use[slot] = len(self.operations)
        return _Made(slot, None if view == _view(argument) else _view(argument))

    def _add(self, tensor: Tensor) -> int | None:
        if _memory(tensor) in self._made:
            return None
        self._made[_memory(tensor)] = len(self.last_use), _view(tensor), tensor.dtype
        self.last_use.append(len(self.operations))
        return len(self.last_use) - 1


def _is_repeatable(func: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    if any(t.layout != torch.strided or t.is_complex() or t.is_neg() or t._is_zerotensor() for t in tensors):
        return False
    if func is _aten.index.Tensor:
        return all(tensor.dtype not in (torch.bool, torch.uint8) for tensor in tensors[1:-1])
    by_values = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
    return not (by_values or func in _CHANGES_MEMORY or any(isinstance(leaf, Tensor) for leaf in leaves(kwargs)))


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
