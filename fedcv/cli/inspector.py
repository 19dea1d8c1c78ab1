"""Asking the parser of ``fedcv fit`` which options a run has, without starting it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.parser import Parser, add_run_options, options_of
from fedcv.cli.unused import unused_options
from fedcv.errors import FedCVError
from fedcv.storage.names import with_current_paths


class ParserInspector:
    @cached_property
    def _parser(self) -> Parser:
        add_run_options(parser := Parser())
        return parser

    def has(self, words: list[str], option: str, value: str) -> bool:
        """If the words have some other fault, it is for their run to report that."""
        try:
            self._parser.parse_args([*map(with_current_paths, words), f"--{option}={value}"])
        except FedCVError as error:
            named = str(error).removeprefix("There is no option ").split()[0].rstrip(".:")
            return not str(error).startswith("There is no option") or named.rpartition(".")[2] not in option.split(".")
        return True

    def unused(self, words: list[str]) -> dict[str, str]:
        with suppress(FedCVError):
            options = self._parser.parse_args(list(map(with_current_paths, words)))
            trains = any(phase.get("train", True) for phase in options.trainer.phases or [{}])
            found = unused_options(trains, options.trainer.pooled, options.get("model.init_args.backbone"))
            return found if trains else found | {"trainer.participation": "every client answers a solver"}
        return {}

    def names(self, words: list[str]) -> list[str]:
        with suppress(FedCVError):
            return [name for name in _names(self._parser.parse_args(words), "") if "." in name]
        return []


def _names(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, list):
        for spec in (item for item in value if isinstance(item, Namespace) and "class_path" in item):
            yield from (f"{key}.{name}" for name in options_of(spec))
    elif isinstance(value, Namespace):
        for name, item in vars(value.get("init_args", Namespace()) if "class_path" in value else value).items():
            yield from _names(item, f"{key}.{name}".lstrip("."))
    else:
        yield key
