"""Being a real site, for one run or for good."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedcv.data.policy import Refusal, SitePolicy
from fedcv.deploy.connection import Connection, keys_module
from fedcv.deploy.dispatcher import SECONDS_TO_TELL
from fedcv.deploy.envelope import seal, unseal
from fedcv.deploy.host import Host
from fedcv.deploy.premises import Premises
from fedcv.deploy.standing import StandingSite
from fedcv.errors import require
from fedcv.storage.run_folder import RunFolder
from fedcv.storage.vault import Budget, folder_without_keys
from fedcv.system.allocator import keep_freed_memory
from fedcv.system.console import say


@contextmanager
def connected(
    connection: Connection, policy: SitePolicy, budget: Budget | None, runs: Path | None, data: str | Path | None
) -> Iterator[tuple[Premises, Any]]:
    """Take the site's folder under ``runs``, and yield the site and its end of the connection."""
    connection.host_and_port("server.example.org:9092")
    keys, folder = keys_module(), connection.keys_folder("name")
    name, key = keys.private_key(folder) if folder else (connection.names[0], keys.open_key(connection.names[0]))
    keys.check_names([name])
    from fedcv.deploy.flower.supernode import SuperNode

    site = name, (home := (runs or Path("runs")) / f"site-{name}"), policy, budget
    if folder:
        premises = Premises(*site, keys.SiteIdentity(folder), folder, keys.shared_secret(folder), keys.secret_of(key))
    else:
        premises = Premises(*site, ledgers=folder_without_keys(name, data))
    keep_freed_memory()
    authority = folder and folder / keys.TLS_AUTHORITY
    with RunFolder(home).locked(), closing(SuperNode(str(connection.address), key, authority, home / ".node")) as node:
        node.connect()  # now, so that a wrong key shows before the clips are encoded
        yield premises, node


def attend(site: Host | StandingSite, node: Any) -> None:
    """Answer until the server ends the run, or for ever. A site that refuses stays too, or the server would wait."""
    last, answer, request = b"", b"", dict[str, Any]()
    if site.refusal:
        say(f"{site.refusal}\nTelling the server, if it answers within {SECONDS_TO_TELL:.0f} seconds.")
    for sealed in node.requests(lambda: SECONDS_TO_TELL if site.refusal else math.inf):
        try:
            if sealed == last:  # its answer was lost, and a new one would have new noise
                site.audit.repeat()
            else:
                request = unseal(sealed)
                last, answer = sealed, seal(site.answer(request))
        except Refusal as refusal:
            site.refusal, last, answer = refusal, sealed, seal(site.farewell(refusal))
        except Exception as error:
            with suppress(Exception):
                node.answer(seal(site.farewell(error)))
            raise
        node.answer(answer)
        if request["ask"] == "leave" and isinstance(site, Host):
            break
    if site.refusal:
        raise site.refusal
    require(not request.get("reason"), f"The server has ended the run. {request.get('reason')}")
