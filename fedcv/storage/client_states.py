"""What clients keep between rounds: on their GPU and in the host's memory up to a limit for each, and then on disk."""

from collections.abc import Container, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from fedcv.storage.files import link_copy
from fedcv.storage.tensors import load_tree, save_tree

State = dict[str, dict[str, Tensor]]
OWN = "_own"
"""The group with a client's own values of the tensors that it did not upload."""
PERSONAL = "_personal"
"""The group with a model that a client keeps beside the one that it trains for the federation."""
RESULTS = "_results"
"""The group with what a client has learnt of its own samples."""


class ClientStates:
    """Accepted client state. Files are replaced and never edited, so checkpoints can share them by hard link."""

    def __init__(self, folder: Path, memory_bytes: float, device_bytes: float = 0) -> None:
        self._folder = folder
        self._free, self._free_on_device = memory_bytes, device_bytes
        self._on_device: set[int] = set()
        self._in_memory: dict[int, State] = {}
        self._on_disk: set[int] = set()

    def get(self, client_id: int) -> State:
        """The client's state, which the caller must not change."""
        if client_id in self._on_disk and client_id not in self._in_memory:
            return read_state(self._folder, client_id)
        return self._in_memory.get(client_id, {})

    def put(self, client_id: int, state: State) -> None:
        if client_id in self._on_device:
            self._free_on_device += _size(self._in_memory.pop(client_id))
        else:
            self._free += _size(self._in_memory.pop(client_id, {}))
        self._on_device.discard(client_id)
        self._on_disk.discard(client_id)
        if not state:
            return
        size = _size(state)
        if size <= self._free_on_device and any(t.is_cuda for tensors in state.values() for t in tensors.values()):
            self._in_memory[client_id] = state
            self._on_device.add(client_id)
            self._free_on_device -= size
        elif size <= self._free:
            self._in_memory[client_id] = {group: {n: t.cpu() for n, t in held.items()} for group, held in state.items()}
            self._free -= size
        else:
            self._write(client_id, state)

    def export(self, folder: Path) -> list[int]:
        """Put each client's state in ``folder``, writing only what changed, and return their ids."""
        for client_id in self._in_memory.keys() - self._on_disk:
            self._write(client_id, self._in_memory[client_id])
        for client_id in self._on_disk:
            link_copy(_file(self._folder, client_id), _file(folder, client_id))
        return sorted(self._on_disk)

    def adopt(self, folder: Path, client_ids: list[int]) -> None:
        """Take over what ``export`` wrote."""
        for client_id in client_ids:
            self.put(client_id, read_state(folder, client_id))

    def _write(self, client_id: int, state: State) -> None:
        save_tree(_file(self._folder, client_id), state)
        self._on_disk.add(client_id)


def own_names(
    local: Iterable[str], kept: Mapping[str, int], versions: Mapping[str, int], trained: Container[str]
) -> set[str]:
    """The tensors of ``OWN`` that make a client's model its own. One that it only reads does not.

    They are those that are never shared, and those that it trains and has ``kept`` since the global ``versions``.
    """
    return {*local, *(name for name, version in kept.items() if version == versions[name] and name in trained)}


def read_state(folder: Path, client_id: int) -> State:
    """One client's state, as ``export`` wrote it."""
    return load_tree(_file(folder, client_id))


def _file(folder: Path, client_id: int) -> Path:
    return folder / f"client-{client_id}.safetensors"


def _size(state: State) -> int:
    return sum(tensor.nbytes for tensors in state.values() for tensor in tensors.values())
