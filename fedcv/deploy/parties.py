"""Being the server of real sites, or one of those sites."""

import importlib
import math
import re
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from fedcv.data.policy import SINGLE_REPLIES, Refusal, SitePolicy
from fedcv.deploy.dispatcher import SECONDS_TO_TELL, Dispatcher
from fedcv.deploy.envelope import seal, unseal
from fedcv.deploy.host import Host
from fedcv.deploy.remote import Deployment, RoundLost
from fedcv.engine.client.lightning_api import uncompiled
from fedcv.errors import FedCVError, listing, require, require_positive, warn_unused
from fedcv.run.driver import Federate
from fedcv.run.modules import copy_of
from fedcv.run.trainer import Trainer
from fedcv.storage.run_folder import RunFolder
from fedcv.storage.vault import folder_without_keys
from fedcv.system.allocator import keep_freed_memory
from fedcv.system.console import say


@dataclass(frozen=True)
class Connection:
    """Where the server is, and how the parties know each other.

    Attributes:
        keys: This machine's folder of keys.
        names: For an ``insecure`` connection, the sites' names at the server, or its own at a site.
    """

    address: str | None
    keys: str | None
    insecure: bool
    names: list[str]

    def keys_folder(self, names_option: str) -> Path | None:
        if self.insecure:
            require(not self.keys, "Give --keys or --insecure, not both.")
            require(self.names, f"--insecure needs --{names_option}.")
            return None
        require(self.keys, "--keys is not set. Make keys with fedcv keys. A plain connection needs --insecure.")
        require(not self.names, f"--{names_option} is for --insecure. With --keys, the key files give the names.")
        folder = Path(self.keys or "").expanduser()
        require(folder.is_dir(), f"--keys: there is no folder {folder}.")
        return folder


def serve(
    trainer: Trainer,
    model: LightningModule,
    data: LightningDataModule | None,
    settings: dict[str, Any],
    connection: Connection,
    timeout: float,
    quorum: float,
) -> dict[str, Any]:
    """Train with real sites, and return the summary.

    It resumes an unfinished run, so that a supervisor can restart it with the same command.

    Args:
        settings: All options that the sites' must equal.
    """
    start = _start(RunFolder(trainer.run_dir or Path()), trainer.overwrite)
    host, port = _address(connection.address, "0.0.0.0:9092")
    require_positive("serve", timeout=timeout)
    require(0 < quorum <= 1, f"--quorum must be above 0 and at most 1, not {quorum}.")
    _check_trainer(trainer)
    keys, folder = keys_module(), connection.keys_folder("sites")
    if folder:
        public = keys.public_keys(folder)
    else:
        keys.check_names(connection.names)
        public = {name: keys.open_key(name).public_key() for name in connection.names}
    from fedcv.deploy.flower.superlink import listen

    with listen(host, port, public, folder) as (link, port):
        say(f"Listening on {host}:{port}{'' if folder else ', WITHOUT TLS,'} for the sites {listing(public)}.")
        dispatcher = Dispatcher(link, timeout, quorum)
        try:
            summary = _fit(trainer, partial(Deployment, dispatcher, settings), model, data, start)
        except Exception as error:
            if dispatcher.has_asked or isinstance(error, Refusal):  # a mistyped restart leaves the sites waiting
                say("The run cannot go on. Telling the sites.")
                dispatcher.dismiss(str(error) if isinstance(error, FedCVError) else "See the error in its log.")
            raise
        dispatcher.dismiss()
    return summary


def _fit(
    trainer: Trainer, federate: Federate, model: LightningModule, data: LightningDataModule | None, start: str | None
) -> dict[str, Any]:
    """A lost round is repeated from the checkpoint before it, as after a restart."""
    unbuilt = copy_of(uncompiled(model))
    while True:
        try:
            return trainer.fit_with(federate, model, data, start)
        except RoundLost as lost:
            say(f"A site was restarted during a secure sum. Repeating round {lost}.")
            model = copy_of(unbuilt)
            if lost.args[0] > 1:
                start, trainer.overwrite = "last", False


def join(
    trainer: Trainer,
    model: LightningModule,
    data: LightningDataModule | None,
    settings: dict[str, Any],
    connection: Connection,
    policy: SitePolicy,
) -> Path | None:
    """Answer the server until its run is over, and return the folder of this site's files.

    Args:
        settings: All options that must equal the server's.
    """
    _address(connection.address, "server.example.org:9092")
    _check_trainer(trainer)
    keys, folder = keys_module(), connection.keys_folder("name")
    name, key = keys.private_key(folder) if folder else (connection.names[0], keys.open_key(connection.names[0]))
    keys.check_names([name])
    from fedcv.deploy.flower.supernode import SuperNode

    home, authority = (trainer.run_dir or Path("runs")) / f"site-{name}", folder and folder / keys.AUTHORITY
    identity = keys.SiteIdentity(key, folder) if folder else None
    parts = model, data, trainer.callbacks, trainer.plan, trainer.fabric
    ledgers = folder or folder_without_keys(name, getattr(data, "path", None))
    keep_freed_memory()
    with RunFolder(home).locked(), closing(SuperNode(str(connection.address), key, authority, home / ".node")) as node:
        node.connect()  # now, so that a wrong key shows before the clips are encoded
        secret = keys.shared_secret(folder) if folder else ""
        with closing(Host(name, *parts, settings, home, policy, identity, ledgers, secret)) as host:
            if identity and not host.refusal and (trainer.plan.summed or SINGLE_REPLIES not in policy.allow):
                host.refusal = identity.lack_of_peers()
            _attend(host, node)
    return host.folder


def _attend(host: Host, node: Any) -> None:
    """Answer until the server ends the run. A site that refuses stays for that too, or the server would wait for it."""
    last, answer, request = b"", b"", dict[str, Any]()
    if host.refusal:
        say(f"{host.refusal}\nTelling the server, if it answers within {SECONDS_TO_TELL:.0f} seconds.")
    for sealed in node.requests(lambda: SECONDS_TO_TELL if host.refusal else math.inf):
        try:
            if sealed == last:  # its answer was lost, and a new one would have new noise
                host.audit.repeat()
            else:
                request = unseal(sealed)
                last, answer = sealed, seal(host.answer(request))
        except Refusal as refusal:
            host.refusal, last, answer = refusal, sealed, seal(host.farewell(refusal))
        except Exception as error:
            with suppress(Exception):
                node.answer(seal(host.farewell(error)))
            raise
        node.answer(answer)
        if request["ask"] == "leave":
            break
    if host.refusal:
        raise host.refusal
    require(not request.get("reason"), f"The server has ended the run. {request.get('reason')}")


def keys_module() -> Any:
    importlib.import_module("fedcv.deploy.flower")  # it names the extra, if that is missing
    return importlib.import_module("fedcv.deploy.keys")


def _start(folder: RunFolder, overwrite: bool) -> str | None:
    if overwrite or not folder.holds_results():
        return None
    advice = "Choose another --trainer.run_dir, or replace it with --trainer.overwrite true"
    require(not folder.summary.exists(), f"{folder.path} holds a finished run. {advice}.")
    return "last"


def _check_trainer(trainer: Trainer) -> None:
    require(not trainer.plan.pooled, "trainer.pooled needs all data in one place. Use fedcv fit.")
    if trainer.plan.policy is not None:
        warn_unused("trainer.site_policy", "each real site sets its own, with --allow and --minimum_count")
        trainer.plan = replace(trainer.plan, policy=None)
    require(trainer.fabric.world_size == 1, "A server or a real site is one process: set trainer.devices to one.")


def _address(text: str | None, example: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", text or "")
    if not found or int(found[3]) > 65535:
        raise FedCVError(
            f"--address must be a host and a port, such as {example}" + (f", not {text}." if text else ".")
        )
    return found[1] or found[2], int(found[3])
