"""Which clients hold which views, and so whom the recipe's queries go to."""

from torch import Tensor

from fedcv import Query, Server, Sums


class Holders:
    """``held`` has each client's views. Of what a query has by view, a client is sent only its own."""

    def __init__(self, server: Server, held: dict[int, list[int]]) -> None:
        self.server, self._held = server, held

    def ask(self, query: Query) -> Sums:
        return self.server.ask(query, self._held, self._held)

    def ask_view(self, view: int, query: Query) -> Sums:
        return self.server.ask(query, [client_id for client_id, views in self._held.items() if view in views])

    def ask_linking(self, query: Query) -> Sums:
        """Those with several views."""
        return self.server.ask(query, [i for i, views in self._held.items() if len(views) > 1], self._held)

    @property
    def minimum(self) -> int:
        """The sites' minimum count, or 0 if none holds."""
        policy = self.server.plan.policy
        return policy.fewest if policy and policy.fewest > 1 else 0

    def rounded(self, tensor: Tensor) -> Tensor:
        """In the wire's type. Whatever the server derives from something sent must start from this."""
        return tensor.to(self.server.plan.wire)
