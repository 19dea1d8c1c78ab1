"""A cohort's replies added up at once, where no hook looks at them client by client."""

from collections import Counter

import torch
from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.link import CallForSums, Sum
from fedcv.engine.message import BUFFERS, MASK, SCORES, UPDATE, Tensors, bytes_by_kind, first_not_finite, named_tensors
from fedcv.engine.stacked.stack import Stack
from fedcv.engine.weights import buffer_change
from fedcv.system.devices import exact_products


@torch.no_grad()
@exact_products()
def summed_replies(call: CallForSums, first: Client, clients: list[int], stack: Stack, scores: Tensors) -> Sum | None:
    """Of what ``Turns.conclude`` would give those that ``first`` stands for. None if they keep state, or diverged."""
    base, leaves = first.global_weights, stack.leaves
    if MASK in first.received or first.reply or first.state or first.frozen & leaves.keys():
        return None
    weights = [call.weights[client_id] for client_id in clients]
    factors = torch.tensor([weights, [1] * len(clients)] if call.plain else [weights], dtype=torch.float64)
    factors = factors.to(first.model.device, non_blocking=True)
    narrow, sizes, found = factors.float(), Counter[str](), {BUFFERS: Tensors(), UPDATE: Tensors()}
    for name, leaf in leaves.items():  # one at a time, so that the changes are summed while they are in the cache
        if name in first.parameters:
            change = (leaf - stack.turn(name, base[name]).contiguous()).to(first.plan.wire)
            found[UPDATE][name] = stack.turn(name, _sums(narrow, change))
            sizes[UPDATE] += change.nbytes // len(clients)
        elif name in base and name not in stack.parameters:
            found[BUFFERS][name] = _sums(factors, change := buffer_change(leaf, base[name]))
            sizes[BUFFERS] += change.nbytes // len(clients)
    if first_not_finite(named_tensors(found)):
        return None
    weighted, plain = ({kind: {n: t[i] for n, t in held.items()} for kind, held in found.items()} for i in (0, -1))
    sizes.update(bytes_by_kind({SCORES: scores}))
    return Sum(sorted(clients), sum(weights), dict(+sizes), weighted, plain if call.plain else {}, scores)


def _sums(factors: Tensor, stack: Tensor) -> Tensor:
    """For factors [K, clients] and a stack [clients, ...], K weighted sums in the factors' type."""
    return (factors @ stack.reshape(len(stack), -1).to(factors.dtype)).view(len(factors), *stack.shape[1:])
