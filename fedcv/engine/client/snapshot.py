"""What Python objects held at one moment, to notice that a step has changed them, or to put them back."""

import logging
import random
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from functools import cache, partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedcv.engine.client.frozen import address
from fedcv.engine.client.lightning_api import TrainerStandIn
from fedcv.engine.scores import Recorder

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_OF_HOOKS = {dict, OrderedDict, set}
_CONTAINERS, _DATA = (dict, list, tuple, set, deque), (DataLoader, Dataset, LightningDataModule)
_NOT_STATE = (type, ModuleType, logging.Logger, *_DATA, TrainerStandIn, Recorder)
_HIDDEN_STATE = (Iterator, torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
LIBRARIES = {"builtins", "abc", "torch", "lightning", "torchmetrics", "fedcv", "fedclust", "numpy"}


class Snapshot:
    """It follows attributes and containers. It has the values of buffers and other tensors, but not of parameters.

    Args:
        roots: Objects, each with the name by which a message would call it.
        with_code: Also follow closures, class attributes, and the globals that the objects' methods name.
        apart_from: Objects to leave out.

    Attributes:
        tensors: All that it found, parameters apart.
        opaque: Whether it met data, or a container too large to search, whose changes it would miss.
        hidden: The name of something with a state that it cannot read, such as an iterator, if there is one.
    """

    # Anything larger is taken for data: it is neither searched nor copied.
    most_items, most_values = 10_000, 2**22

    def __init__(
        self, roots: Iterable[tuple[str, Any]], with_code: bool = True, apart_from: Iterable[Any] = ()
    ) -> None:
        self._with_code, self._seen = with_code, {id(value): value for value in apart_from}
        self._containers: list[tuple[str, Any, Any]] = []
        self._variables: list[tuple[str, Any, str, Any]] = []
        self._values: list[tuple[str, Tensor, int, Tensor, Tensor | None]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self.tensors: list[Tensor] = []
        self.hidden: str | None = None
        self.opaque = False
        pending = deque(roots)
        while pending:
            name, value = pending.popleft()
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                if type(value) in _OF_HOOKS and not value:  # every layer has a dozen
                    self._record_empty(name, value)
                    continue
                pending.extend(self._record(name, value))

    def holds(self, value: object) -> bool:
        return id(value) in self._seen

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, container, held in self._containers:
            if (container or held) and not _same(container, held):
                if not name.endswith("."):
                    return name
                return name + next(k for k in (*container, *held) if container.get(k, self) is not held.get(k, self))
        for name, owner, key, value in self._variables:
            if getattr(owner, key, self) is not value:
                return name
        for name, tensor, version, _, _ in self._values:
            if tensor._version != version:
                return name
        return next((name for name, array, held in self._arrays if array.tobytes() != held.tobytes()), None)

    def restore(self) -> None:
        for _, container, held in self._containers:
            if (container or held) and not _same(container, held):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(held)
        for _, owner, key, value in self._variables:
            if getattr(owner, key, self) is not value:
                setattr(owner, key, value)
        for _, tensor, _, data, held in self._values:
            if held is not None:
                tensor.data = data if address(data) == address(held) else data.copy_(held)
        for _, array, values in self._arrays:
            array[...] = values

    def _record(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Note what an object holds, and return the objects that it leads to."""
        if isinstance(value, _DATA) or (isinstance(value, _CONTAINERS) and len(value) > self.most_items):
            self.opaque = True
        if isinstance(value, dict):
            self._containers.append((name, value, dict(value)))
            if name.endswith("."):
                return [(f"{name}{key}", item) for key, item in value.items() if type(item) not in _PLAIN]
            return [(name, item) for item in value.values()] if 0 < len(value) <= self.most_items else ()
        if isinstance(value, list | tuple | set | deque):
            if not isinstance(value, tuple):
                self._containers.append((name, value, list(value)))
            return [(name, item) for item in value] if len(value) <= self.most_items else ()
        if isinstance(value, Tensor):
            self._record_tensor(name, value)
        elif isinstance(value, np.ndarray):
            if value.size <= self.most_values and value.flags.writeable:
                self._arrays.append((name, value, value.copy()))
            self.opaque |= value.size > self.most_values
        elif isinstance(value, MethodType):
            return [(name, value.__self__), (name, value.__func__)]
        elif isinstance(value, partial):
            return [(name, (value.func, value.args, value.keywords))]
        elif isinstance(value, FunctionType):
            return self._record_variables(_variables_of(value)) if self._with_code else ()
        elif isinstance(value, _HIDDEN_STATE) and not hasattr(value, "write"):
            self.hidden = self.hidden or name
        elif hasattr(value, "__dict__") and not isinstance(value, _NOT_STATE):
            own = type(value).__name__ if isinstance(value, nn.Module) else name
            shared = self._record_variables(_class_variables(value.__class__)) if self._with_code else []
            return [(f"{own}.", vars(value)), *shared]
        return ()

    def _record_empty(self, name: str, container: Any) -> None:
        self._containers.append((name, container, {}))

    def _record_tensor(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, nn.Parameter) and not tensor.is_inference():
            self.tensors.append(tensor)
            copied = tensor.layout == torch.strided and 0 not in tensor.stride() and tensor.is_leaf
            copied = copied and (tensor.numel() <= self.most_values or name.endswith("._buffers"))
            self._values.append((name, tensor, tensor._version, tensor.data, tensor.data.clone() if copied else None))

    def _record_variables(self, variables: Iterable[tuple[str, Any, str]]) -> list[tuple[str, Any]]:
        found = [(name, owner, key, getattr(owner, key, self)) for name, owner, key in variables]
        self._variables += (found := [entry for entry in found if entry[3] is not self])
        return [(name, value) for name, _, _, value in found]


def _same(container: Any, held: Any) -> bool:
    if len(container) != len(held):
        return False
    same = all(map(is_, container, held))
    return same and (not isinstance(held, dict) or all(map(is_, container.values(), held.values())))


def _is_a_librarys(code: type | FunctionType) -> bool:
    return (code.__module__ or "").partition(".")[0] in LIBRARIES


@cache
def _class_variables(cls: type) -> list[tuple[str, Any, str]]:
    return [
        (f"{owner.__name__}.{key}", owner, key)
        for owner in cls.__mro__
        if not _is_a_librarys(owner)
        for key, value in vars(owner).items()
        if not key.startswith(("__", "_abc")) and (isinstance(value, FunctionType) or not hasattr(value, "__get__"))
    ]


class _Globals:
    """A module's globals as attributes."""

    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


def _variables_of(function: FunctionType) -> list[tuple[str, Any, str]]:
    if _is_a_librarys(function):
        return []
    code, scope = function.__code__, _Globals(function)
    cells: Iterable[tuple[str, CellType]] = zip(code.co_freevars, function.__closure__ or (), strict=True)
    names = [name for name in names_in(code) if not name.startswith("__")]
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    settings = [
        (f"{owner}.{name}", module, name)
        for owner, module in named.items()
        if isinstance(module, ModuleType) and module.__name__.partition(".")[0] not in LIBRARIES
        for name in names
        if name in vars(module) and (type(value := vars(module)[name]) in _PLAIN or isinstance(value, Tensor))
    ]
    filled = [(name, cell, "cell_contents") for name, cell in cells if _is_filled(cell)]
    return [*filled, *((name, scope, name) for name in named), *settings]


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that some code names."""
    return frozenset(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
