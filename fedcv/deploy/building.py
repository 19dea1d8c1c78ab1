"""Making a submitted run's trainer, model and data.

A submitted config is code, so it never reaches the command's parser, which takes some strings for classes to import,
files to read, or more YAML. Here each value must have the type of the argument that it is for, and a string stays one.
"""

import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from lightning.fabric import seed_everything
from lightning.pytorch import LightningDataModule, LightningModule

from fedcv.data.policy import Refusal
from fedcv.deploy.settings import options_of, own_options
from fedcv.errors import FedCVError, listing
from fedcv.run.configs import load_yaml
from fedcv.run.trainer import Trainer

SHIPPED = ("fedcv.video", "fedclust.comparison", "fedclust", "callbacks")
"""The packages whose public classes any run may name."""
_WHERE_THEY_FIT = ".device", ".encoder.batch_size"
"""An operator's options that are for whichever encoder a run has."""


class Parts(NamedTuple):
    trainer: Trainer
    model: LightningModule
    data: LightningDataModule | None


class Typed(str):
    """A value from the command line, which may be text or YAML."""


class _Misfit(Exception):
    """A value is not of one type. It may be of the next."""


class Builder:
    """It takes any class and any option, as a hub does from those who may write to its folder."""

    error: type[FedCVError] = FedCVError

    def build(self, config: dict[str, Any], **trainer: Any) -> Parts:
        """``trainer`` has options in place of the config's."""
        if extra := config.keys() - {"seed_everything", "trainer", "model", "data"}:
            raise self.error(f"A submitted config cannot have {listing(sorted(map(str, extra)))}.")
        seed = self._option("seed_everything", config.get("seed_everything"), int)
        seed_everything(seed, workers=True, verbose=False)
        options = self._arguments(Trainer, config.get("trainer", {}), "trainer")
        return Parts(
            Trainer(**options | trainer | {"seed": seed}),
            self._option("model", config.get("model"), LightningModule),
            self._option("data", config.get("data"), LightningDataModule | None),
        )

    def _find(self, path: str) -> Any:
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise self.error(f"The run names {path}, which cannot be imported here.") from error

    def _arguments(self, cls: type, given: Any, key: str) -> dict[str, Any]:
        kinds = options_of(cls)
        if not isinstance(given, dict) or given.keys() - kinds.keys():
            unknown = listing(name for name in given if name not in kinds) if isinstance(given, dict) else given
            raise self.error(f"{key}: {cls.__name__} has no option {unknown}.")
        return {name: self._option(f"{key}.{name}", value, kinds[name]) for name, value in given.items()}

    def _option(self, key: str, value: Any, kind: Any) -> Any:
        readings = [value]
        if isinstance(value, Typed):
            readings = [str(value)]
            with suppress(Exception):  # then it is text
                readings.insert(0, load_yaml(str(value)))
        for reading in readings:
            with suppress(_Misfit):
                return self._value(key, reading, kind)
        raise self.error(f"{key} cannot be {str(value)[:100]}: a standing federation takes only values of its type.")

    def _value(self, key: str, value: Any, kind: Any) -> Any:
        origin, inner = get_origin(kind) or kind, get_args(kind)
        if origin in (Union, UnionType):
            for one in sorted(inner, key=lambda one: one is not type(value)):
                with suppress(_Misfit):
                    return self._value(key, value, one)
        elif origin is Any or type(value) is origin in (NoneType, bool, int, float, str):
            return value
        elif origin is float and type(value) is int:
            return float(value)
        elif origin is Literal and value in inner:
            return value
        elif isinstance(value, list) and origin in (list, tuple, set, Sequence):
            kinds = inner if origin is tuple and inner and ... not in inner else [(*inner, Any)[0]] * len(value)
            if len(kinds) == len(value):
                items = [self._value(key, item, one) for item, one in zip(value, kinds, strict=True)]
                return items if origin is Sequence else origin(items)
        elif isinstance(value, dict) and origin in (dict, Mapping):
            return {name: self._value(key, item, (Any, *inner)[-1]) for name, item in value.items()}
        elif isinstance(value, str) and origin in (type, Callable):
            return self._find(value)
        elif inspect.isclass(origin):
            return self._instance(key, value, origin)
        raise _Misfit

    def _instance(self, key: str, value: Any, base: type) -> Any:
        if isinstance(value, str) and issubclass(base, os.PathLike):
            return Path(value)
        if isinstance(value, str) and issubclass(base, Enum) and value in base.__members__:
            return base[value]
        if isinstance(value, dict) and "class_path" not in value and is_dataclass(base):
            return base(**self._arguments(base, value, key))
        named = isinstance(value, dict) and isinstance(value.get("class_path"), str)
        if named and value.keys() <= {"class_path", "init_args"} and base.__module__ != "builtins":
            cls = self._find(value["class_path"])
            if inspect.isclass(cls) and issubclass(cls, base):
                return cls(**self._arguments(cls, value.get("init_args", {}), key))
        raise _Misfit


class SiteBuilder(Builder):
    """It takes only what a site's operator allows. A class that it refuses is not imported.

    Args:
        classes: Those that the operator has listed, besides the shipped ones.
        options: The operator's, by dotted name. Those that belong to a machine are set. Any other option of the data is
            a condition: a run must have the same.
    """

    error = Refusal

    def __init__(self, classes: Collection[str], options: Mapping[str, Any]) -> None:
        self._classes, self._options = classes, options
        self._unmet = {key for key in options if key.startswith("data.") and not key.endswith(_WHERE_THEY_FIT)}

    def build(self, config: dict[str, Any], **trainer: Any) -> Parts:
        parts = super().build(config, **trainer)
        if self._unmet:
            unmet = listing(sorted(self._unmet))
            raise Refusal(f"This site sets {unmet}, which the run's data lacks, or sets otherwise.")
        return parts

    def trainer(self) -> Trainer:
        """One with the site's own options alone, which shows any mistake in them."""
        return Trainer(**self._arguments(Trainer, {}, "trainer"))

    def _find(self, path: str) -> Any:
        if path in self._classes:
            return super()._find(path)
        module, _, name = path.rpartition(".")
        home = next((package for package in SHIPPED if f"{module}.".startswith(f"{package}.")), None)
        if (found := home and shipped_class(home, name)) and f"{found.__module__}.".startswith(f"{module}."):
            return found
        raise Refusal(
            f"The run names {path[:200]}, which fedcv does not ship. To permit that, the site must list it in "
            "--allow_classes."
        )

    def _arguments(self, cls: type, given: Any, key: str) -> dict[str, Any]:
        kinds, own = options_of(cls), own_options(cls)
        ours = next((options_of(base) for base in cls.__mro__ if base.__module__.startswith(SHIPPED)), {})
        for name, value in given.items() if isinstance(given, dict) else ():
            if name in own:
                raise Refusal(f"A submitted config cannot set {key}.{name}, which is each site's own choice.")
            if value is not None and _is_open(ours.get(name)):
                raise Refusal(f"A submitted config cannot set {key}.{name}, which fedcv would pass to a library.")
        arguments = super()._arguments(cls, given, key)
        if str(self._options.get(f"{key}.class_path")).rpartition(".")[2] == cls.__name__:
            self._unmet.discard(f"{key}.class_path")
        for name in (name for name in kinds if f"{key}.{name}" in self._options):
            option = f"{key}.{name}"
            if name in own or option.endswith(_WHERE_THEY_FIT):
                arguments[name] = self._own(option, kinds[name])
            if option in self._unmet and (name in own or arguments.get(name) == self._own(option, kinds[name])):
                self._unmet.discard(option)
        return arguments

    def _own(self, option: str, kind: Any) -> Any:
        """A fault in it is not the run's, and is not told to the hub, since it may name a file."""
        return Builder()._option(option, self._options[option], kind)


def shipped_class(package: str, name: str) -> type | None:
    module = importlib.import_module(package)
    # A class of the working folder's callbacks.py takes the place of ours, and looking for it would run that file.
    ours = name in module.__all__ and (package != "callbacks" or name in vars(module))
    return found if ours and inspect.isclass(found := getattr(module, name)) else None


def _is_open(kind: Any) -> bool:
    """Whether a type says nothing of some of a value."""
    return kind is Any or any(map(_is_open, get_args(kind)))
