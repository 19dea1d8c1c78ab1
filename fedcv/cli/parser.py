"""Lightning's argument parser, with shipped configs and short errors."""

import difflib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml
from jsonargparse import ActionConfigFile, set_loader
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from fedcv.data.partition import Partitioner
from fedcv.engine.callback import Callback
from fedcv.errors import FedCVError
from fedcv.run.configs import find_config, load_yaml, read_configs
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
set_loader("fedcv", load_yaml, (yaml.YAMLError,))


class Parser(LightningArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"parser_mode": "fedcv", **kwargs})
        self.former_defaults = False
        """Whether a config for data brings the recipe that it brought in fedcv 0.1.0."""
        self.also_describe: list[tuple[str, str]] = []
        """Classes whose options the help lists, by key, although a config has yet to choose them."""

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        text = super().format_help(*args, **kwargs)
        for key, name in self.also_describe:
            parser = Parser(add_help=False, usage="", description=None)
            parser.add_class_arguments(pkgutil.resolve_name(name), key)
            text += f"\nWith --{key} {name}: " + parser.format_help().partition("\n\n")[2].lstrip()
        return text

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise as_mistake(message, ex)


def as_mistake(message: str, error: BaseException | None) -> FedCVError:
    """Our own error if jsonargparse has wrapped one, or else its message without the list of types that it tried."""
    while error is not None and not isinstance(error, FedCVError):
        error = error.__cause__ or error.__context__
    return error or FedCVError(_reword(message))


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
            try:
                for options in ({"trainer": cleared}, content) if cleared else (content,):
                    self.apply_config(parser, namespace, self.dest, json.dumps(options, ensure_ascii=False))
            except (FedCVError, TypeError) as error:
                raise FedCVError(f"{path}: {error}") from None


def _reword(message: str) -> str:
    unknown = re.search(r"(?:[Oo]ption '|[Uu]nrecognized arguments: --)([\w.]+)", message)
    if not unknown or not re.search("accept|ecognized", message):
        lines = [line.strip(" -") for line in message.splitlines()]
        noise = (
            "Does not validate",
            "Subtypes:",
            "Errors:",
            "Given value type",
            "Given value: Namespace",
            "Given value: [Namespace",
            "Expected a <class 'NoneType'>",
        )
        return re.sub(r"<class '(\w+)'>", r"\1", " ".join(line for line in lines if not line.startswith(noise)))
    options = {name: name for name in ("config", "ckpt_path", "seed_everything", "print_config", *_OWNERS)}
    for key, base in reversed(_OWNERS.items()):
        options |= {name: f"{key}.{name}" for cls in _family(base) for name in inspect.signature(cls).parameters}
    near = difflib.get_close_matches(unknown[1].rpartition(".")[2], options, n=1)
    hint = f" Did you mean --{options[near[0]]}?" if near else ""
    if unknown[1] in options:
        hint = (
            " It belongs to another class, or comes before the --config that chooses its class. Note that "
            "--trainer.callbacks.NAME reaches only the last callback."
        )
    return f"There is no option {unknown[1]}.{hint}"


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
