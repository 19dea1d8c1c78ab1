"""Lightning's argument parser, with shipped configs and short errors."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from jsonargparse import ActionConfigFile
from lightning.pytorch.cli import LightningArgumentParser

from fedcv.cli.configs import find_config, read_config
from fedcv.engine.run_folder import RunFolder
from fedcv.errors import FedCVError, suggestion


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # jsonargparse tries the types of a union in turn, and moves on after a ValueError, which this is.
        cause: BaseException | None = ex
        while cause is not None and not isinstance(cause, FedCVError):
            cause = cause.__cause__ or cause.__context__
        raise cause or FedCVError(self._shorten(message))

    def _shorten(self, message: str) -> str:
        if unknown := re.match(r"Unrecognized arguments: --([\w.]+)", message, re.IGNORECASE):
            return f"There is no option --{unknown[1]}.{suggestion(f'--{unknown[1]}', _options(self))}"
        return message


class ConfigAction(ActionConfigFile):
    """``--config``, by path or by the name of a shipped config."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        path = find_config(values)
        content, folder = read_config(path), RunFolder(path.parent)
        if path == folder.config and folder.holds_run_config():
            # A run's own config means that run, wherever its folder has been moved.
            content["trainer"] = {**content.get("trainer", {}), "run_dir": str(folder.path)}
        try:
            self.apply_config(parser, namespace, self.dest, json.dumps(content, ensure_ascii=False))
        except (FedCVError, TypeError) as error:
            raise FedCVError(f"{path}: {error}") from None


def _options(parser: Any) -> Iterator[str]:
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action.choices, dict):
            for subparser in action.choices.values():
                yield from _options(subparser)
