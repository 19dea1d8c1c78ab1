"""Running a user's code on private data, so that it remembers nothing of that."""

import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedcv.data.sites import Site
from fedcv.engine.client.frozen import is_shared, shared
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.snapshot import LIBRARIES, Snapshot, names_in
from fedcv.errors import require

_Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


class Isolation:
    """All that a module's code can reach, as it is now: its tensors, attributes, containers, hooks, closures, classes,
    globals and generators, and those of a site's data sets and the data module.

    It cannot see files, or what an extension in C keeps. What is too large to copy must not be written to.

    Args:
        others: Further objects to put back.
        ignored: Objects to leave out.
    """

    def __init__(self, resident: Resident, site: Site, others: Iterable[Any] = (), ignored: Iterable[Any] = ()) -> None:
        model = resident.model
        sources = resident.trainer.datamodule, site.train, site.validate, site.test
        package = type(model).__module__.partition(".")[0]
        data = _Data(
            (("the data", source) for source in sources), (*model.modules(), *resident.tensors().values()), package
        )
        roots = [("", root) for root in (model, *others)]
        self._state = _State(roots, (*data.samples, *ignored), package)
        self._parts = data, self._state

    def __enter__(self) -> None:
        """Generators of the code's own are seeded from Python's, or every entry would draw the same numbers."""
        for part in self._parts:
            for generator in part.generators:
                _seed(generator, random.getrandbits(63))
        for array in self._state.large_arrays:
            array.flags.writeable = False

    def __exit__(self, *_: object) -> None:
        for array in self._state.large_arrays:
            array.flags.writeable = True
        for part in self._parts:
            part.restore()
        for name, tensor, version in self._state.large_tensors:
            require(
                tensor._version == version,
                f"Differential privacy cannot undo a change to {name}, a tensor too large to copy. Make it a buffer.",
            )

    def changed(self) -> str | None:
        """Inside: the name of something that is no longer as it was."""
        return next(filter(None, (part.changed() for part in self._parts)), None)


class _State(Snapshot):
    """It also has parameters, slots, generators, and attributes that a class or a function does not have yet.

    Args:
        package: The module's. Of the installed packages, it follows the code of only this one.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]], apart_from: Iterable[Any], package: str) -> None:
        self._package = package
        self.generators: list[_Generator] = []
        self.large_tensors: list[tuple[str, Tensor, int]] = []
        self.large_arrays: list[np.ndarray] = []
        self._undo: list[Callable[[], object]] = []
        super().__init__(roots, with_code=False, apart_from=apart_from)

    def changed(self) -> str | None:
        return super().changed() or next((name for name, *_ in self._written()), None)

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        super().restore()

    def _record(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(value, _Generator):
            if not isinstance(value, random.SystemRandom):
                self.generators.append(value)
                self._undo.append(_rewinder(value))
            return ()
        if isinstance(value, FunctionType):
            return self._record_function(name, value)
        if isinstance(value, type):
            return self._record_class(value)
        require(
            not isinstance(value, Iterator) or hasattr(value, "write"),
            f"Differential privacy cannot cover {name or 'the module'}, an iterator, which could remember samples and "
            "cannot be wound back. Count with self.global_step or an attribute, and keep data in the DataLoader.",
        )
        if isinstance(value, np.ndarray) and value.size > self.most_values and value.flags.writeable:
            self.large_arrays.append(value)
        if isinstance(value, bytearray):
            self._undo.append(partial(value.__setitem__, slice(None), bytes(value)))
        found = [*super()._record(name, value), (name, type(value))]
        if isinstance(value, Tensor | dict | list) and hasattr(value, "__dict__"):
            found.append((f"{name}.", vars(value)))
        if hasattr(value, "__slots__") and self._is_users(type(value).__module__):
            members = (item for cls in type(value).__mro__ for item in vars(cls).items())
            slots = [key for key, member in members if isinstance(member, MemberDescriptorType)]
            self._forget_later(value, [key for key in slots if not hasattr(value, key)].__iter__)
            found += self._record_variables((f"{name}.{key}", value, key) for key in slots)
        return found

    def _record_empty(self, name: str, container: Any) -> None:
        super()._record_empty(name, container)
        if type(container) is OrderedDict:
            self._containers.append((f"{name}.", vars(container), dict(vars(container))))

    def _record_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.is_inference():
            return
        if isinstance(tensor, nn.Parameter):
            held = shared(tensor) if is_shared(tensor) else tensor.data.clone()
            self._values.append((name, tensor, tensor._version, tensor.data, held))
            self._record_variables([(f"the requires_grad of {name}", tensor, "requires_grad")])
            hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            self._undo.append(partial(_reset_hooks, tensor, [dict(held or {}) for held in hooks]))
            return
        super()._record_tensor(name, tensor)
        if self._values[-1][-1] is None:
            self.large_tensors.append((name, tensor, tensor._version))
        elif tensor.requires_grad:
            self._record_variables([(name, tensor, "grad")])
        elif not tensor._is_view():  # writing into it may have joined it to a graph
            self._undo.append(tensor.detach_)

    def _record_function(self, name: str, function: FunctionType) -> Iterable[tuple[str, Any]]:
        """Its closure and defaults, and what it names among its globals, and those of the user's other files."""
        if not self._is_users(function.__globals__.get("__name__")):
            return [(name, getattr(function, "__wrapped__", None))]
        code, scopes = function.__code__, [function.__globals__]
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        found = self._record_variables((key, cell, "cell_contents") for key, cell in cells if cell != CellType())
        for scope in scopes:
            if id(scope) not in self._seen:
                self._seen[id(scope)] = scope
                self._containers.append(("globals().", scope, dict(scope)))
            named = [(key, scope[key]) for key in names_in(code) if key in scope and not key.startswith("__")]
            files = (vars(v) for _, v in named if isinstance(v, ModuleType) and self._is_users(v.__name__))
            scopes += [file for file in files if not any(file is known for known in scopes)]
            found += named
        return [*found, (f"{name}.", vars(function)), (name, function.__defaults__), (name, function.__kwdefaults__)]

    def _record_class(self, cls: type) -> Iterable[tuple[str, Any]]:
        if not self._is_users(cls.__module__):
            return ()
        known = set(vars(cls))
        self._forget_later(cls, lambda: vars(cls).keys() - known)
        held = {key: value for key, value in vars(cls).items() if not key.startswith("_abc")}
        code = [getattr(value, "__func__", getattr(value, "fget", value)) for value in held.values()]
        plain = [key for key, value in held.items() if not key.startswith("__") and not hasattr(value, "__get__")]
        return [
            *self._record_variables((f"{cls.__name__}.{key}", cls, key) for key in plain),
            *((cls.__name__, part) for part in (*code, *cls.__bases__) if isinstance(part, FunctionType | type)),
        ]

    def _written(self) -> list[Any]:
        """The entries of the tensors that have other values now. A write through ``data`` shows in nothing else."""
        copied = (entry for entry in self._values if entry[-1] is not None)
        return [entry for entry in copied if not _equal(entry[1], entry[-1])]

    def _is_users(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in LIBRARIES or package in sys.stdlib_module_names:
            return False
        return package == self._package or "-packages" not in str(getattr(sys.modules.get(package), "__file__", ""))

    def _forget_later(self, owner: Any, added: Callable[[], Iterable[str]]) -> None:
        def forget() -> None:
            for key in filter(partial(hasattr, owner), added()):
                delattr(owner, key)

        self._undo.append(forget)


class _Data(_State):
    """What data sets, their transforms and a data module keep besides their samples.

    Attributes:
        samples: The tensors, arrays and containers that it takes for those.
    """

    most_items, most_values = 256, 2**14

    def __init__(self, roots: Iterable[tuple[str, Any]], apart_from: Iterable[Any], package: str) -> None:
        self.samples: list[Any] = []
        super().__init__(roots, apart_from, package)

    def restore(self) -> None:
        """It writes only what has changed, since data may lie in read-only memory."""
        everything, self._values = self._values, self._written()
        super().restore()
        self._values = everything

    def _record(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(value, DataLoader):
            return [(name, value.dataset), (name, value.collate_fn)]
        if isinstance(value, Dataset | LightningDataModule):
            if not self._is_users(type(value).__module__):  # it keeps nothing itself, but may wrap a user's
                self.samples += getattr(value, "tensors", ())
                return [(name, getattr(value, key, None)) for key in ("dataset", "datasets")]
            return [(f"{type(value).__name__}.", vars(value)), (name, type(value))]
        long = isinstance(value, list | tuple | dict) and len(value) > Snapshot.most_items
        if long or (isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) > self.most_values):
            self.samples.append(value)
            return ()
        return super()._record(name, value)


def _equal(one: Tensor, other: Any) -> bool:
    return torch.equal(one, other) or (one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True))


def _reset_hooks(parameter: Tensor, hooks: list[dict[int, Any]]) -> None:
    for now, then in zip((parameter._backward_hooks, parameter._post_accumulate_grad_hooks), hooks, strict=True):
        if now is not None and now != then:
            now.clear()
            now.update(then)


def _rewinder(generator: _Generator) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())  # type: ignore[arg-type]


def _seed(generator: _Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
