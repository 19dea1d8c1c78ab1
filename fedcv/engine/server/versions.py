"""The global tensors, their versions, and which version each client keeps."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from fedcv.engine.message import BUFFERS, WEIGHTS, Message, Tensors, to_wire
from fedcv.engine.weights import model_tensors


class TensorVersions:
    """Decides what a client must download.

    A client keeps only the tensors that it did not upload. It is sent the rest of its part of the model, and any
    that has changed since. Its part is the whole model unless one was assigned. Frozen tensors are in no
    message: sites build them, and the clients in this process read the server's.
    """

    def __init__(self, model: nn.Module, wire: torch.dtype) -> None:
        self.weights = {name: tensor.detach() for name, tensor in model_tensors(model).items()}
        self.parameters = {name: self.weights[name] for name, _ in model.named_parameters()}
        self.buffers = {name: tensor for name, tensor in self.weights.items() if name not in self.parameters}
        self.frozen: set[str] = set()
        self._model, self._wire = model, wire
        self._versions = dict.fromkeys(self.weights, 0)
        self._kept: dict[int, dict[str, int]] = {}
        self._parts: dict[int, tuple[set[str], set[str]]] = {}
        self._packed: Message | None = None

    def assign(self, client_id: int, trained: set[str], read: set[str]) -> None:
        self._parts[client_id] = (trained, trained | read)

    def trained_by(self, client_id: int) -> Set[str]:
        return self._parts[client_id][0] if client_id in self._parts else self.weights.keys()

    def held_by(self, client_id: int) -> Set[str]:
        return self._parts[client_id][1] if client_id in self._parts else self.weights.keys()

    def known(self) -> set[int]:
        """The clients that have a part of their own, or keep a tensor."""
        return {*self._parts, *(client_id for client_id, kept in self._kept.items() if kept)}

    def current_at(self, client_id: int) -> set[str]:
        """The tensors that it keeps, and is not sent, since the global ones have not changed."""
        return {name for name, version in self._kept.get(client_id, {}).items() if version == self._versions[name]}

    def version(self, name: str) -> int:
        return self._versions[name]

    def frozen_tensors(self) -> Tensors:
        return {name: tensor for name, tensor in self.parameters.items() if name in self.frozen}

    def thaw(self, names: Set[str]) -> None:
        """Make frozen tensors ordinary. They move to new memory, since clients may still read the old."""
        for name in names & self.frozen:
            self._model.get_parameter(name).data = self.weights[name].data = self.weights[name].clone()
        self.frozen -= names

    def pack(self, weights: Mapping[str, Tensor]) -> Message:
        """A whole model as a message. Buffers travel exactly: rounding would corrupt counters and constants."""
        return {
            WEIGHTS: to_wire({name: weights[name] for name in self.parameters if name not in self.frozen}, self._wire),
            BUFFERS: to_wire({name: weights[name] for name in self.buffers}, None),
        }

    def lacking(self, client_id: int, local: set[str]) -> Message:
        if self._packed is None:
            self._packed = self.pack(self.weights)
        kept, wanted = self._kept.get(client_id, {}), self.held_by(client_id) - local
        return {
            kind: {n: t for n, t in tensors.items() if n in wanted and kept.get(n) != self._versions[n]}
            for kind, tensors in self._packed.items()
        }

    def note_kept(self, client_id: int, names: Set[str]) -> None:
        self._kept[client_id] = {n: self._versions[n] for n in sorted(names) if n not in self.frozen} if names else {}

    def note_changed(self, names: Iterable[str]) -> None:
        for name in names:
            self._versions[name] += name not in self.frozen
        self._packed = None

    def state_dict(self) -> dict[str, Any]:
        parts = {client_id: [sorted(names) for names in part] for client_id, part in self._parts.items()}
        state = {"weights": self.weights, "versions": self._versions, "kept": self._kept, "parts": parts}
        return state | {"frozen": sorted(self.frozen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.weights.items():
            tensor.copy_(state["weights"][name])
        self._versions, self._kept, self._packed = state["versions"], state["kept"], None
        self.frozen = set(state["frozen"])
        self._parts = {client_id: (set(trained), set(held)) for client_id, (trained, held) in state["parts"].items()}
