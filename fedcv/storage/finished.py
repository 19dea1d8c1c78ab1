"""What a finished run's folder says of its clients, from the checkpoint of its model."""

import os
from collections.abc import Container
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.storage.adapters import has_adapters, merged
from fedcv.storage.checkpoint import list_checkpoints, of_the_model, read_server_state, read_weights
from fedcv.storage.client_states import OWN, PERSONAL, State, own_names, read_state
from fedcv.storage.files import read_json, require_format
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder
from fedcv.storage.tensors import load_tree, save_tree

Tensors = dict[str, Tensor]


def find_model(path: Path) -> Path:
    """The model's file that a user means by a run's folder, its config, or a file."""
    if not path.is_dir() and path.name != RunFolder(path).config.name:
        return path
    folder = RunFolder(path if path.is_dir() else path.parent)
    require(folder.model.exists(), f"{folder.path} holds no finished run: it has no {folder.model.name}.")
    return folder.model


def own_model(state: State, kept: Container[str]) -> Tensors:
    """Where a client's model differs from the global one. Of the tensors that it did not upload, ``kept`` count."""
    return {name: tensor for name, tensor in state.get(OWN, {}).items() if name in kept} | state.get(PERSONAL, {})


def save_client_models(folder: RunFolder, ids: dict[str, int], models: dict[str, Tensors]) -> None:
    """At a real site, which has no checkpoint."""
    save_tree(folder.client_models, {"format_version": FORMAT_VERSION, "ids": ids, "models": models})


class FinishedRun:
    """A simulation's clients are in its checkpoint, and a real site's in a file of their own."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._checkpoint = next(map(of_the_model, reversed(list_checkpoints(folder.checkpoints))), None)

    @classmethod
    def of(cls, path: str | os.PathLike) -> "FinishedRun":
        return cls(RunFolder(find_model(Path(path).expanduser()).parent))

    @cached_property
    def _state(self) -> dict[str, Any]:
        return read_server_state(self._checkpoint) if self._checkpoint else {}

    @cached_property
    def _adapted(self) -> Tensors:
        """The global tensors, if they have adapters."""
        adapted = self._state and has_adapters(self._state["server"]["catalogue"]["weights"])
        return read_weights(self._checkpoint, self._state) if self._checkpoint and adapted else {}

    @cached_property
    def _at_site(self) -> dict[str, Any]:
        if self._checkpoint or not (path := self.folder.client_models).exists():
            return {}
        stored = load_tree(path)
        require_format(path, stored["format_version"], FORMAT_VERSION)
        return stored

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_json(self.folder.summary, FORMAT_VERSION) if self.folder.summary.exists() else {}

    @cached_property
    def clients(self) -> dict[str, int]:
        """Their ids, by name."""
        names = self._state.get("identity", {}).get("clients", ())
        ids = self._state.get("client_ids", range(len(names)))
        return self._at_site.get("ids") or dict(zip(names, ids, strict=True))

    def find_client(self, client: str | int) -> str:
        """The name of the client that a user means by its name or its id."""
        clients, path = self.clients, self.folder.path
        require(clients, f"{path} has no checkpoint, which holds the clients' own models.")
        require(
            not self.keeps_at_sites, f"The clients of {path} keep their models at their sites. Use a site's folder."
        )
        if client in clients:
            return str(client)
        known = listing(f"{name!r} ({number})" for name, number in clients.items())
        if (name := next((name for name, number in clients.items() if str(number) == str(client)), None)) is None:
            hint = suggestion(str(client), clients)
            raise FedCVError(f"{path} has no client {client}.{hint} Its clients, with their ids, are {known}.")
        others = [
            other for other in clients if other != name and other.rpartition(" ")[2] == client and "," not in other
        ]
        require(not others, f"The client {client} could be {listing(others)}, or by its id {name}. Give its name.")
        return name

    @property
    def wire(self) -> torch.dtype:
        """The type in which sites got the parameters that they scored."""
        rounded = self._state.get("identity", {}).get("wire type") == str(torch.bfloat16)
        return torch.bfloat16 if rounded else torch.float32

    @property
    def keeps_at_sites(self) -> bool:
        """Whether its clients have tensors of their own, on other machines."""
        if "roster" not in self._state:
            return False
        return bool(self.summary.get("personal")) or any(map(self._own_names, self.clients.values()))

    def own_tensors(self, client: str) -> Tensors:
        """Those in which a client's model differs from the global one."""
        if self._at_site:
            return self._at_site["models"][client]
        return merged(own_model(self._state_of(number := self.clients[client]), self._own_names(number)), self._adapted)

    def local_tensors(self) -> dict[str, Tensors]:
        """By client, the tensors that it never shared."""
        local = set(self._state["server"]["local"]) if self._state else set()
        held = {client: self._state_of(i).get(OWN, {}) for client, i in self.clients.items()} if local else {}
        return {client: {name: t for name, t in own.items() if name in local} for client, own in held.items() if own}

    def at_sites(self) -> dict[str, Any]:
        """What real sites need to find those on their own disks."""
        if "roster" not in self._state or not (local := self._state["server"]["local"]):
            return {}
        versions = self._state["versions"]
        states = {name: [number, versions[number]] for name, number in self.clients.items() if number in versions}
        return {"run": self._state["roster"]["run"], "states": states, "local": local}

    def _own_names(self, number: int) -> set[str]:
        server = self._state["server"]
        catalogue = server["catalogue"]
        trained = catalogue["parts"][number][0] if number in catalogue["parts"] else catalogue["versions"]
        return own_names(server["local"], catalogue["kept"].get(number, {}), catalogue["versions"], trained)

    def _state_of(self, number: int) -> State:
        return read_state(self._checkpoint, number) if self._checkpoint and number in self._state["clients"] else {}
