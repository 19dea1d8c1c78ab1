"""What a client keeps between rounds, as its hooks see it."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from fedcv.engine.message import Message, Tensors, to_wire


class Draft(MutableMapping[str, Tensors]):
    """A client's state during one exchange. A group is copied when it is first used, so ``stored`` never changes."""

    def __init__(self, stored: Message, device: torch.device) -> None:
        self.stored, self._device = stored, device
        self.opened: Message = {}
        self.groups = dict.fromkeys(stored)

    def __getitem__(self, group: str) -> Tensors:
        if group not in self.opened:
            self[group] = {name: t.to(self._device, copy=True) for name, t in self.stored.get(group, {}).items()}
        self.groups[group] = None
        return self.opened[group]

    def __setitem__(self, group: str, tensors: Tensors) -> None:
        self.opened[group], self.groups[group] = tensors, None

    def __delitem__(self, group: str) -> None:
        del self.groups[group]
        self.opened[group] = {}

    def __contains__(self, group: object) -> bool:
        return group in self.groups

    def __iter__(self) -> Iterator[str]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def get(self, group: str, default: Any = None) -> Any:
        return self[group] if group in self.groups else default

    def setdefault(self, group: str, default: Any = None) -> Any:
        if group not in self:
            self[group] = default
        return self[group]

    def pop(self, group: str, *default: Any) -> Any:
        return super().pop(group) if group in self else dict[str, Any]().pop(group, *default)

    def peek(self, group: str) -> Tensors:
        """A group without a copy, so it must not be changed.

        Only a tensor that lies unaligned in the buffer that it came in is copied, since BLAS would round it otherwise.
        """
        held = self.opened[group] if group in self.opened else self.stored.get(group, {})
        return {name: tensor.to(self._device, copy=tensor.data_ptr() % 64 > 0) for name, tensor in held.items()}

    def changes(self) -> Message:
        """Copies of the groups that may have changed. An empty one has been removed."""
        return {group: to_wire(tensors, None) for group, tensors in self.opened.items()}
