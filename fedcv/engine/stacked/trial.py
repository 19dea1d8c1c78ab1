"""Holding a fast pass to the plain one, so that a fault in PyTorch, a driver or a card costs only speed."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fedcv.engine.client.interface import Client
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.state import Draft
from fedcv.engine.client.step import Step
from fedcv.engine.message import Tensors
from fedcv.engine.seeds import Stream
from fedcv.engine.stacked.graphs import Result
from fedcv.engine.stacked.stack import Stack
from fedcv.engine.stacked.trees import Differs
from fedcv.system import devices

_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
"""By the precision of products, where TF32 counts as FP16: how far two tensors may be apart, over their length."""
_SHARE_OF_ALL, _NEGLIGIBLE = 0.05, 1e-3
"""A tensor may be all rounding, so its length counts as more: by this share of all of its kind, and by this much."""


class Trial:
    """One client as it is before a pass. Afterwards it takes that pass alone, on copies.

    Args:
        row: Its row in the stack.
    """

    def __init__(self, resident: Resident, step: Step, stack: Stack, row: int, client: Client, stream: Stream) -> None:
        self._resident, self._step, self._stack, self._row = resident, step, stack, row
        self._client, self._stream, self._draws = client, stream, stream.state
        layouts = resident.parameters
        self._tensors = {
            name: torch.empty_like(layouts.get(name, rows[row])).copy_(rows[row]).requires_grad_(leaf.requires_grad)
            for (name, rows), leaf in zip(stack.tensors.items(), stack.leaves.values(), strict=True)
        }
        assert isinstance(client.state, Draft)
        self._twin = replace(client, parameters={name: self._tensors[name] for name in client.parameters})
        if step.adders:
            self._twin.state = state = Draft(client.state.stored, resident.model.device)
            self._twin.scratch, self._twin.received, opened = _copied(
                (client.scratch, client.received, client.state.opened)
            )
            state.update(opened)

    def holds(self, path: str, result: Result, place: int, batch: Any, index: int, size: int, share: Any) -> bool:
        """Raise unless the client's ``place`` in the result is what it gets alone. False if that is not finite."""
        recorder, stack = self._resident.recorder, self._stack
        self._stream.rewind(self._draws)
        with recorder.aside(), stack.substituted(self._tensors) as replaced:
            recorder.weight = size
            if (loss := self._step.loss(self._twin, batch, index)) is not None:
                self._step.backward(loss * share)
            sums, _ = recorder.take()
        plain = {
            "gradient": {name: tensor.grad for name, tensor in self._tensors.items() if tensor.grad is not None},
            "logged": {
                name: torch.as_tensor(total / size, device=self._resident.model.device) for name, total in sums.items()
            },
            "value": {name: t for name, t in (self._tensors | replaced).items() if not t.requires_grad},
        }
        fast = {
            "gradient": {name: stack.turn(name, rows[place]) for name, rows in result.gradients.items()},
            "logged": {name: totals[place] / size for name, totals in result.sums.items()},
            "value": {name: stack.tensors[name][self._row] for name in plain["value"]},
        }
        if self._step.adders and not self._step.sources:
            plain["scratch"], fast["scratch"] = _numbered(self._twin.scratch), _numbered(self._client.scratch)
        if not all(gradient.isfinite().all() for gradient in plain["gradient"].values()):
            return False
        tolerance = _TOLERANCES[self._precision()]
        for kind in plain:
            if name := differing(fast[kind], plain[kind], tolerance):
                raise Differs(f"a {path} step differs from the plain one ({kind}: {name})")
        return True

    def _precision(self) -> torch.dtype:
        model = self._resident.model
        convolves = model.device.type == "cuda" and any(isinstance(m, nn.modules.conv._ConvNd) for m in model.modules())
        with self._step.autocast():
            if torch.is_autocast_enabled(model.device.type):
                return torch.bfloat16
        if any(tensor.dtype == torch.bfloat16 for tensor in self._tensors.values()):
            return torch.bfloat16
        return torch.float16 if convolves or devices.rounds_products() else torch.float32


@torch.no_grad()
def differing(found: Tensors, expected: Tensors, tolerance: float) -> str | None:
    """The name of a tensor that is missing from one of the two, or differs by more than rounding explains."""
    if odd := found.keys() ^ expected.keys():
        return min(odd)
    if not expected:
        return None
    ours, theirs = ([_finite(tensors[name]) for name in expected] for tensors in (found, expected))
    errors, lengths = (torch.stack(torch._foreach_norm(x)).cpu() for x in (torch._foreach_sub(ours, theirs), theirs))
    excess = errors / (tolerance * (lengths + _SHARE_OF_ALL * lengths.norm() + _NEGLIGIBLE))
    return None if excess.max() <= 1 else list(expected)[int(excess.nan_to_num(torch.inf).argmax())]


def _finite(tensor: Tensor) -> Tensor:
    """A mask's infinities, and a NaN on both sides, compare as equal."""
    return tensor.float().nan_to_num(1e6, 1e6, -1e6)


def _copied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


def _numbered(scratch: dict[str, Any]) -> Tensors:
    held = ((key, leaf) for key, tree in scratch.items() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {f"{key} {number}": leaf for number, (key, leaf) in enumerate(held)}
