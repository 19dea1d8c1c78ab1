"""Which options belong to a run, so that the server and the sites must agree on them, and which to one machine."""

import inspect
import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args, get_type_hints

from lightning.pytorch import LightningDataModule

from fedcv.run.trainer import Trainer
from fedcv.system.version import __version__

_LOCAL_TRAINER_OPTIONS = (
    *("run_dir", "overwrite", "logger", "enable_progress_bar", "checkpoint_every", "keep_checkpoints"),
    *("accelerator", "devices", "num_nodes", "precision", "stack_clients", "state_memory_mb", "partitioner"),
    *("evaluate_every", "monitor", "patience", "monitor_mode", "replay", "init_from", "site_policy", "clock"),
)
_NAMED_AS_LOCAL = re.compile(r"(.+_)?(path|dir|root|folder|file|workers)s?")
VERSION = "the version of fedcv"


def shared_settings(config: dict[str, Any], data: LightningDataModule | None, send_embeddings: bool) -> dict[str, Any]:
    """Those of a run's config, by dotted name."""
    local = [f"trainer.{name}" for name in _LOCAL_TRAINER_OPTIONS]
    local += [f"data.{name}" for name in getattr(data, "local_options", ())]
    settings = {VERSION: __version__, "send_embeddings": send_embeddings}
    for key, value in _flatten(config, ""):
        owner, _, name = key.partition(".")
        named_so = owner in ("data", "model") and _NAMED_AS_LOCAL.fullmatch(name)
        if not named_so and not any(key == known or key.startswith(f"{known}.") for known in local):
            settings[key] = value
    return settings


def for_sites(config: dict[str, Any]) -> dict[str, Any]:
    """A run's config as standing sites get it: without the options that each sets for itself."""

    def without(value: Any, cls: type | None = None) -> Any:
        if isinstance(value, list):
            return [without(item) for item in value]
        if cls is not None:
            own = own_options(cls)
            return {name: without(item) for name, item in value.items() if name not in own}
        if isinstance(value, dict) and "class_path" in value:
            return value | {"init_args": without(value.get("init_args", {}), pkgutil.resolve_name(value["class_path"]))}
        return value

    return {key: without(value, Trainer if key == "trainer" else None) for key, value in config.items()}


def own_options(cls: type) -> set[str]:
    """Those of a class that only a standing site's operator sets: files, devices, and how the data is read."""
    listed = _LOCAL_TRAINER_OPTIONS if cls is Trainer else getattr(cls, "local_options", ())
    found = {name for name, kind in options_of(cls).items() if _NAMED_AS_LOCAL.fullmatch(name) or _holds_a_path(kind)}
    return found | {"device", *listed} - {"encoder"}  # a run chooses its encoder, but not that one's device


def options_of(cls: type) -> dict[str, Any]:
    """The types of a class's arguments, by name, with those that it passes on to its bases."""
    found: dict[str, Any] = {}
    for constructor in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        kinds = {}
        with suppress(NameError):  # it imports some only for a type checker
            kinds = get_type_hints(constructor)
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        found |= {name: kinds.get(name, Any) for name in named if name not in found}
        if all(p.kind != p.VAR_KEYWORD for p in parameters):
            break
    return found


def _holds_a_path(kind: Any) -> bool:
    kinds = getattr(kind, "__origin__", None), kind
    return any(inspect.isclass(one) and issubclass(one, os.PathLike) for one in kinds) or any(
        map(_holds_a_path, get_args(kind))
    )


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        names = [item.get("class_path", item.get("name")) if isinstance(item, dict) else item for item in value]
        yield key, names
        value = {str(number): item for number, item in enumerate(value)}
    if not isinstance(value, dict):
        yield key, value
        return
    for name, item in value.items():
        yield from _flatten(item, key if name == "init_args" else f"{key}.{name}".lstrip("."))
