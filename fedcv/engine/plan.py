"""What a run does, round by round. Both sides derive it from the configuration, so it is never sent."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

import torch

from fedcv.data.policy import SitePolicy
from fedcv.errors import require_positive


@dataclass(frozen=True)
class Phase:
    """A stretch of rounds with the same local work.

    Attributes:
        name: Modules read it as ``self.trainer.phase.name``, callbacks as ``server.phase`` or ``client.phase``.
        rounds: How many rounds it lasts.
        local_epochs: Passes over a client's data in a round.
        local_steps: Optimiser steps in a round, in place of ``local_epochs``.
        in_turn: Pass one model through the clients, each starting from the result of the one before.
        train: False makes its rounds consist of the callbacks' exchanges alone.
    """

    name: str = "train"
    rounds: int = 1
    local_epochs: int = 1
    local_steps: int | None = None
    in_turn: bool = False
    train: bool = True

    def __post_init__(self) -> None:
        require_positive("trainer", rounds=self.rounds, local_epochs=self.local_epochs, local_steps=self.local_steps)


def make_phases(
    phases: list[Phase] | None, rounds: int | None, local_epochs: int | None, local_steps: int | None
) -> tuple[Phase, ...]:
    """The phases of a run. Options that are set override those of every phase."""
    require_positive("trainer", rounds=rounds, local_epochs=local_epochs, local_steps=local_steps)
    phases = phases or [Phase(rounds=10)]
    if local_epochs or local_steps:
        phases = [replace(phase, local_epochs=local_epochs or 1, local_steps=local_steps) for phase in phases]
    if rounds is None:
        return tuple(phases)
    # Each phase keeps one round, and the others are shared in proportion. Too few rounds drop the last phases.
    phases = phases[:rounds]
    spare = [phase.rounds - 1 for phase in phases]
    ends = [(rounds - len(phases)) * total // max(sum(spare), 1) for total in accumulate(spare)]
    ends[-1] = rounds - len(phases)
    return tuple(replace(p, rounds=1 + end - start) for p, start, end in zip(phases, [0, *ends], ends, strict=False))


@dataclass(frozen=True)
class Plan:
    """The trainer's settings that the server and the clients act on."""

    phases: tuple[Phase, ...]
    seed: int
    wire: torch.dtype
    participation: float
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    lr_schedule: Literal["constant", "cosine"]
    warmup_rounds: float
    keep_optimizer_state: bool
    pooled: bool
    stack_clients: int | None = None
    lr_scale: float = 1.0
    replay: bool = True
    summed: bool = False
    """Whether a ``Summation`` hides single replies."""
    private: bool = False
    """Whether the run is differentially private."""
    policy: SitePolicy | None = None
    """The rules of the run's sites. A simulation has none, unless it is given some."""
    inherits: bool = False
    """At the server: whether the run starts from a stored model."""
    asynchronous: bool = False
    """Whether clients keep their training replies until the server collects them."""
    monitored: bool = False
    """At the server: whether the model of any scored round may be the run's result."""

    @property
    def rounds(self) -> int:
        return sum(phase.rounds for phase in self.phases)

    @property
    def trains(self) -> bool:
        return any(phase.train for phase in self.phases)

    @property
    def scales_rate(self) -> bool:
        return self.lr_schedule != "constant" or bool(self.warmup_rounds) or self.lr_scale != 1

    def locate(self, round: int) -> tuple[Phase, int]:
        """The phase of a round (counted from 1), and how many of its rounds came before."""
        before = max(round - 1, 0)
        for phase in self.phases[:-1]:
            if before < phase.rounds:
                return phase, before
            before -= phase.rounds
        return self.phases[-1], before

    def lr_factor(self, round: int, step: int, steps: int) -> float:
        """The learning rate's multiplier at one of a client's steps. Each phase has a schedule of its own."""
        return self.lr_scale * self._scheduled(round, step, steps)

    def _scheduled(self, round: int, step: int, steps: int) -> float:
        phase, before = self.locate(round)
        elapsed = before + step / steps
        if elapsed < self.warmup_rounds:
            return min(1.0, (elapsed + 1 / steps) / self.warmup_rounds)
        if self.lr_schedule == "constant":
            return 1.0
        return 0.5 * (1 + math.cos(math.pi * (elapsed - self.warmup_rounds) / (phase.rounds - self.warmup_rounds)))
