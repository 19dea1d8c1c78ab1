"""Lightning's argument parser, with shipped configs and short errors."""

import inspect
import json
import pkgutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ActionConfigFile
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from fedcv.cli.options import config_help, no_such_option
from fedcv.cli.plain import own_error, shortened, unknown_option
from fedcv.data.partition import Partitioner
from fedcv.engine.callback import Callback
from fedcv.errors import FedCVError, listing, require
from fedcv.run.configs import find_config, read_configs
from fedcv.run.trainer import Trainer
from fedcv.storage.names import with_current_paths
from fedcv.storage.run_folder import RunFolder
from fedcv.video import Encoder

_CALLBACKS = "trainer.callbacks"
_OWNERS: dict[str, type] = {
    "trainer": Trainer,
    "model": LightningModule,
    "data": LightningDataModule,
    "trainer.callbacks": Callback,
    "trainer.partitioner": Partitioner,
    "data.encoder": Encoder,
}


class _Precision:
    """``precision: auto`` beside a config's callbacks is that method's own.

    It yields to a precision that the user has set, and ends where another method replaces the callbacks or the phases.
    """

    def __init__(self) -> None:
        self.is_the_users = False
        self._within: set[Path] | None = None

    def adjusted(self, trainer: dict[str, Any], begun: set[Path], path: Path) -> dict[str, Any]:
        """A config's options for the trainer. ``begun`` are the files of this ``--config`` so far."""
        if trainer.get("precision") == "auto" and trainer.keys() & {"callbacks", "callbacks+"}:
            self._within = None if self.is_the_users else set(begun)
            return {key: value for key, value in trainer.items() if key != "precision" or not self.is_the_users}
        if "precision" in trainer:
            self.is_the_users = True
        another = self._within is not None and path not in self._within  # one that includes it is a variant of it
        if another and not self.is_the_users and trainer.keys() & {"callbacks", "phases"}:
            self._within = None
            return trainer | {"precision": "32-true"}
        return trainer


class Parser(LightningArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"parser_mode": "fedcv", **kwargs})
        self.precision = _Precision()

    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        self.precision = _Precision()
        return super().parse_args(*args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise as_mistake(message, ex)


def as_mistake(message: str, error: BaseException | None) -> FedCVError:
    """Our own error if jsonargparse has wrapped one, or else its message without the list of types that it tried."""
    return own_error(error) or FedCVError(_reword(message))


class ConfigAction(ActionConfigFile):
    """``--config``, by path or by the name of a shipped config."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        begun: set[Path] = set()
        for path, content in list(read_configs(find_config(values))):
            begun.add(path)
            folder = RunFolder(path.parent)
            if path == folder.config and folder.holds_run_config():
                # A run's own config means that run, wherever its folder has been moved.
                content["trainer"] = {**content.get("trainer", {}), "run_dir": str(folder.path)}
            # A list replaces the one before. Unless that is cleared, jsonargparse merges them when equally long.
            if isinstance(trainer := content.get("trainer"), dict):
                content["trainer"] = parser.precision.adjusted(trainer, begun, path)
            cleared = {key: None for key in ("phases", "callbacks") if isinstance(trainer, dict) and key in trainer}
            before = _protections(namespace)
            try:
                for options in ({"trainer": cleared}, content) if cleared else (content,):
                    text = with_current_paths(json.dumps(options, ensure_ascii=False))
                    self.apply_config(parser, namespace, self.dest, text)
            except (FedCVError, TypeError) as error:
                raise FedCVError(f"{path}: {error}") from None
            if lost := before - _protections(namespace):
                raise FedCVError(
                    f"{path} replaces the callbacks before it, and would drop {min(lost)}. Give that overlay after it."
                )


def add_run_options(parser: LightningArgumentParser) -> None:
    parser.add_argument("-c", "--config", action=ConfigAction, help=config_help())
    parser.add_class_arguments(Trainer, "trainer", instantiate=True, skip={"seed"})
    parser.add_subclass_arguments(LightningModule, "model", fail_untyped=False, required=False)
    parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False, required=False)
    action = parser._option_string_actions[f"--{_CALLBACKS}"]
    action.__class__ = type("CallbacksAction", (_ToItsCallback, type(action)), {})
    action = parser._option_string_actions["--trainer.precision"]
    action.__class__ = type("PrecisionAction", (_NotesPrecision, type(action)), {})
    assert parser.groups is not None
    parser.groups["model"].title, parser.groups["data"].title = "The client module", "The data"


class _ToItsCallback:
    """``--trainer.callbacks.NAME`` reaches the last callback that has it, and ``CLASS.NAME`` the one of that class."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str) -> None:
        apply = super().__call__  # type: ignore[misc]  # which reaches the last one
        callbacks, key = list(namespace.get(_CALLBACKS) or ()), flag.removeprefix(f"--{_CALLBACKS}.")
        first, _, rest = key.removeprefix("init_args.").partition(".")
        named = [i for i, one in enumerate(callbacks) if rest and str(one.get("class_path")).endswith(f".{first}")]
        owners = named or [i for i, one in enumerate(callbacks) if key != flag and first in options_of(one)]
        if not owners:
            require(
                key == flag or callbacks or first == "class_path",
                f"There is no option {flag[2:]}: no callback is set before it.",
            )
            apply(parser, namespace, value, flag)
            return
        namespace[_CALLBACKS] = callbacks[: owners[-1] + 1]
        apply(parser, namespace, value, f"--{_CALLBACKS}.{rest}" if named else flag)
        namespace[_CALLBACKS] = [*namespace[_CALLBACKS], *callbacks[owners[-1] + 1 :]]


class _NotesPrecision:
    def __call__(self, parser: Any, *given: Any) -> None:
        parser.precision.is_the_users = True
        super().__call__(parser, *given)  # type: ignore[misc]


def options_of(spec: Any) -> list[str]:
    """The names of the arguments of a class that a config has chosen."""
    cls = pkgutil.resolve_name(spec["class_path"])
    owners = (base for base in cls.__mro__ if "__init__" in vars(base))
    names: list[str] = []
    for signature in (inspect.signature(base.__init__) for base in owners):
        names += [
            name for name, p in signature.parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        ][1:]
        if all(p.kind != p.VAR_KEYWORD for p in signature.parameters.values()):
            break
    return names


def _protection(callback: Any) -> str | None:
    """The name of a callback in a config, if it is one that the sites' privacy rests on."""
    name = str(callback.get("class_path")).rpartition(".")[2] if hasattr(callback, "get") else ""
    return name if name in ("SampleDP", "ClientDP", "SecureSum") else None


def _protections(namespace: Any) -> set[str]:
    return set(filter(None, map(_protection, namespace.get("trainer.callbacks") or ())))


def _reword(message: str) -> str:
    if (unknown := unknown_option(message)) is None:
        return shortened(message)
    options = {name: name for name in ("config", "ckpt_path", "seed_everything", "print_config", *_OWNERS)}
    classes: dict[str, set[str]] = defaultdict(set)
    for key, base in reversed(_OWNERS.items()):
        for cls in _family(base):
            for name in inspect.signature(cls).parameters:
                options[name] = f"{key}.{name}"
                classes[name].add(cls.__name__)
    if unknown not in classes:
        return no_such_option(unknown, options)
    return (
        f"There is no option {unknown}. It belongs to another class ({listing(sorted(classes[unknown]))}), or comes "
        "before the --config that chooses its class."
    )


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
