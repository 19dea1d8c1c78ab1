"""The weights of several clients as one tensor for each of the module's, with the clients first."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedcv.engine.message import Tensors
from fedcv.engine.stacked.trees import Unstackable


class Stack:
    """It can stand in for the module's own tensors: whole under ``vmap``, or one client's row at a time."""

    def __init__(self, model: nn.Module, values: list[Tensors]) -> None:
        self._own: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        names = {id(tensor): name for name, tensor in self._own.items()}
        # A tied tensor has several places.
        self._places = [
            (holder, key, names[id(tensor)])
            for module in model.modules()
            for holder in (module._parameters, module._buffers)
            for key, tensor in holder.items()
            if tensor is not None
        ]
        self._buffer_places = [place for place in self._places if not isinstance(self._own[place[2]], nn.Parameter)]
        with torch.no_grad():
            self.tensors = {name: _stack_of([v.get(name, own) for v in values], own) for name, own in self._own.items()}
        self._rows = {name: tensor.detach().unbind() for name, tensor in self.tensors.items()}
        self.parameters = {name: own for name, own in self._own.items() if isinstance(own, nn.Parameter)}

    def follow_module(self) -> dict[Tensor, Tensor]:
        """Freeze the parameters that the module has frozen, and return each one's stack."""
        return {own: self.tensors[name].requires_grad_(own.requires_grad) for name, own in self.parameters.items()}

    def set_rows(self, name: str, rows: Any, values: Tensor) -> None:
        """Give a buffer new values in new memory, since the backward pass may yet need the old."""
        self.tensors[name] = stack = self.tensors[name].clone()
        stack[rows] = values
        self._rows[name] = stack.unbind()

    @contextmanager
    def substituted(self, batched: Mapping[str, Tensor]) -> Iterator[Tensors]:
        """Put batched tensors in the module's places. What it yields gets the buffers that the module has replaced."""
        replacements: Tensors = {}
        for holder, key, name in self._places:
            holder[key] = batched[name]  # type: ignore[assignment]
        for name in self.parameters:
            batched[name]._is_param = True  # for isinstance(weight, nn.Parameter)
        try:
            yield replacements
            for holder, key, name in self._places:
                if (now := holder.get(key)) is not batched[name]:
                    replacements[name] = self._replacement(name, now).detach().clone()
        finally:
            for holder, key, name in self._places:
                holder[key] = self._own[name]  # type: ignore[assignment]

    def each(self, gradients: bool = False) -> Generator[int, None, None]:
        """Yield each client's number while the module's tensors are views of that client's rows."""
        parameters = [(own, self._rows[name], own.data) for name, own in self.parameters.items()]
        stacks = [self.tensors[name] for name in self.parameters]
        slopes = [None if stack.grad is None else stack.grad.unbind() for stack in stacks] if gradients else []
        count = len(stacks[0])
        found: list[list[Tensor | None]] = [[] for _ in slopes]
        try:
            for number in range(count):
                for own, rows, _ in parameters:
                    own.data = rows[number]
                for (own, _, _), slope in zip(parameters, slopes, strict=False):
                    own.grad = slope and slope[number]  # type: ignore[assignment]
                for holder, key, name in self._buffer_places:
                    holder[key] = self._rows[name][number]  # type: ignore[assignment]
                yield number
                # A hook may have replaced a tensor instead of writing into it.
                for own, rows, _ in parameters:
                    if own.data_ptr() != rows[number].data_ptr():
                        rows[number].copy_(own.data)
                for holder, key, name in self._buffer_places:
                    if (now := holder.get(key)) is not self._rows[name][number]:
                        self._rows[name][number].copy_(self._replacement(name, now).detach())
                for (own, _, _), kept in zip(parameters, found, strict=False):
                    kept.append(own.grad)
        finally:
            for own, _, data in parameters:
                own.data, own.grad = data, None
            for holder, key, name in self._buffer_places:
                holder[key] = self._own[name]  # type: ignore[assignment]
        for stack, slope, kept in zip(stacks, slopes, found, strict=False):
            if slope is None or any(a is not b for a, b in zip(slope, kept, strict=True)):
                stack.grad = _stacked(kept)

    def _replacement(self, name: str, now: Tensor | None) -> Tensor:
        own, shared = self._own[name], sum(place[2] == name for place in self._places) > 1
        if now is None or name in self.parameters or shared or (now.shape, now.dtype) != (own.shape, own.dtype):
            raise Unstackable(f"a step replaces {name} with a tensor of another kind")
        return now


def _stack_of(rows: list[Tensor], like: Tensor) -> Tensor:
    stack = like.new_empty((len(rows), *like.shape))
    if all(row is rows[0] for row in rows):
        return stack.copy_(rows[0])
    torch._foreach_copy_(stack.unbind(), rows)
    return stack


def _stacked(gradients: list[Tensor | None]) -> Tensor | None:
    given = [gradient for gradient in gradients if gradient is not None]
    if 0 < len(given) < len(gradients):
        raise Unstackable("a parameter has a gradient at only some clients")
    return torch.stack(given) if given else None
