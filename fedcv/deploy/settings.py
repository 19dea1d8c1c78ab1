"""The options on which the server and the sites must agree."""

import re
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule

from fedcv.system.version import __version__

_LOCAL_TRAINER_OPTIONS = (
    *("run_dir", "overwrite", "logger", "enable_progress_bar", "checkpoint_every", "keep_checkpoints"),
    *("accelerator", "devices", "num_nodes", "precision", "stack_clients", "state_memory_mb", "partitioner"),
    *("evaluate_every", "monitor", "patience", "monitor_mode", "replay", "init_from", "site_policy", "clock"),
)
_NAMED_AS_LOCAL = re.compile(r"(.+_)?(path|dir|root|folder|file|workers)s?")


def shared_settings(config: dict[str, Any], data: LightningDataModule | None, send_embeddings: bool) -> dict[str, Any]:
    """Those of a run's config, by dotted name."""
    local = [f"trainer.{name}" for name in _LOCAL_TRAINER_OPTIONS]
    local += [f"data.{name}" for name in getattr(data, "local_options", ())]
    settings = {"the version of fedcv": __version__, "send_embeddings": send_embeddings}
    for key, value in _flatten(config, ""):
        owner, _, name = key.partition(".")
        named_so = owner in ("data", "model") and _NAMED_AS_LOCAL.fullmatch(name)
        if not named_so and not any(key == known or key.startswith(f"{known}.") for known in local):
            settings[key] = value
    return settings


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
