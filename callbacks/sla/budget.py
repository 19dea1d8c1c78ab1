"""What SLA's budget leaves to choose, in the bytes that a client uploads in a round."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedcv.errors import FedCVError, listing, require

SLACK = 1e-6
"""A fraction of the model may miss a whole number of bytes by rounding."""
_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Allowance:
    """Blocks with their ``costs``, and the bytes that are ``spare`` once the mandatory ones have been paid for.

    ``waived`` says that the paper's mandatory blocks were made optional, because they are the whole model.
    """

    costs: dict[str, int]
    model_bytes: int
    mandatory: list[str]
    spare: float
    waived: bool

    @property
    def optional(self) -> dict[str, int]:
        return {block: cost for block, cost in self.costs.items() if block not in self.mandatory}

    @property
    def fits_all(self) -> bool:
        return sum(self.optional.values()) <= self.spare + SLACK

    def for_selection(self, weak_share: float | None) -> float:
        """The spare bytes without the weak blocks' share, which never takes the room of the only selected block."""
        if self.fits_all:
            return self.spare
        return max(self.spare * (1 - (weak_share or 0)), min(self.spare, max(self.optional.values())))

    def room_under(self, cap: float | str, signature_bytes: int) -> float:
        """What a hard limit leaves for optional blocks, in a round with signatures."""
        limit, needed = to_bytes("cap", cap, self.model_bytes), self.model_bytes - sum(self.optional.values())
        what = "the mandatory blocks, the signatures and the tensors outside blocks"
        _require_room("cap", limit, needed + signature_bytes, self.model_bytes, what)
        return limit - needed - signature_bytes

    def remark(self) -> str:
        """What a user must know, if SLA does not choose as its paper means it to."""
        idle, saves = "SLA has nothing to choose", "so all travel in every round, and it saves no bytes"
        large = [block for block, cost in self.optional.items() if cost > self.spare + SLACK]
        if not self.optional:
            return f"{idle}: every block is mandatory, {saves}. Use more than {len(self.costs)}, or lower mandatory"
        if self.fits_all:
            return f"{idle}: every block fits its budget, {saves}"
        if len(large) == len(self.optional):
            return f"{idle}: its budget has no room to select a block beside the mandatory ones"
        remarks = [f"SLA can never select {listing(large)}, which its budget has no room for"] * bool(large)
        remarks += [
            "SLA departs from its paper: no block is mandatory here. Set mandatory to 2 to follow it"
        ] * self.waived
        return ". ".join(remarks)


def allow(costs: dict[str, int], model_bytes: int, budget: float | str | None, at_ends: int | None) -> Allowance:
    """``costs`` are in the model's order. ``budget`` and ``at_ends`` are SLA's ``budget`` and ``mandatory``."""
    limit = to_bytes("budget", 0.5 if budget is None else budget, model_bytes)
    waived = at_ends is None and len(costs) <= 4 and limit + SLACK < sum(costs.values())
    ends = 0 if waived else 2 if at_ends is None else at_ends
    mandatory = [block for i, block in enumerate(costs) if min(i, len(costs) - 1 - i) < ends]
    needed, others = sum(costs[block] for block in mandatory), [costs[b] for b in costs if b not in mandatory]
    if budget is None or not others:
        limit = max(limit, needed + max(others, default=0))
    if waived:
        _require_room("budget", limit, min(others), model_bytes, "no mandatory blocks and one other")
    _require_room("budget", limit, needed, model_bytes, f"its {len(mandatory)} mandatory blocks")
    return Allowance(costs, model_bytes, mandatory, limit - needed, waived)


def fill(ranked: Iterable[str], costs: Mapping[str, int], budget: float) -> list[str]:
    """Equation 11, greedily: take blocks in this order, and pass over any that no longer fits."""
    taken = []
    for block in ranked:
        if costs[block] <= budget + SLACK:
            taken.append(block)
            budget -= costs[block]
    return taken


def to_bytes(option: str, size: float | str, model_bytes: int) -> float:
    if isinstance(size, str):
        match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]+)", size.strip().lower())
        if match and match[2] in _UNITS:
            return float(match[1]) * _UNITS[match[2]]
    elif 0 < size <= 1:
        return size * model_bytes
    raise FedCVError(f"SLA: {option} must be a fraction of the model up to 1, or a size such as 20MB, not {size!r}.")


def _require_room(option: str, given: float, needed: int, model_bytes: int, what: str) -> None:
    require(
        needed <= given + SLACK,
        f"SLA: {option} is {given:,.0f} bytes, but {what} take {needed:,} ({needed / model_bytes:.1%} of the model). "
        f"Raise {option}, or lower mandatory.",
    )
