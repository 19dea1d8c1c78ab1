"""What a client holds outside its state, because no dropped reply and no resumed run may undo it."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fedcv.errors import FedCVError, require
from fedcv.storage.digests import digest
from fedcv.storage.files import flush, read_json, write_text

FORMAT_VERSION = 1
FILE = "ledger.json"
SECRETS, LEDGER = GROUPS = "_secrets", "_ledger"
"""The groups under which the two are lent with a client's state."""

Ledgers = dict[str, dict[str, Any]]
"""By client, numbers and lists of them by name."""


class Vault:
    """Secrets, which stay in memory, and ledgers of numbers, which go to the disk.

    The numbers only grow. If the clients or their data are not those that the file has, any sample may now be at any
    client. So each starts from the most that one had, and no new name or changed row renews a budget.
    """

    def __init__(self) -> None:
        self.ledgers: Ledgers = {}
        self._secrets: dict[str, dict[str, Tensor]] = {}
        self._path: Path | None = None
        self._changed = False

    def open(self, folder: Path, clients: dict[str, int], data: str = "") -> None:
        """Keep the ledgers in a folder, and take any that it has.

        Args:
            clients: Their numbers of samples.
            data: Identifies which samples each has.
        """
        self._path, self._holdings = folder / FILE, {"clients": clients, "data": data}
        if self._path.exists():
            self.ledgers = self._read(self._path)

    def lend(self, client: str, state: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
        """The client's state, with what it has here."""
        if client in self._secrets:
            state = state | {SECRETS: self._secrets[client]}
        if client in self.ledgers:
            state = state | {LEDGER: {n: torch.tensor(v, dtype=torch.float64) for n, v in self.ledgers[client].items()}}
        return state

    def take(self, client: str, changes: dict[str, dict[str, Tensor]]) -> None:
        if SECRETS in changes:
            self._secrets[client] = changes[SECRETS]
        ledger = {name: values.tolist() for name, values in changes.get(LEDGER, {}).items()}
        if ledger and ledger != self.ledgers.get(client):
            self.ledgers[client], self._changed = ledger, True

    def flush(self) -> None:
        """Before a reply leaves."""
        if self._changed and self._path is not None:
            self._write(self._path)
        self._changed = False

    def _write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **self._holdings, "ledgers": self.ledgers}
        write_text(path, json.dumps(content) + "\n")
        flush(path.parent)

    def _read(self, path: Path) -> Ledgers:
        stored = read_json(path, FORMAT_VERSION)
        sound = all(isinstance(stored.get(key), dict) for key in ("clients", "ledgers"))
        require(sound and all(isinstance(one, dict) for one in stored["ledgers"].values()), f"{path} is damaged.")
        if all(stored.get(key, now) == now for key, now in self._holdings.items()):
            return stored["ledgers"]
        most = _most(stored["ledgers"].values())
        return dict.fromkeys(self._holdings["clients"], most) if most else {}


class SiteVault(Vault):
    """A real site's. Its ledgers belong to its key, so every run with that key shares them, one run at a time.

    Args:
        folder: The ledger's.
        earlier: The site's folder of runs, where an earlier version kept them. One found there is taken over.
    """

    def __init__(self, folder: Path, earlier: Path) -> None:
        super().__init__()
        self._folder, self._earlier = folder, earlier / FILE
        self._lock: FileLock | None = None

    def open_for(self, sites: Iterable[Any], seed: int) -> None:
        """Take the ledgers of those that train. The seed may have dealt samples to clients."""
        clients, path = [site for site in sites if site.train is not None], self._folder / FILE
        self._known, self.ledgers = _content(path), {}
        data = digest([seed, *(client.fingerprint for client in clients)])
        self.open(self._folder, {client.name: client.samples for client in clients}, data)
        if self._takes_over(path):
            for client, ledger in self._read(self._earlier).items():
                self.ledgers[client] = _together(self.ledgers.get(client), ledger)
            self._write(path)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _write(self, path: Path) -> None:
        """The first write takes the file until the run ends. A run that spends nothing needs only to read there."""
        busy = f"Another run is spending the privacy budget in {path}. Wait until it has ended."
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = self._lock or FileLock(path.with_name(f".{FILE}.lock"), timeout=0, thread_local=False)
            if not self._lock.is_locked:
                self._lock.acquire()
            require(_content(path) == self._known, f"The privacy budget in {path} has changed during this run.")
            super()._write(path)
        except Timeout:
            raise FedCVError(busy) from None
        except OSError as error:
            advice = "Nothing was sent. Let this site write to that folder"
            raise FedCVError(f"The privacy budget cannot be recorded in {path}: {error.strerror}. {advice}.") from error
        self._known = _content(path)
        if self._takes_over(path):
            self._earlier.unlink()

    def _takes_over(self, path: Path) -> bool:
        return self._earlier.exists() and self._earlier.resolve() != path.resolve()


def folder_without_keys(site: str, data: str | Path | None) -> Path:
    """Where a site on a plain connection keeps its ledger: it belongs to the site's name, and its data's place."""
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "fedcv" / f"site-{site}-{digest(str(Path(data or '').expanduser().resolve()))}"


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _most(ledgers: Iterable[dict[str, Any]]) -> dict[str, Any]:
    most: dict[str, Any] = {}
    for ledger in ledgers:
        most |= {name: max(value, most.get(name, value)) for name, value in ledger.items()}
    return most


def _together(one: dict[str, Any] | None, other: dict[str, Any]) -> dict[str, Any]:
    """Two folders' ledgers of one client. Shares under other terms cannot be added, and so leave nothing."""
    if one is None or "spent" not in one.keys() & other.keys():
        return _most([one or {}, other])
    return one | {"spent": one["spent"] + other["spent"] if one["terms"] == other["terms"] else 1.0}
