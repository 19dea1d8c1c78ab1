"""Simulated time: how long a run would take, given each client's speed and link."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedcv.engine.link import Call, Link, reply_sizes
from fedcv.engine.message import TRAIN, Message
from fedcv.engine.plan import Plan
from fedcv.engine.seeds import derive_seed
from fedcv.errors import require


class Pace(NamedTuple):
    """One client's samples a second, and bytes a second."""

    speed: float
    bandwidth: float


@dataclass(frozen=True)
class Clock:
    """Gives each simulated client a speed and a link. The time that a run would take is its ``simulated_seconds``.

    A client's turn takes the latency and its bytes each way, and its work. Clients work side by side, and the server
    waits for all that it has asked, unless training is asynchronous. Scoring, and the server's own work, take no time.

    Args:
        speed: The samples that a client trains on in a second. A list has each client's, by id.
        bandwidth: A client's link in megabits a second, each way. A list has each client's, by id.
        latency: The seconds that any message takes besides.
        spread: Each speed and each bandwidth is multiplied by exp(spread × a normal draw), from the run's seed.
        slow_share: The share of the clients that are stragglers. They are drawn from the run's seed.
        slowdown: Divides a straggler's speed and bandwidth.
    """

    speed: float | list[float] = 100.0
    bandwidth: float | list[float] = 100.0
    latency: float = 0.02
    spread: float = 0.0
    slow_share: float = 0.0
    slowdown: float = 10.0

    def __post_init__(self) -> None:
        for name in ("speed", "bandwidth", "slowdown"):
            for value in given if isinstance(given := getattr(self, name), list) else [given]:
                require(0 < value < math.inf, f"trainer.clock.{name} must be above 0 and finite, not {value}.")
        for name, most in (("latency", 86400), ("spread", 10), ("slow_share", 1)):
            value = getattr(self, name)
            require(0 <= value <= most, f"trainer.clock.{name} must be from 0 to {most}, not {value}.")

    def paces(self, clients: list[int], seed: int) -> dict[int, Pace]:
        draws = random.Random(derive_seed(seed, "clock"))
        slow = draws.sample(clients, len(clients))[: round(self.slow_share * len(clients))]

        def each(name: str, unit: float) -> Iterator[float]:
            values = given if isinstance(given := getattr(self, name), list) else [given] * len(clients)
            require(
                len(values) == len(clients),
                f"trainer.clock.{name} has {len(values)} values for {len(clients)} clients. Give one, or one for each.",
            )
            for client_id, value in zip(clients, values, strict=True):
                yield unit * value * draws.lognormvariate(0, self.spread) / (self.slowdown if client_id in slow else 1)

        return dict(zip(clients, map(Pace, each("speed", 1), each("bandwidth", 1e6 / 8)), strict=True))


class TimedLink:
    """A ``Link`` that keeps the simulated time of another's exchanges, and tells asynchronous ``Arrivals`` by it.

    Args:
        work: Gives what a message asks of a client, in training samples.

    Attributes:
        running: Whether exchanges take time now.
        now: The server's time, in seconds.
    """

    def __init__(
        self, link: Link, clock: Clock, clients: list[int], plan: Plan, work: Callable[[Call, int, Message], float]
    ) -> None:
        self._link, self._latency, self._plan, self._work, self.settle = link, clock.latency, plan, work, link.settle
        self.paces, self.running, self.now = clock.paces(clients, plan.seed), False, 0.0
        self._ends: dict[int, float] = {}

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        return self._timed(call, messages) if self.running else self._link.deliver(call, messages)

    def _timed(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        began, seconds = self.now, dict[int, float]()

        def outgoing() -> Iterator[tuple[int, Message]]:
            for i, message in messages:
                seconds[i] = self._passage(i, message) + self._work(call, i, message) / self.paces[i].speed
                yield i, message

        for client_id, reply in self._link.deliver(call, outgoing()):
            end = began + seconds[client_id] + self._passage(client_id, reply)
            if self._plan.asynchronous and call.exchange == TRAIN:
                self._ends[client_id] = end
            else:
                self.now = max(self.now, end)
            yield client_id, reply

    def _passage(self, client_id: int, message: Message) -> float:
        sizes = reply_sizes(message)
        return 0.0 if self._plan.pooled else self._latency + sum(sizes.values()) / self.paces[client_id].bandwidth

    def under_way(self) -> Set[int]:
        return self._ends.keys()

    def next_finished(self) -> list[int]:
        if not self._ends:
            return []
        end, client_id = min((end, client_id) for client_id, end in self._ends.items())
        self.now = max(self.now, end)
        del self._ends[client_id]
        return [client_id]

    def state_dict(self) -> dict[str, Any]:
        return {"now": self.now, "ends": dict(self._ends)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.now, self._ends = state["now"], state["ends"]
