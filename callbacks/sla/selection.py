"""Choosing the blocks that travel."""

import logging
import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import torch
from lightning.pytorch import LightningModule

from callbacks.sla.budget import SLACK, Allowance, allow, fill, to_bytes
from callbacks.sla.signatures import CountSketch, agreement_and_salience, signature
from callbacks.support import find_blocks
from fedcv import Callback, Client, Server, Stage
from fedcv.errors import listing, require, require_non_negative, require_positive

_log = logging.getLogger("fedcv")


class SLA(Callback):
    """Synchronises only the blocks on which clients agree most, under a budget (equations 7 to 13).

    A selected block is averaged in full. Any other moves by a small weight, or is gated if that is too small: then
    it is not sent, and clients continue training their own copies. Tensors outside blocks are always synchronised.
    Signatures travel with the updates of a decision round, so a choice rests on earlier rounds' signatures.
    A block's weight scales the step that a server optimiser has made. A budget below the mandatory blocks is an error.

    Args:
        budget: The bytes of blocks that a client uploads in a round (B): a fraction of the model, or a size
            such as 20MB. They are counted as the run's codec sends them. None is half of the model, or, if that is
            more, the mandatory blocks and the largest other one.
        cap: A hard limit, in the same form, on all weights and signatures that a client uploads in a round.
        staleness: Added to a block's priority, which is at most 1, for each round since it was selected. At 0, as
            published, a block can stay gated for good. At 1 or more, blocks take turns.
        decision_interval: Rounds between signatures (τ).
        mandatory: How many blocks at each end of the model are always selected; the paper has 2. If that is every
            block, all travel whatever the budget. None is 2, but 0 where that would be every block and over budget.
        weak_weight: The upper limit of an unselected block's weight (λ). 0 turns weak synchronisation off.
        agreement_threshold: The agreement at which that weight is half its limit (τ_κ).
        sharpness: How fast the weight rises with agreement (α).
        gate_threshold: A block with a smaller weight is gated (η).
        sketch_width: The numbers in a block's signature. None sends the exact direction, at its full size.
        blocks: Patterns for the blocks' module names, such as encoder.layers.*. By default they are the module's
            own block_patterns, or else are found.
        weak_share: A weak block costs as much as a selected one. So this share of what the mandatory blocks leave of
            the budget is kept for weak ones, with all that selection does not use. They take turns, and one that does
            not fit waits until enough has been saved: the budget then holds on average, and within a block in any
            round. With None, every weak block travels in every round, on top of the budget.
    """

    saved = ("agreement", "salience", "last_selected", "last_weak", "unspent")
    fixed = ("patterns",)
    single_replies = ()
    means = ()
    any_device = True
    order = Stage.SHARED_TENSORS  # after VS-Norm, and before callbacks that must know what is gated

    def __init__(
        self,
        budget: float | str | None = 0.5,
        cap: float | str | None = None,
        staleness: float = 0.0,
        decision_interval: int = 5,
        mandatory: int | None = None,
        weak_weight: float = 0.3,
        agreement_threshold: float = 0.3,
        sharpness: float = 20.0,
        gate_threshold: float = 0.1,
        sketch_width: int | None = 4096,
        blocks: list[str] | None = None,
        weak_share: float | None = None,
    ) -> None:
        require_positive("SLA", decision_interval=decision_interval, sketch_width=sketch_width)
        require_non_negative("SLA", staleness=staleness, mandatory=mandatory or 0, sharpness=sharpness)
        shares = {"weak_weight": weak_weight, "gate_threshold": gate_threshold, "weak_share": weak_share or 0}
        for name, value in shares.items():
            require(0 <= value <= 1, f"SLA: {name} must be between 0 and 1, not {value}.")
        self.budget, self.cap, self.staleness, self.decision_interval = budget, cap, staleness, decision_interval
        self.mandatory, self.sketch_width, self.patterns = mandatory, sketch_width, blocks
        self.weak_weight, self.agreement_threshold = weak_weight, agreement_threshold
        self.sharpness, self.gate_threshold, self.weak_share = sharpness, gate_threshold, weak_share
        to_bytes("budget", 1 if budget is None else budget, 0)
        to_bytes("cap", 1 if cap is None else cap, 0)

    def setup(self, model: LightningModule) -> None:
        self.blocks = find_blocks(model, self.patterns or getattr(model, "block_patterns", None))
        require(self.blocks, f"SLA finds no blocks in {type(model).__name__}. Name its modules in SLA's blocks.")
        complex_ones = [name for name, parameter in model.named_parameters() if parameter.is_complex()]
        require(not complex_ones, f"SLA cannot sketch the complex parameter {listing(complex_ones)}.")
        self.agreement = dict.fromkeys(self.blocks, 0.0)
        self.salience = dict.fromkeys(self.blocks, 0.0)
        self.last_selected = dict.fromkeys(self.blocks, 0)
        self.last_weak: dict[str, int] = {}
        self.unspent = 0.0
        self._sketch, self._said = CountSketch(self.sketch_width), False

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return ("signatures",) if unit == "sample" else None  # they are made from private weights

    # The server half

    def on_round_start(self, server: Server) -> None:
        self._reporting: list[str] = []
        signature_bytes = 0
        for block, names in self._signed(server.parameters.keys() - server.local - server.frozen).items():
            width = self._sketch.width_for(sum(server.parameters[name].numel() for name in names))
            signature_bytes += (2 * width + 1) * server.plan.wire.itemsize
            if self._decides(server.round):
                self._reporting.append(block)
                server.expect("signatures", {block: torch.zeros(2 * width + 1)})
        self.weights = self._choose(server, signature_bytes)
        for block, weight in self.weights.items():
            server.log(f"sla/weight/{block}", weight)
            if weight == 0:
                server.withhold(self.blocks[block])
            elif weight < 1:
                server.damp(self.blocks[block], weight)  # equation 13: (1 − w) θ + w · mean θᶜ = θ + w · mean change

    def on_round_end(self, server: Server) -> None:
        if not server.accepted:
            return
        self.last_selected |= dict.fromkeys(self._selected, server.round)
        self.last_weak |= dict.fromkeys(self._weak, server.round)
        self.unspent = self._left
        sums = server.sum("signatures") if self._reporting else {}
        for block in self._reporting:
            self.agreement[block], self.salience[block] = agreement_and_salience(sums[block], len(server.accepted))
            server.log(f"sla/agreement/{block}", self.agreement[block])

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        if remark := self._allowance(server).remark():
            summary["remarks"]["blocks"] = remark

    def soft_weight(self, agreement: float) -> float:
        """An unselected block's weight: λ σ(α (κ − τ_κ)) from equation 12, or 0 if that is below the gate."""
        weight = self.weak_weight * float(
            torch.tensor(self.sharpness * (agreement - self.agreement_threshold)).sigmoid()
        )
        return weight if weight >= self.gate_threshold else 0.0

    def priorities(self, costs: Mapping[str, int], round: int) -> dict[str, float]:
        """Utility max(0, κ) · s for each byte, scaled to at most 1, plus the bonus for staleness."""
        density = {b: max(0.0, self.agreement[b]) * self.salience[b] / max(costs[b], 1) for b in costs}
        best = max(density.values()) or 1.0
        return {b: density[b] / best + self.staleness * (round - 1 - self.last_selected[b]) for b in costs}

    def _allowance(self, server: Server) -> Allowance:
        sizes = {name: server.upload_bytes(name) for name in server.weights if name not in server.local}
        costs = {block: sum(sizes.get(name, 0) for name in names) for block, names in self.blocks.items()}
        return allow(costs, sum(sizes.values()), self.budget, self.mandatory)

    def _choose(self, server: Server, signature_bytes: int) -> dict[str, float]:
        """Every block's weight for this round."""
        allowance = self._allowance(server)
        costs, spare, room = allowance.costs, allowance.spare, math.inf
        if self.cap is not None:
            room = allowance.room_under(self.cap, signature_bytes) + signature_bytes * (not self._decides(server.round))
        if not self._said and (remark := allowance.remark()):
            _log.warning("%s.", remark)
        self._said = True

        priority = self.priorities(costs, server.round)
        ranked = sorted(allowance.optional, key=lambda block: -priority[block])
        strong = fill(ranked, costs, min(allowance.for_selection(self.weak_share if self.weak_weight else 0), room))
        spent = sum(costs[block] for block in strong)
        soft = {block: self.soft_weight(self.agreement[block]) for block in ranked if block not in strong}
        waiting = [block for block in soft if soft[block]]
        self._left = 0.0
        if self.weak_share is not None:
            waiting.sort(key=lambda block: max(self.last_selected[block], self.last_weak.get(block, 0)))
            self._left = self.unspent + spare - spent
            totals = accumulate(costs[block] for block in waiting)
            waiting = [block for block, total in zip(waiting, totals, strict=True) if total <= self._left + SLACK]
        self._selected, self._weak = allowance.mandatory + strong, fill(waiting, costs, room - spent)
        self._left = min(max(self._left - sum(costs[block] for block in self._weak), 0), max(costs.values()))
        weights = dict.fromkeys(self._selected, 1.0) | {block: soft[block] for block in self._weak}
        return {block: weights.get(block, 0.0) for block in costs}

    # The client half

    def on_train_end(self, client: Client) -> None:
        if not self._decides(client.round):
            return
        live = {name: p.detach() for name, p in client.model.named_parameters() if name in client.global_weights}
        for block, names in self._signed(live.keys() - client.frozen).items():
            sizes = [live[name].numel() for name in names]
            change = live[names[0]].new_empty(sum(sizes))
            for name, part in zip(names, change.split(sizes), strict=True):
                torch.sub(live[name], client.start_weights[name].to(change.device), out=part.view_as(live[name]))
            client.send("signatures", {block: signature(change, self._sketch(change, client.plan.seed))})

    # Both halves

    def _decides(self, round: int) -> bool:
        return (round - 1) % self.decision_interval == 0

    def _signed(self, shared: Iterable[str]) -> dict[str, list[str]]:
        """By block, the parameters that its signature covers: all but the local and the frozen ones.

        Where every block is mandatory, signatures would decide nothing, and there are none.
        """
        shared = set(shared) if len(self.blocks) > 2 * (self.mandatory or 0) else set()
        found = {block: [name for name in names if name in shared] for block, names in self.blocks.items()}
        return {block: names for block, names in found.items() if names}
