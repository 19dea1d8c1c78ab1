"""Lightning's argument parser, with shipped configs and short errors."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, NoReturn

from jsonargparse import ActionConfigFile
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from fedcv.cli.options import no_such_option
from fedcv.cli.plain import own_error, shortened, unknown_option
from fedcv.data.partition import Partitioner
from fedcv.engine.callback import Callback
from fedcv.errors import FedCVError
from fedcv.run.configs import find_config, read_configs
from fedcv.run.trainer import Trainer
from fedcv.storage.run_folder import RunFolder
from fedcv.video import Encoder

_OWNERS: dict[str, type] = {
    "trainer": Trainer,
    "model": LightningModule,
    "data": LightningDataModule,
    "trainer.callbacks": Callback,
    "trainer.partitioner": Partitioner,
    "data.encoder": Encoder,
}


class Parser(LightningArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"parser_mode": "fedcv", **kwargs})
        self.former_defaults = False
        """Whether a config for data brings the recipe that it brought in fedcv 0.1.0."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise as_mistake(message, ex)


def as_mistake(message: str, error: BaseException | None) -> FedCVError:
    """Our own error if jsonargparse has wrapped one, or else its message without the list of types that it tried."""
    return own_error(error) or FedCVError(_reword(message))


class ConfigAction(ActionConfigFile):
    """``--config``, by path or by the name of a shipped config."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        for path, content in read_configs(find_config(values), former=parser.former_defaults):
            folder = RunFolder(path.parent)
            if path == folder.config and folder.holds_run_config():
                # A run's own config means that run, wherever its folder has been moved.
                content["trainer"] = {**content.get("trainer", {}), "run_dir": str(folder.path)}
            # A list replaces the one before. Unless that is cleared, jsonargparse merges them when equally long.
            trainer = content.get("trainer")
            cleared = {key: None for key in ("phases", "callbacks") if isinstance(trainer, dict) and key in trainer}
            before = _protections(namespace)
            try:
                for options in ({"trainer": cleared}, content) if cleared else (content,):
                    self.apply_config(parser, namespace, self.dest, json.dumps(options, ensure_ascii=False))
            except (FedCVError, TypeError) as error:
                raise FedCVError(f"{path}: {error}") from None
            if lost := before - _protections(namespace):
                raise FedCVError(
                    f"{path} replaces the callbacks before it, and would drop {min(lost)}. Give that overlay after it."
                )


def protection(callback: Any) -> str | None:
    """The name of a callback in a config, if it is one that the sites' privacy rests on."""
    name = str(callback.get("class_path")).rpartition(".")[2] if hasattr(callback, "get") else ""
    return name if name in ("SampleDP", "ClientDP", "SecureSum") else None


def _protections(namespace: Any) -> set[str]:
    return set(filter(None, map(protection, namespace.get("trainer.callbacks") or ())))


def _reword(message: str) -> str:
    if (unknown := unknown_option(message)) is None:
        return shortened(message)
    options = {name: name for name in ("config", "ckpt_path", "seed_everything", "print_config", *_OWNERS)}
    for key, base in reversed(_OWNERS.items()):
        options |= {name: f"{key}.{name}" for cls in _family(base) for name in inspect.signature(cls).parameters}
    if unknown not in options:
        return no_such_option(unknown, options)
    return (
        f"There is no option {unknown}. It belongs to another class, or comes before the --config that chooses its "
        "class. Note that --trainer.callbacks.NAME reaches only the last callback."
    )


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
