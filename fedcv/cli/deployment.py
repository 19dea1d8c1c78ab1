"""``fedcv keys``, ``serve`` and ``join``: a federation of real sites."""

from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.data.policy import PERMISSIONS, SitePolicy
from fedcv.deploy import parties
from fedcv.deploy.settings import shared_settings
from fedcv.errors import require


def make_keys(options: Namespace) -> None:
    folder, sites = Path(options.folder).expanduser(), _names(options.sites)
    require(options.host or sites, "Give --host and --sites, as in --host server.example.org --sites north,south.")
    parties.keys_module().make_keys(folder, _names(options.host), sites)
    print(f"The server's keys are in {folder / 'server'}." + "".join(f"\nMove {folder / s} to {s}." for s in sites))


def serve(made: Namespace, config: dict[str, Any], options: Namespace) -> dict[str, Any]:
    """``made`` has the trainer, the model and the data that ``config`` describes."""
    return parties.serve(*_arguments(made, config, options, _names(options.sites)), options.timeout, options.quorum)


def join(made: Namespace, config: dict[str, Any], options: Namespace) -> None:
    policy = SitePolicy(allow=PERMISSIONS)
    folder = parties.join(*_arguments(made, config, options, [options.name] if options.name else []), policy)
    print("The run is over." + (f" This site's files are in {folder}." if folder else ""))


def _arguments(
    made: Namespace, config: dict[str, Any], options: Namespace, names: list[str]
) -> tuple[Any, Any, Any, dict[str, Any], parties.Connection]:
    data, connection = made.get("data"), parties.Connection(options.address, options["keys"], options.insecure, names)
    return made.trainer, made.model, data, shared_settings(config, data, options.send_embeddings), connection


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
