"""The base of algorithms that solve for the model from sums, in place of training it."""

import logging
from typing import ClassVar

from lightning.pytorch import LightningModule

from fedcv.engine.callback import Callback, Stage, having
from fedcv.engine.roles import Codec, Guard, find_guard
from fedcv.engine.server.interface import Server
from fedcv.errors import listing, require
from fedcv.system.devices import exact_products

_log = logging.getLogger("fedcv")
_ROLL_CALL = "roll call"
_ACTING_ON_TRAINING = ("loss_terms", "on_gradients", "on_reply", "on_server_update")


class Solver(Callback):
    """A callback whose ``solve`` asks queries, in a phase with ``train: false``.

    All the totals behind a solution hold the same clients. So if one drops out in the middle, the solver is reset, and
    solves again without it; and if it is back in a later round, again with it. Noisy totals cannot be asked for twice,
    so a private solution keeps those that it has.

    Attributes:
        clients: Those in the solution so far.
    """

    saved: ClassVar[tuple[str, ...]] = ("clients",)
    single_replies: ClassVar[tuple[str, ...] | None] = ()
    order = Stage.FINAL_MODEL
    warm_starts: ClassVar[bool] = False
    """Whether it takes weights from a stored model that the run starts from."""

    clients: list[int]

    def solve(self, server: Server) -> None:
        """Ask queries with ``server.ask``, and set the model's tensors with ``server.put``."""
        raise NotImplementedError

    def due(self, server: Server) -> bool:
        """Whether this round has work. By default only the first has. After a reset, ``solve`` must catch up."""
        return not self.clients

    def reset(self) -> None:
        """Forget all that was found. A solver that keeps anything between rounds extends this, and ``saved``."""
        self.clients = []

    def setup(self, model: LightningModule) -> None:
        self.reset()

    @exact_products()
    def on_round_end(self, server: Server) -> None:
        if server.round == 1:
            self._check(server)
            self.reset()
        if server.phase.train:
            return
        guard = find_guard(server.callbacks)
        if guard is not None and guard.adds_noise:
            if self.due(server) and server.can_ask():
                self.solve(server)
                self.clients = server.present
            return
        if self.clients and (absent := server.samples.keys() - self.clients):
            back = {client_id for client_id, _ in server.exchange(_ROLL_CALL, {}, absent)}
            server.leave_out(absent - back)
            if back:
                self.reset()
        while self.due(server):
            self.clients = server.present
            self.solve(server)
            if self.clients == server.present:
                break
            self.reset()

    def _check(self, server: Server) -> None:
        name, plan = type(self).__name__, server.plan
        require(
            not all(phase.train for phase in plan.phases),
            f"{name} works in rounds without training: give it phases=[Phase(train=False)], as its overlay does.",
        )
        if plan.trains:
            return
        others = [callback for callback in server.callbacks if not isinstance(callback, Guard)]
        idle = [type(other).__name__ for other in others if _acts_on_training(other)]
        require(not idle, f"{listing(idle)} acts on training, and beside {name} there is none.")
        if plan.participation < 1:
            _log.warning("%s solves from the sums of all clients, so trainer.participation has no effect.", name)
        if plan.inherits and not self.warm_starts:
            _log.warning("%s solves anew from this run's data, so it takes no weights from trainer.init_from.", name)


def _acts_on_training(callback: Callback) -> bool:
    """A codec does, unless it encodes every reply."""
    if isinstance(callback, Codec) and type(callback).encode_reply is Codec.encode_reply:
        return True
    return any(having(hook, [callback]) for hook in _ACTING_ON_TRAINING)
