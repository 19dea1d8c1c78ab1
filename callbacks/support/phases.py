"""When a callback that solves for the model, in place of training it, has its turn."""

import logging

from fedcv import Callback, Server
from fedcv.errors import listing, require

_log = logging.getLogger("fedcv")
_TRAINING_HOOKS = ("loss_terms", "on_gradients", "on_reply", "on_server_update")


def solving_round(server: Server, callback: Callback, goes_on: bool = False) -> bool:
    """Whether this round is one of exchanges alone. A run in which nobody would act is refused.

    Unless the callback ``goes_on`` from a stored model, a run that starts from one draws a warning.
    """
    name = type(callback).__name__
    require(
        not all(phase.train for phase in server.plan.phases),
        f"{name} works in rounds without training: use --config method/ridge, or phases=[Phase(train=False)].",
    )
    idle = [
        type(other).__name__
        for other in server.callbacks
        if "differential privacy" not in other.provides
        and any(getattr(type(other), hook) is not getattr(Callback, hook) for hook in _TRAINING_HOOKS)
    ]
    require(server.plan.trains or not idle, f"{listing(idle)} acts on training, and beside {name} there is none.")
    if server.round == 1 and not server.plan.trains and server.plan.participation < 1:
        _log.warning("%s solves from the sums of all clients, so trainer.participation has no effect.", name)
    if server.round == 1 and not server.plan.trains and server.plan.inherits and not goes_on:
        _log.warning("%s solves anew from this run's data, so it takes no weights from trainer.init_from.", name)
    return not server.phase.train
