"""What a finished run's folder says of its clients, from its last checkpoint."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedcv.errors import require
from fedcv.storage.checkpoint import list_checkpoints, read_server_state
from fedcv.storage.client_states import OWN, State, read_state
from fedcv.storage.files import read_json
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder

Tensors = dict[str, Tensor]


def find_model(path: Path) -> Path:
    """The model's file that a user means by a run's folder, its config, or a file."""
    if not path.is_dir() and path.name != RunFolder(path).config.name:
        return path
    folder = RunFolder(path if path.is_dir() else path.parent)
    require(folder.model.exists(), f"{folder.path} holds no finished run: it has no {folder.model.name}.")
    return folder.model


class FinishedRun:
    """A folder without a checkpoint, such as a real site's, has no clients."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._checkpoint = next(reversed(list_checkpoints(folder.checkpoints)), None)

    @classmethod
    def of(cls, path: str | os.PathLike) -> "FinishedRun":
        return cls(RunFolder(find_model(Path(path).expanduser()).parent))

    @cached_property
    def _state(self) -> dict[str, Any]:
        return read_server_state(self._checkpoint) if self._checkpoint else {}

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_json(self.folder.summary, FORMAT_VERSION) if self.folder.summary.exists() else {}

    @cached_property
    def clients(self) -> dict[str, int]:
        """Their ids, by name."""
        names = self._state.get("identity", {}).get("clients", ())
        return dict(zip(names, self._state.get("client_ids", range(len(names))), strict=True))

    @property
    def wire(self) -> torch.dtype:
        """The type in which sites got the parameters that they scored."""
        rounded = self._state.get("identity", {}).get("wire type") == str(torch.bfloat16)
        return torch.bfloat16 if rounded else torch.float32

    @property
    def keeps_at_sites(self) -> bool:
        """Whether its clients have tensors of their own, on other machines."""
        return "roster" in self._state and any(self._state["server"]["catalogue"]["kept"].values())

    def own_tensors(self, client: str) -> Tensors:
        """Those in which a client's model differs from the global one."""
        server, number = self._state["server"], self.clients[client]
        kept, versions = server["catalogue"]["kept"].get(number, {}), server["catalogue"]["versions"]
        own = self._state_of(number).get(OWN, {})
        return {name: t for name, t in own.items() if name in server["local"] or kept.get(name) == versions[name]}

    def local_tensors(self) -> dict[str, Tensors]:
        """By client, the tensors that it never shared."""
        local = set(self._state["server"]["local"]) if self._state else set()
        held = {client: self.own_tensors(client) for client in self.clients} if local else {}
        return {client: {name: t for name, t in own.items() if name in local} for client, own in held.items() if own}

    def at_sites(self) -> dict[str, Any]:
        """What real sites need to find those on their own disks."""
        if "roster" not in self._state or not (local := self._state["server"]["local"]):
            return {}
        versions = self._state["versions"]
        states = {name: [number, versions[number]] for name, number in self.clients.items() if number in versions}
        return {"run": self._state["roster"]["run"], "states": states, "local": local}

    def _state_of(self, number: int) -> State:
        return read_state(self._checkpoint, number) if self._checkpoint and number in self._state["clients"] else {}
