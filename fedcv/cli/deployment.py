"""``fedcv keys``, ``serve`` and ``join``: a federation of real sites."""

import importlib
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import LightningDataModule, LightningModule

from fedcv import __version__
from fedcv.cli.parser import Parser
from fedcv.console import say
from fedcv.deploy.attendance import Attendance
from fedcv.deploy.envelope import seal, unseal
from fedcv.deploy.host import Host, Refusal
from fedcv.deploy.remote import Deployment
from fedcv.engine.allocator import keep_freed_memory
from fedcv.engine.run_folder import RunFolder
from fedcv.engine.trainer import Trainer
from fedcv.errors import FedCVError, listing, require, require_positive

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
_LOCAL_TRAINER_OPTIONS = (
    *("run_dir", "overwrite", "logger", "enable_progress_bar", "checkpoint_every", "keep_checkpoints"),
    *("accelerator", "devices", "num_nodes", "precision", "stack_clients", "state_memory_mb", "partitioner"),
    *("evaluate_every", "monitor", "patience", "monitor_mode"),
)
_NAMED_AS_LOCAL = re.compile(r"(.+_)?(path|dir|root|folder|file|workers)s?")


def keys_parser() -> Parser:
    parser = Parser(description="Make the certificate and the keys for real sites. Run it again to add sites.")
    parser.add_argument("folder", type=str, help="It gets a folder for the server, and one for each site.")
    parser.add_argument("--host", type=str | None, help="The server's names or addresses, joined by commas.")
    parser.add_argument("--sites", type=str | None, help="The sites' names, joined by commas.")
    return parser


def make_keys(options: Namespace) -> None:
    folder, sites = Path(options.folder).expanduser(), _names(options.sites)
    require(options.host or sites, "Give --host and --sites, as in --host server.example.org --sites north,south.")
    _keys_module().make_keys(folder, _names(options.host), sites)
    print(f"The server's keys are in {folder / 'server'}." + "".join(f"\nMove {folder / s} to {s}." for s in sites))


def shared_settings(config: dict[str, Any], data: LightningDataModule | None, options: Namespace) -> dict[str, Any]:
    """The options on which the server and the sites must agree, by dotted name."""
    local = [f"trainer.{name}" for name in _LOCAL_TRAINER_OPTIONS]
    local += [f"data.{name}" for name in getattr(data, "local_options", ())]
    settings = {"the version of fedcv": __version__, "send_embeddings": options.send_embeddings}
    for key, value in _flatten(config, ""):
        owner, _, name = key.partition(".")
        named_so = owner in ("data", "model") and _NAMED_AS_LOCAL.fullmatch(name)
        if not named_so and not any(key == known or key.startswith(f"{known}.") for known in local):
            settings[key] = value
    return settings


@contextmanager
def serving(trainer: Trainer, settings: dict[str, Any], options: Namespace) -> Iterator[None]:
    """Within it, the trainer's ``fit`` runs with real sites."""
    host, port = _address(options.address, "0.0.0.0:9092")
    require_positive("serve", timeout=options.timeout)
    require(0 < options.quorum <= 1, f"--quorum must be above 0 and at most 1, not {options.quorum}.")
    _check_trainer(trainer)
    keys, folder = _keys_module(), _keys_folder(options, "sites")
    if folder:
        public = keys.public_keys(folder)
    else:
        keys.check_names(_names(options.sites))
        public = {name: keys.open_key(name).public_key() for name in _names(options.sites)}
    from fedcv.deploy.flower.superlink import listen

    with listen(host, port, public, folder) as (link, port):
        say(f"Listening on {host}:{port}{'' if folder else ', WITHOUT TLS,'} for the sites {listing(public)}.")
        attendance = Attendance(link, options.timeout, options.quorum)
        trainer._deploy = partial(Deployment, attendance, settings)
        yield
        attendance.dismiss()


def join(
    trainer: Trainer,
    model: LightningModule,
    data: LightningDataModule | None,
    settings: dict[str, Any],
    options: Namespace,
) -> None:
    _address(options.address, "server.example.org:9092")
    _check_trainer(trainer)
    keys, folder = _keys_module(), _keys_folder(options, "name")
    name, key = keys.private_key(folder) if folder else (options.name, keys.open_key(options.name))
    keys.check_names([name])
    from fedcv.deploy.flower.supernode import SuperNode

    home, authority = (trainer.run_dir or Path("runs")) / f"site-{name}", folder and folder / keys.AUTHORITY
    keep_freed_memory()
    with RunFolder(home).locked(), closing(SuperNode(options.address, key, authority, home / ".node")) as node:
        node.connect()  # now, so that a wrong key shows before the clips are encoded
        parts = trainer.callbacks, trainer._plan, trainer._fabric
        with closing(Host(name, model, data, *parts, settings, home)) as host:
            for sealed in node.requests():
                try:
                    request = unseal(sealed)
                    answer = seal(host.answer(request))
                except Exception as error:
                    with suppress(Exception):
                        node.answer(seal({"stopped": str(error) if isinstance(error, Refusal) else "see its own log."}))
                    raise
                node.answer(answer)
                if request["ask"] == "leave":
                    break
    print("The run is over." + (f" This site's files are in {host.folder}." if host.folder else ""))


def _keys_module() -> Any:
    importlib.import_module("fedcv.deploy.flower")  # it names the extra, if that is missing
    return importlib.import_module("fedcv.deploy.keys")


def _keys_folder(options: Namespace, plain_option: str) -> Path | None:
    if options.insecure:
        require(not options["keys"], "Give --keys or --insecure, not both.")
        require(_names(options[plain_option]), f"--insecure needs --{plain_option}.")
        return None
    require(options["keys"], "--keys is not set. Make keys with fedcv keys. A plain connection needs --insecure.")
    require(
        not options[plain_option], f"--{plain_option} is for --insecure. With --keys, the key files give the names."
    )
    folder = Path(options["keys"]).expanduser()
    require(folder.is_dir(), f"--keys: there is no folder {folder}.")
    return folder


def _check_trainer(trainer: Trainer) -> None:
    require(not trainer._plan.pooled, "trainer.pooled needs all data in one place. Use fedcv fit.")
    require(trainer._fabric.world_size == 1, "A server or a real site is one process: set trainer.devices to one.")


def _address(text: str | None, example: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", text or "")
    if not found or int(found[3]) > 65535:
        raise FedCVError(
            f"--address must be a host and a port, such as {example}" + (f", not {text}." if text else ".")
        )
    return found[1] or found[2], int(found[3])


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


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
