"""The server's questions to the clients. It reads only the totals of their answers."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedcv import Server, Tensors
from fedcv.errors import require
from fedcv.system.console import say

LINEAR, KERNEL = "linear", "kernel"
PREFIX = "cca/"
_SECONDS_BETWEEN_NOTICES = 20


class Sums:
    """Asks the clients that are in the federation's sums. One that fails to answer is left out from then on.

    Args:
        held: By client, the views that it holds. It is changed in place.
    """

    def __init__(self, server: Server, held: dict[int, list[int]]) -> None:
        self.server, self.held = server, held
        self._asked, self._said = 0, time.monotonic()

    def having(self, view: int) -> list[int]:
        return [client_id for client_id, views in self.held.items() if view in views]

    def rounded(self, tensor: Tensor) -> Tensor:
        """As it travels. Whatever the server derives from something sent must start from this."""
        return tensor.to(self.server.plan.wire)

    def ask(
        self,
        question: str,
        like: dict[str, tuple[int, ...] | Tensor],
        given: Tensors | None = None,
        by_view: Callable[[int], Tensors] | None = None,
        clients: Iterable[int] | None = None,
    ) -> Tensors:
        """The sum of the answers, whose shapes are those in ``like``.

        Every client is sent ``given``, and for each of its views ``by_view``, under names that end in /VIEW.
        """
        self._asked += 1
        if time.monotonic() - self._said > _SECONDS_BETWEEN_NOTICES:
            say(f"Round {self.server.round} is at its exchange {self._asked}: {question.replace('_', ' ')}.")
            self._said = time.monotonic()
        parts = {view: by_view(view) for view in set().union(*self.held.values())} if by_view else {}

        def message(client_id: int) -> dict[str, Tensors]:
            own = {f"{name}/{v}": t for v in self.held[client_id] for name, t in parts.get(v, {}).items()}
            return {"cca": (given or {}) | own}

        asked = set(self.held if clients is None else clients)
        expected = {name: torch.empty(shape) if isinstance(shape, tuple) else shape for name, shape in like.items()}
        replies = self.server.exchange(PREFIX + question, {question: expected}, asked, message, exact=True)
        for client_id in asked - {client_id for client_id, _ in replies}:
            del self.held[client_id]
        require(self.held, f"No client has answered the exchange {PREFIX}{question}.")
        return self.server.sum(question)
