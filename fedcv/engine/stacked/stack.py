"""The weights of several clients as one tensor for each of the module's, with the clients first."""

from collections.abc import Callable, Container, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from fedcv.engine.message import Tensors
from fedcv.engine.stacked.trees import Unstackable

Rows = slice | Tensor
"""Some clients of a stack: a run of neighbours, or their numbers."""
_FEWEST_OUTPUTS = 16  # a matrix with shorter rows is slower than any other


class Stack:
    """It can stand in for the module's own tensors: whole under ``vmap``, or one client's row at a time.

    Args:
        memory: Gives room for so many rows of a named tensor.
        turned: Keep some linear layers' matrices transposed. Only those layers may then use them.
        shared: The frozen tensors that have no rows, because the module's own serve all clients.

    Attributes:
        leaves: What the optimiser steps. ``tensors`` are the same in the module's shapes.
    """

    def __init__(
        self,
        model: nn.Module,
        count: int,
        memory: Callable[[str, Tensor, int], Tensor],
        turned: bool,
        shared: Container[str],
    ) -> None:
        named = (*model.named_parameters(), *model.named_buffers())
        self._own: Tensors = {name: tensor for name, tensor in named if name not in shared}
        names = {id(tensor): name for name, tensor in self._own.items()}
        # A tied tensor has several places.
        self._places = [
            (holder, key, names[id(tensor)])
            for module in model.modules()
            for holder in (module._parameters, module._buffers)
            for key, tensor in holder.items()
            if id(tensor) in names
        ]
        self._buffer_places = [place for place in self._places if not isinstance(self._own[place[2]], nn.Parameter)]
        self.count, self.turned = count, _matrices_to_turn(model, names) if turned else set()
        self.leaves = {n: memory(n, self.turn(n, own), self.count).detach() for n, own in self._own.items()}
        self.tensors = {name: self.turn(name, leaf.detach()) for name, leaf in self.leaves.items()}
        self.parameters = {name: own for name, own in self._own.items() if isinstance(own, nn.Parameter)}

    @torch.no_grad()
    def load(self, values: list[Tensors]) -> None:
        """Give each row its tensors. The module's own stand in for any that are missing."""
        alike = all(own is values[0] for own in values)
        for name, own in self._own.items():
            rows = [each.get(name, own) for each in (values[:1] if alike else values)]
            if alike or all(row is rows[0] for row in rows):
                self.leaves[name].copy_(self.turn(name, rows[0]).contiguous())
            else:
                torch._foreach_copy_(self.tensors[name].unbind(), rows)

    def follow_module(self) -> dict[Tensor, Tensor]:
        """Freeze the parameters that the module has frozen, and return each one's stack."""
        return {own: self.leaves[name].requires_grad_(own.requires_grad) for name, own in self.parameters.items()}

    def take(self, rows: Rows) -> Tensors:
        """Some clients' tensors, as the leaves of a pass. ``as_shaped`` gives them the module's shapes."""
        whole, taken = isinstance(rows, slice) and rows.stop - rows.start == self.count, {}
        for name, stack in self.leaves.items():
            part = stack.detach() if whole else stack.detach()[rows].detach()
            taken[name] = part.requires_grad_(stack.requires_grad)
        return taken

    @torch.no_grad()
    def give_back(self, rows: Rows, taken: Tensors, replaced: Tensors) -> None:
        """After the backward pass, keep what the step has written into them, or put in their place."""
        copied = not isinstance(rows, slice)
        written = {n: t for n, t in taken.items() if n not in self.parameters or t._version} if copied else {}
        for name, values in (written | replaced).items():
            self.leaves[name][rows] = values

    def add_gradients(self, rows: Rows | None, gradients: Tensors) -> None:
        """Without ``rows`` they are the whole step's, and are not copied."""
        for name, gradient in gradients.items():
            stack = self.leaves[name]
            if rows is None:
                stack.grad = gradient
                continue
            stack.grad = total = torch.zeros_like(stack) if stack.grad is None else stack.grad
            total[rows].add_(gradient) if isinstance(rows, slice) else total.index_add_(0, rows, gradient)

    def as_shaped(self, taken: Tensors) -> Tensors:
        return taken | {name: taken[name].mT for name in self.turned}

    def turn(self, name: str, tensor: Tensor) -> Tensor:
        """From the module's shape to the leaf's, or back."""
        return tensor.mT if name in self.turned else tensor

    @cached_property
    def _rows(self) -> dict[str, tuple[Tensor, ...]]:
        return {name: tensor.detach().unbind() for name, tensor in self.tensors.items()}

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

    def each(self, count: int, gradients: bool = False) -> Generator[int, None, None]:
        """Yield the first clients' numbers, each while the module's tensors are views of that client's rows."""
        parameters = [(own, self._rows[name], own.data) for name, own in self.parameters.items()]
        stacks = [self.leaves[name] for name in self.parameters]
        slopes = [None if stack.grad is None else stack.grad.unbind() for stack in stacks] if gradients else []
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
            if slope is None or any(a is not b for a, b in zip(slope, kept, strict=False)):
                stack.grad = _stacked(kept, self.count)

    def _replacement(self, name: str, now: Tensor | None) -> Tensor:
        own, shared = self._own[name], sum(place[2] == name for place in self._places) > 1
        if now is None or name in self.parameters or shared or (now.shape, now.dtype) != (own.shape, own.dtype):
            raise Unstackable(f"a step replaces {name} with a tensor of another kind")
        return now


def _matrices_to_turn(model: nn.Module, names: dict[int, str]) -> set[str]:
    """On a CPU, a batch of small products is several times faster if a wide matrix is [inputs, outputs] in memory."""
    weights = [module._parameters.get("weight") for module in model.modules() if type(module) is nn.Linear]
    matrices = [weight for weight in weights if weight is not None and id(weight) in names and weight.ndim == 2]
    return {names[id(w)] for w in matrices if w.shape[1] > w.shape[0] >= _FEWEST_OUTPUTS}


def _stacked(gradients: list[Tensor | None], count: int) -> Tensor | None:
    given = [gradient for gradient in gradients if gradient is not None]
    if 0 < len(given) < len(gradients):
        raise Unstackable("a parameter has a gradient at only some clients")
    return torch.stack(given + [torch.zeros_like(given[0])] * (count - len(given))) if given else None
