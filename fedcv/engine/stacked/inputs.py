"""What a stacked pass takes from its clients besides weights and batches: their own tensors, and random draws."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.seeds import Stream
from fedcv.engine.stacked.trees import Unstackable


class Members(NamedTuple):
    """The clients of one pass, and whether they ``keep`` what it writes into their tensors."""

    clients: list[Client]
    streams: list[Stream]
    keep: bool = True


class Source(NamedTuple):
    """``fetch`` gives some tensors, each as the list of the members' own. It can be asked again in a later pass."""

    name: Hashable
    fetch: Callable[[Members], Sequence[Sequence[Tensor]]]


class Inputs:
    """Stacks each source when the pass asks for it; or all at once beforehand, if they are known from a pass before.

    Attributes:
        obstacle: Why a replay of this pass's kernels could differ from running its code again, if it could.
        capturing: Whether a graph is being recorded, in which generators may not be touched.
    """

    def __init__(self, members: Members, sources: Sequence[Source] | None = None) -> None:
        self.members, self.sources, self._known = members, list(sources or ()), sources is not None
        self.obstacle: str | None = None
        self.capturing = False
        self._parts = [source.fetch(members) for source in self.sources]
        self._stacks = [[torch.stack(list(own)) for own in parts] for parts in self._parts]
        self._taken = 0

    def take(self, source: Source) -> list[Tensor]:
        if not self._known:
            self.sources.append(source)
            self._parts.append(parts := source.fetch(self.members))
            self._stacks.append([torch.stack(list(own)) for own in parts])
        elif self._taken == len(self.sources) or self.sources[self._taken].name != source.name:
            raise Unstackable("a step depends on something that changes unseen")
        self._taken += 1
        return self._stacks[self._taken - 1]

    def rewind(self) -> None:
        self._taken = 0

    def refill(self, members: Members) -> None:
        """Put another pass's values in the same memory. Versions go on telling which stacks the pass writes to."""
        self.members, self._parts = members, [source.fetch(members) for source in self.sources]
        for stacks, parts in zip(self._stacks, self._parts, strict=True):
            for stack, own in zip(stacks, parts, strict=True):
                torch.stack(list(own), out=stack.data)

    def write_back(self) -> None:
        """Give the clients what the pass has changed in place, and let go of them."""
        for stacks, parts in zip(self._stacks, self._parts, strict=True):
            for stack, own in zip(stacks, parts, strict=True):
                if stack._version and self.members.keep:
                    torch._foreach_copy_(list(own), stack.detach().unbind())
        self._parts, self.members = [], Members([], [])
