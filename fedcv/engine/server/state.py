"""What the server knows. The round fills it in, and callbacks reach it through ``Server``."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule

from fedcv.engine.message import Message, Tensors
from fedcv.engine.plan import Plan
from fedcv.engine.server.versions import TensorVersions
from fedcv.engine.totals import KindTotal
from fedcv.engine.traffic import Traffic


@dataclass
class Training:
    """One training exchange: what the callbacks have asked for, and what has come back.

    Attributes:
        outbox: Further tensors to send, by client id, or under ``None`` for all.
        askers: By kind, the callback that expects it.
        factors: By client, how many times its samples count in the means.
        replying: The client whose reply the callbacks are reading.
    """

    sampled: list[int]
    withheld: set[str]
    accepted: list[int] = field(default_factory=list)
    outbox: dict[int | None, Message] = field(default_factory=lambda: defaultdict(dict))
    expected: Message = field(default_factory=dict)
    askers: dict[str, Any] = field(default_factory=dict)
    damping: dict[str, float] = field(default_factory=dict)
    factors: dict[int, list[float]] = field(default_factory=dict)
    totals: dict[str, KindTotal] = field(default_factory=dict)
    replying: int | None = None

    def weight(self, client_id: int, samples: int) -> float:
        """What a client counts in the means."""
        weight: float = samples
        for factor in self.factors.get(client_id, ()):
            weight *= factor
        return weight


@dataclass
class ServerState:
    """The run so far, and the round in progress.

    Attributes:
        factors: Those of ``Training`` that were given while clients were sampled.
        sites: By client, the name of the real site that holds it. A simulated client is a site by itself.
        speeds: By client, its samples a second on a simulated clock.
        left_out: The clients that have failed to answer a query in this round.
        caller: The callback whose hook is running.
        exchanged: By callback and kind, the totals of its latest exchanges in this round.
    """

    model: LightningModule
    plan: Plan
    callbacks: list[Any]
    versions: TensorVersions
    traffic: Traffic
    round: int = 0
    samples: dict[int, int] = field(default_factory=dict)
    sites: dict[int, str] = field(default_factory=dict)
    speeds: dict[int, float] = field(default_factory=dict)
    local: set[str] = field(default_factory=set)
    excluded: set[int] = field(default_factory=set)
    left_out: set[int] = field(default_factory=set)
    local_work: dict[int, Tensors] = field(default_factory=dict)
    factors: dict[int, list[float]] = field(default_factory=dict)
    logs: dict[str, float] = field(default_factory=dict)
    training: Training = field(default_factory=lambda: Training([], set()))
    caller: Any = None
    exchanged: dict[tuple[int, str], KindTotal] = field(default_factory=dict)
