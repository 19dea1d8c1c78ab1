"""``fedcv keys``, ``serve`` and ``join``: a federation of real sites."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.data.policy import MINIMUM, PERMISSIONS, SAMPLES, SitePolicy
from fedcv.deploy import parties
from fedcv.deploy.settings import shared_settings
from fedcv.errors import require, require_choice


def make_keys(options: Namespace) -> None:
    folder, sites = Path(options.folder).expanduser(), _names(options.sites)
    require(options.host or sites, "Give --host and --sites, as in --host server.example.org --sites north,south.")
    parties.keys_module().make_keys(folder, _names(options.host), sites)
    print(f"The server's keys are in {folder / 'server'}." + "".join(f"\nMove {folder / s} to {s}." for s in sites))


def serve(made: Namespace, config: dict[str, Any], options: Namespace) -> dict[str, Any]:
    """``made`` has the trainer, the model and the data that ``config`` describes."""
    return parties.serve(*_arguments(made, config, options, _names(options.sites)), options.timeout, options.quorum)


def join(made: Namespace, config: dict[str, Any], options: Namespace, words: list[str]) -> None:
    """``words`` is the command line."""
    policy = _policy(options, words)
    folder = parties.join(*_arguments(made, config, options, [options.name] if options.name else []), policy)
    print("The run is over." + (f" This site's files are in {folder}." if folder else ""))


def _policy(options: Namespace, words: list[str]) -> SitePolicy:
    """Only what the operator has typed counts, since a config often comes from someone else."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--allow")
    parser.add_argument("--minimum_count")
    typed = parser.parse_known_args(words)[0]
    for name, value in vars(typed).items():
        same = value == (None if options[name] is None else str(options[name]))
        require(same, f"A config cannot set {name}, which is the site's own choice. Give --{name} to fedcv join.")
    for permission in (allowed := _names(options.allow)):
        require_choice("fedcv join", "--allow", permission, PERMISSIONS)
    require(
        options.minimum_count is None or SAMPLES not in allowed,
        f"--allow {SAMPLES} lifts the minimum count. Give that or --minimum_count, not both.",
    )
    return SitePolicy(MINIMUM if options.minimum_count is None else options.minimum_count, tuple(allowed))


def _arguments(
    made: Namespace, config: dict[str, Any], options: Namespace, names: list[str]
) -> tuple[Any, Any, Any, dict[str, Any], parties.Connection]:
    data, connection = made.get("data"), parties.Connection(options.address, options["keys"], options.insecure, names)
    return made.trainer, made.model, data, shared_settings(config, data, options.send_embeddings), connection


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
