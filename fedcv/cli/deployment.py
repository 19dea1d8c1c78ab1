"""``fedcv keys``, ``serve`` and ``join``: a federation of real sites."""

from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.parser import Parser
from fedcv.deploy import parties
from fedcv.deploy.settings import shared_settings
from fedcv.errors import require

_KEYS = "The folder that fedcv keys made for this machine."
_INSECURE = "No TLS and no keys: anyone on the network can read the traffic and pose as a site or as the server."
_EMBEDDINGS = "Send the server what a ranking needs: each test clip's embedding. The server and all sites must set it."
DESCRIPTIONS = {"serve": "Be the server of real sites. It reads no data.", "join": "Be a real site."}
OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "serve": {
        "address": {"type": str | None, "help": "Where to listen, such as 0.0.0.0:9092."},
        "keys": {"type": str | None, "help": _KEYS},
        "timeout": {"type": float, "default": 300.0, "help": "Seconds to wait for a site's answer."},
        "quorum": {"type": float, "default": 0.5, "help": "The share of training sites needed to go on after that."},
        "send_embeddings": {"action": "store_true", "help": _EMBEDDINGS},
        "insecure": {"action": "store_true", "help": _INSECURE},
        "sites": {"type": str | None, "help": "With --insecure: the sites' names, joined by commas."},
    },
    "join": {
        "address": {"type": str | None, "help": "The server, such as server.example.org:9092."},
        "keys": {"type": str | None, "help": _KEYS},
        "send_embeddings": {"action": "store_true", "help": _EMBEDDINGS},
        "insecure": {"action": "store_true", "help": _INSECURE},
        "name": {"type": str | None, "help": "With --insecure: this site's name."},
    },
}


def keys_parser() -> Parser:
    parser = Parser(description="Make the certificate and the keys for real sites. Run it again to add sites.")
    parser.add_argument("folder", type=str, help="It gets a folder for the server, and one for each site.")
    parser.add_argument("--host", type=str | None, help="The server's names or addresses, joined by commas.")
    parser.add_argument("--sites", type=str | None, help="The sites' names, joined by commas.")
    return parser


def make_keys(options: Namespace) -> None:
    folder, sites = Path(options.folder).expanduser(), _names(options.sites)
    require(options.host or sites, "Give --host and --sites, as in --host server.example.org --sites north,south.")
    parties.keys_module().make_keys(folder, _names(options.host), sites)
    print(f"The server's keys are in {folder / 'server'}." + "".join(f"\nMove {folder / s} to {s}." for s in sites))


def serve(made: Namespace, config: dict[str, Any], options: Namespace) -> dict[str, Any]:
    """``made`` has the trainer, the model and the data that ``config`` describes."""
    return parties.serve(*_arguments(made, config, options, _names(options.sites)), options.timeout, options.quorum)


def join(made: Namespace, config: dict[str, Any], options: Namespace) -> None:
    folder = parties.join(*_arguments(made, config, options, [options.name] if options.name else []))
    print("The run is over." + (f" This site's files are in {folder}." if folder else ""))


def _arguments(
    made: Namespace, config: dict[str, Any], options: Namespace, names: list[str]
) -> tuple[Any, Any, Any, dict[str, Any], parties.Connection]:
    data, connection = made.get("data"), parties.Connection(options.address, options["keys"], options.insecure, names)
    return made.trainer, made.model, data, shared_settings(config, data, options.send_embeddings), connection


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
