"""The meter that every message passes."""

from collections import Counter
from typing import Any, Literal

from fedcv.engine.message import SCORING, Message, bytes_by_kind


class Traffic:
    """Bytes by direction and kind, summed over clients.

    Scoring has a total of its own, so that a method's cost does not depend on how often it is scored.
    """

    def __init__(self, clients: int) -> None:
        self._clients = clients
        self._training: Counter[str] = Counter()
        self.scoring: Counter[str] = Counter()

    def count(self, exchange: str, direction: Literal["down", "up"], message: Message) -> None:
        self.add(exchange, direction, bytes_by_kind(message))

    def add(self, exchange: str, direction: Literal["down", "up"], sizes: dict[str, int], times: int = 1) -> None:
        totals = self.scoring if exchange in SCORING else self._training
        for kind, size in sizes.items():
            totals[f"{direction}/{kind}"] += size * times

    @property
    def bytes_per_client(self) -> float:
        return self._training.total() / self._clients

    @property
    def by_kind(self) -> dict[str, float]:
        """``bytes_per_client`` in parts, with keys such as ``up/update``."""
        return {key: count / self._clients for key, count in sorted(self._training.items())}

    def state_dict(self) -> dict[str, Any]:
        return {"training": dict(self._training), "scoring": dict(self.scoring)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._training, self.scoring = Counter(state["training"]), Counter(state["scoring"])
