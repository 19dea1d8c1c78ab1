"""The command line of ``fedcv join --stay``: a site's data and device, and what it lets a run use."""

import importlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule

from fedcv.cli.inspection import is_multi_view
from fedcv.cli.options import no_such_option
from fedcv.cli.options.sites import SITE_OPTIONS
from fedcv.cli.options.studies import split_fit_options
from fedcv.cli.plain import PlainParser
from fedcv.data.policy import Refusal
from fedcv.data.tables import text_encoding
from fedcv.deploy.building import SHIPPED, Typed, shipped_class
from fedcv.deploy.settings import options_of, own_options
from fedcv.deploy.standing import Allowance
from fedcv.errors import require, warn_unused
from fedcv.run.configs import find_config, read_configs, shipped_configs
from fedcv.run.trainer import Trainer
from fedcv.study.options import flags, plain_name
from fedcv.video import ReIDDataModule


def split_names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def read_allowance(words: list[str]) -> tuple[Namespace, Allowance]:
    """The options of the command itself, and the rest."""
    own, passed = split_fit_options(words[1:])
    given, parser = dict(_given(passed)), PlainParser()
    for name, how in SITE_OPTIONS["join"].items():
        parser.add_argument(f"--{name}", **how | ({"default": given.pop(name)} if name in given else {}))
    options = parser.parse_args(own)
    classes = split_names(options.allow_classes)
    known = {name: f"data.{name}" for cls in _data_modules() for name in options_of(cls)}
    for key in list(given):
        owner, _, name = key.partition(".")
        if owner == "data":
            require(classes or name.partition(".")[0] in (*known, "class_path"), no_such_option(key, known))
        elif not (name in own_options(Trainer) if owner == "trainer" and "." not in name else classes):
            warn_unused(key, "each run's config comes from the hub")
            del given[key]
    for key in ("trainer.site_policy", "trainer.init_from"):
        require(given.pop(key, None) is None, f"{key} is not a site's option. See fedcv join --help.")
    path = Path(str(given["data.path"])).expanduser() if given.get("data.path") else None
    require(path is None or path.exists(), f"data.path: there is no {path}.")
    check = partial(_check_kind, path, given.get("data.encoding"))
    models = split_names(options.allow_models)
    return options, Allowance(given, classes, models, options.send_embeddings, check, _is_of_people)


def _given(words: list[str]) -> Iterator[tuple[str, Any]]:
    """By dotted name. A shipped config describes runs, and says of a site only what class its data has."""
    shipped = {path.resolve() for path in shipped_configs().values()}
    for name, value in flags(words):
        if name in ("config", "c"):
            for path, options in read_configs(find_config(value)):
                found = _flat(options, "")
                yield from (pair for pair in found if path.resolve() not in shipped or pair[0] == "data.class_path")
        else:
            yield f"{name}.class_path" if name in ("data", "data.encoder") else name, Typed(value)


def _flat(options: dict[str, Any], start: str) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, dict) and (not start or name == "init_args" or value.keys() & {"class_path", "init_args"}):
            yield from _flat(value, f"{start}{name}.")
        elif value is not None:
            yield plain_name(f"{start}{name}"), value


def _data_modules() -> Iterator[type]:
    found = (shipped_class(package, name) for package in SHIPPED for name in importlib.import_module(package).__all__)
    return (cls for cls in found if cls and issubclass(cls, LightningDataModule))


def _is_of_people(data: LightningDataModule | None) -> bool:
    return isinstance(data, ReIDDataModule)


def _check_kind(path: Path | None, encoding: str | None, data: LightningDataModule | None) -> None:
    """Read as a table, a manifest would give away what its reader keeps here, such as the subjects' names."""
    with text_encoding(encoding):
        if path and type(data).__module__.startswith("fedclust.") and not is_multi_view(path):
            raise Refusal("The run would read this site's data as multi-view tables, and it holds clips.")
