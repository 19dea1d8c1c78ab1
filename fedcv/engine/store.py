"""What clients keep between rounds: in memory up to a limit, and on disk beyond it."""

import os
import shutil
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import torch

from fedcv.engine.message import Message, Tensors, payload_bytes, to_wire
from fedcv.engine.storage import load_tree, save_tree


class Draft(MutableMapping[str, Tensors]):
    """A client's state during one exchange. A group is copied when it is first used, so ``stored`` never changes."""

    def __init__(self, stored: Message, device: torch.device) -> None:
        self.stored, self._device = stored, device
        self._opened: Message = {}
        self._groups = dict.fromkeys(stored)

    def __getitem__(self, group: str) -> Tensors:
        if group not in self._opened:
            self[group] = {name: t.to(self._device, copy=True) for name, t in self.stored.get(group, {}).items()}
        self._groups[group] = None
        return self._opened[group]

    def __setitem__(self, group: str, tensors: Tensors) -> None:
        self._opened[group], self._groups[group] = tensors, None

    def __delitem__(self, group: str) -> None:
        del self._groups[group]
        self._opened[group] = {}

    def __contains__(self, group: object) -> bool:
        return group in self._groups

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def get(self, group: str, default: Any = None) -> Any:
        return self[group] if group in self._groups else default

    def setdefault(self, group: str, default: Any = None) -> Any:
        if group not in self:
            self[group] = default
        return self[group]

    def pop(self, group: str, *default: Any) -> Any:
        return super().pop(group) if group in self else dict[str, Any]().pop(group, *default)

    def changes(self) -> Message:
        """Copies of the groups that may have changed. An empty one has been removed."""
        return {group: to_wire(tensors, None) for group, tensors in self._opened.items()}


class StateStore:
    """Accepted client state. Files are replaced and never edited, so checkpoints can share them by hard link."""

    def __init__(self, folder: Path, memory_bytes: float) -> None:
        self._folder = folder
        self._free = memory_bytes
        self._in_memory: dict[int, Message] = {}
        self._on_disk: set[int] = set()

    def get(self, client_id: int) -> Message:
        """The client's state, which the caller must not change."""
        if client_id in self._on_disk and client_id not in self._in_memory:
            return load_tree(_file(self._folder, client_id))
        return self._in_memory.get(client_id, {})

    def put(self, client_id: int, state: Message) -> None:
        self._free += _size(self._in_memory.pop(client_id, {}))
        self._on_disk.discard(client_id)
        if not state:
            return
        if _size(state) <= self._free:
            self._in_memory[client_id] = state
            self._free -= _size(state)
        else:
            self._write(client_id, state)

    def export(self, folder: Path) -> list[int]:
        """Put each client's state in ``folder``, writing only what changed, and return their ids."""
        for client_id in self._in_memory.keys() - self._on_disk:
            self._write(client_id, self._in_memory[client_id])
        for client_id in self._on_disk:
            _link(_file(self._folder, client_id), _file(folder, client_id))
        return sorted(self._on_disk)

    def adopt(self, folder: Path, client_ids: list[int]) -> None:
        """Take over what ``export`` wrote."""
        for client_id in client_ids:
            self.put(client_id, load_tree(_file(folder, client_id)))

    def _write(self, client_id: int, state: Message) -> None:
        save_tree(_file(self._folder, client_id), state)
        self._on_disk.add(client_id)


def _file(folder: Path, client_id: int) -> Path:
    return folder / f"client-{client_id}.safetensors"


def _size(state: Message) -> int:
    return sum(payload_bytes(tensors) for tensors in state.values())


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copyfile(source, target)
