"""Why a client's training moved no weight. The client finds the cause, and the server reports it."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from fedcv.engine.message import Tensors

_NO_GRADIENT, _NOT_OPTIMISED, _TOO_SMALL = range(3)
_CAUSES = {
    _NO_GRADIENT: "The loss gave no parameter of the module a gradient. It is probably computed from a copy of a "
    "layer, from detached tensors, or from a layer in a plain list or dict, which needs nn.ModuleList or ModuleDict.",
    _NOT_OPTIMISED: "The parameters that got a gradient are not in the optimiser that configure_optimizers returns.",
    _TOO_SMALL: "The optimiser had gradients, so its steps are probably too small for the weights' precision. Raise "
    "the learning rate.",
}
_NEGLIGIBLE = 1e-4


def find_stall(parameters: Iterable[Tensor], optimizer: Optimizer, reached: bool, first_round: bool) -> Tensors:
    """The cause, from the last step's gradients. Empty if the loss or a rate of zero asked for no move.

    ``reached`` says whether the backward pass gave any parameter a gradient, whatever callbacks made of that.
    After the first round, steps that vanish are what convergence and a decaying rate look like.
    """
    rates = {id(p): float(group.get("lr") or 0) for group in optimizer.param_groups for p in group["params"]}
    slopes = {
        id(p): float((p.grad.coalesce().values() if p.grad.is_sparse else p.grad).abs().sum())
        for p in parameters
        if p.grad is not None
    }
    if not reached:
        cause = _NO_GRADIENT
    elif any(slopes.values()) and not slopes.keys() & rates.keys():
        cause = _NOT_OPTIMISED
    elif first_round and any(rates.get(key) and slope > _NEGLIGIBLE for key, slope in slopes.items()):
        cause = _TOO_SMALL
    else:
        return {}
    return {"cause": torch.tensor(cause)}


def explain_stall(stall: Tensors) -> str:
    return _CAUSES.get(int(stall["cause"]), "")
