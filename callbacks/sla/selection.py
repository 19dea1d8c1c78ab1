"""Choosing the blocks that travel."""

import logging
import re
from collections.abc import Iterable, Mapping

import torch
from lightning.pytorch import LightningModule

from callbacks.sla.signatures import CountSketch, agreement_and_salience, signature
from callbacks.support import find_blocks
from fedcv import Callback, Client, FedCVError, Server, Stage
from fedcv.errors import listing, require, require_non_negative, require_positive

_log = logging.getLogger("fedcv")
_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class SLA(Callback):
    """Synchronises only the blocks on which clients agree most, under a budget (equations 7 to 13).

    A selected block is averaged in full. Any other moves by a small weight, or is gated if that is too small: then
    it is not sent, and clients continue training their own copies. Tensors outside blocks are always synchronised.
    Signatures travel with the updates of a decision round, so a choice rests on earlier rounds' signatures.

    Args:
        budget: The bytes of selected blocks that a client uploads in a round (B): a fraction of the model, or a size
            such as 20MB. They are counted as the run's codec sends them. Weakly synchronised blocks come on top.
        cap: A hard limit, in the same form, on all weights and signatures that a client uploads in a round.
        staleness: Added to a block's priority, which is at most 1, for each round since it was selected. At 0, as
            published, a block can stay gated for good. At 1 or more, blocks take turns.
        decision_interval: Rounds between signatures (τ).
        mandatory: How many blocks at each end of the model are always selected. By default 2; or none, if that would
            be every block and more than the budget.
        weak_weight: The upper limit of an unselected block's weight (λ). 0 turns weak synchronisation off.
        agreement_threshold: The agreement at which that weight is half its limit (τ_κ).
        sharpness: How fast the weight rises with agreement (α).
        gate_threshold: A block with a smaller weight is gated (η).
        sketch_width: The numbers in a block's signature. None sends the exact direction, at its full size.
        blocks: Patterns for the blocks' module names, such as encoder.layers.*. By default they are the module's
            own block_patterns, or else are found.
    """

    saved = ("agreement", "salience", "last_selected")
    fixed = ("patterns",)
    single_replies = ()
    means = ()
    any_device = True
    order = Stage.SHARED_TENSORS  # after VS-Norm, and before callbacks that must know what is gated

    def __init__(
        self,
        budget: float | str = 0.5,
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
    ) -> None:
        require_positive("SLA", decision_interval=decision_interval, sketch_width=sketch_width)
        require_non_negative("SLA", staleness=staleness, mandatory=mandatory or 0, sharpness=sharpness)
        for name, value in (("weak_weight", weak_weight), ("gate_threshold", gate_threshold)):
            require(0 <= value <= 1, f"SLA: {name} must be between 0 and 1, not {value}.")
        self.budget, self.cap, self.staleness, self.decision_interval = budget, cap, staleness, decision_interval
        self.mandatory, self.sketch_width, self.patterns = mandatory, sketch_width, blocks
        self.weak_weight, self.agreement_threshold = weak_weight, agreement_threshold
        self.sharpness, self.gate_threshold = sharpness, gate_threshold
        _to_bytes("budget", budget, 0)
        _to_bytes("cap", 1 if cap is None else cap, 0)

    def setup(self, model: LightningModule) -> None:
        self.blocks = find_blocks(model, self.patterns or getattr(model, "block_patterns", None))
        require(self.blocks, f"SLA finds no blocks in {type(model).__name__}. Name its modules in SLA's blocks.")
        complex_ones = [name for name, parameter in model.named_parameters() if parameter.is_complex()]
        require(not complex_ones, f"SLA cannot sketch the complex parameter {listing(complex_ones)}.")
        self.agreement = dict.fromkeys(self.blocks, 0.0)
        self.salience = dict.fromkeys(self.blocks, 0.0)
        self.last_selected = dict.fromkeys(self.blocks, 0)
        self._sketch = CountSketch(self.sketch_width)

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
        sums = server.sum("signatures") if self._reporting else {}
        for block in self._reporting:
            self.agreement[block], self.salience[block] = agreement_and_salience(sums[block], len(server.accepted))
            server.log(f"sla/agreement/{block}", self.agreement[block])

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

    def _choose(self, server: Server, signature_bytes: int) -> dict[str, float]:
        """Every block's weight for this round."""
        sizes = {name: server.upload_bytes(name) for name in server.weights if name not in server.local}
        costs = {block: sum(sizes.get(name, 0) for name in names) for block, names in self.blocks.items()}
        order, model_bytes = list(costs), sum(sizes.values())
        budget, room, at_ends = _to_bytes("budget", self.budget, model_bytes), torch.inf, self.mandatory
        if at_ends is None and len(order) <= 4 and budget + 1e-6 < sum(costs.values()):
            _require_room("budget", budget, min(costs.values()), model_bytes, "no mandatory blocks and one other")
            at_ends = 0
        ends = 2 if at_ends is None else at_ends
        mandatory = [block for i, block in enumerate(order) if min(i, len(order) - 1 - i) < ends]
        needed = sum(costs[block] for block in mandatory)
        _require_room("budget", budget, needed, model_bytes, f"its {len(mandatory)} mandatory blocks")
        if self.cap is not None:
            cap, always = _to_bytes("cap", self.cap, model_bytes), model_bytes - sum(costs.values())
            what = "the mandatory blocks, the signatures and the tensors outside blocks"
            _require_room("cap", cap, needed + always + signature_bytes, model_bytes, what)
            room = cap - always - (signature_bytes if self._decides(server.round) else 0)

        too_large = [block for block in order if block not in mandatory and needed + costs[block] > budget + 1e-6]
        if too_large and server.round == 1:
            _log.warning("SLA can never select %s, which its budget has no room for.", listing(too_large))

        priority = self.priorities(costs, server.round)
        ranked = sorted((block for block in order if block not in mandatory), key=lambda block: -priority[block])
        self._selected = mandatory + fill(ranked, costs, min(budget, room) - needed)
        soft = {block: self.soft_weight(self.agreement[block]) for block in ranked if block not in self._selected}
        weak = fill((b for b in soft if soft[b]), costs, room - sum(costs[b] for b in self._selected))
        return {block: 1.0 if block in self._selected else soft[block] if block in weak else 0.0 for block in order}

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
        """By block, the parameters that its signature covers: all but the local and the frozen ones."""
        shared = set(shared)
        found = {block: [name for name in names if name in shared] for block, names in self.blocks.items()}
        return {block: names for block, names in found.items() if names}


def fill(ranked: Iterable[str], costs: Mapping[str, int], budget: float) -> list[str]:
    """Equation 11, greedily: take blocks in this order, and pass over any that no longer fits."""
    taken = []
    for block in ranked:
        if costs[block] <= budget + 1e-6:
            taken.append(block)
            budget -= costs[block]
    return taken


def _to_bytes(option: str, size: float | str, model_bytes: int) -> float:
    if isinstance(size, str):
        match = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]+)", size.strip().lower())
        if match and match[2] in _UNITS:
            return float(match[1]) * _UNITS[match[2]]
    elif 0 < size <= 1:
        return size * model_bytes
    raise FedCVError(f"SLA: {option} must be a fraction of the model up to 1, or a size such as 20MB, not {size!r}.")


def _require_room(option: str, given: float, needed: int, model_bytes: int, what: str) -> None:
    require(
        needed <= given + 1e-6,
        f"SLA: {option} is {given:,.0f} bytes, but {what} take {needed:,} ({needed / model_bytes:.1%} of the model). "
        f"Raise {option}, or lower mandatory.",
    )
