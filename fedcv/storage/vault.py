"""What a client holds outside its state, because no dropped reply and no resumed run may undo it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedcv.errors import FedCVError, require
from fedcv.storage.files import flush, read_json, write_text

FORMAT_VERSION = 1
FILE = "ledger.json"
SECRETS, LEDGER = GROUPS = "_secrets", "_ledger"
"""The groups under which the two are lent with a client's state."""


class Vault:
    """Secrets, which stay in memory, and ledgers of numbers, which go to the disk.

    Attributes:
        ledgers: By client, lists of numbers by name.
    """

    def __init__(self) -> None:
        self.ledgers: dict[str, dict[str, Any]] = {}
        self._secrets: dict[str, dict[str, Tensor]] = {}
        self._path: Path | None = None
        self._changed = self._foreign = False

    def open(self, folder: Path, clients: dict[str, int]) -> None:
        """Keep the ledgers in a folder, and take any that it has. ``clients`` has their numbers of samples."""
        self._path, self._clients, self._foreign = folder / FILE, clients, False
        if self._path.exists():
            stored = read_json(self._path, FORMAT_VERSION)
            if not all(isinstance(stored.get(key), dict) for key in ("clients", "ledgers")):
                raise FedCVError(f"{self._path} is damaged.")
            self._foreign = stored["clients"] != clients
            self.ledgers = {} if self._foreign else stored["ledgers"]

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
            require(
                not self._foreign,
                f"{self._path} records a privacy budget that was spent with other data, or other clients. "
                "To grant a new budget, move that file away.",
            )
            self.ledgers[client], self._changed = ledger, True

    def flush(self) -> None:
        """Before a reply leaves."""
        if self._changed and self._path is not None:
            content = {"format_version": FORMAT_VERSION, "clients": self._clients, "ledgers": self.ledgers}
            write_text(self._path, json.dumps(content) + "\n")
            flush(self._path.parent)
        self._changed = False
