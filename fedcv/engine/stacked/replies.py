"""A cohort's replies in one piece, where no hook looks at them client by client."""

import torch

from fedcv.engine.client.interface import Client
from fedcv.engine.message import BUFFERS, MASK, SCORES, UPDATE, Tensors, to_wire
from fedcv.engine.rows import Block
from fedcv.engine.stacked.stack import Stack
from fedcv.engine.weights import buffer_change


@torch.no_grad()
def replies_together(clients: list[Client], stack: Stack, scores: Tensors) -> Block | None:
    """What ``Resident.conclude`` would give each client. None unless they all started alike, and keep nothing."""
    first, base, tensors = clients[0], clients[0].global_weights, stack.tensors
    if MASK in first.received or first.reply or any(client.global_weights is not base for client in clients):
        return None
    if first.state or first.frozen & tensors.keys():
        return None
    parameters = first.frozen | stack.parameters.keys()
    changes = {name: stack.less(name, base[name]) for name in first.parameters}
    buffers = {name: buffer_change(tensors[name], base[name]) for name in base if name not in parameters}
    update = to_wire(changes, first.plan.wire, copy=False)
    return Block({BUFFERS: buffers, UPDATE: update, SCORES: scores}, len(clients))
