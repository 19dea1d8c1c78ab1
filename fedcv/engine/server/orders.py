"""What each client is sent when it is asked to train, and what its reply must hold."""

from functools import cached_property

import torch

from fedcv.engine.message import BUFFERS, LOCAL_WORK, MASK, STALLED, THAWED, UPDATE, Message, pack_mask
from fedcv.engine.server.state import ServerState
from fedcv.engine.weights import change_like

_ANYONE = -1


class Orders:
    """Those of one training exchange, once the callbacks' ``on_round_start`` has run."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._singled_out = {*state.versions.known(), *state.local_work, *state.training.outbox}

    def message(self, client_id: int) -> Message:
        """Clients for which nothing is set apart get one and the same object, which a stack reads only once."""
        return self._message(client_id) if client_id in self._singled_out else self._usual

    def expected(self, client_id: int, reply: Message) -> Message:
        versions, expected = self._state.versions, self._state.training.expected
        if len(trained := versions.trained_by(client_id)) < len(versions.weights):
            own = {kind: {n: t for n, t in expected[kind].items() if n in trained} for kind in (UPDATE, BUFFERS)}
            expected = expected | own
        if THAWED in reply:
            names = reply[THAWED].keys() & (versions.frozen | self._state.local)
            expected = expected | {THAWED: {name: change_like(versions.weights[name]) for name in names}}
        return expected | {STALLED: {"cause": torch.tensor(0)}} if STALLED in reply else expected

    @cached_property
    def _usual(self) -> Message:
        return self._message(_ANYONE)

    def _message(self, client_id: int) -> Message:
        state, versions, withheld = self._state, self._state.versions, self._state.training.withheld
        message, trained = versions.lacking(client_id, state.local), versions.trained_by(client_id)
        if withheld or len(trained) < len(versions.weights):
            message[MASK] = {"upload": pack_mask(versions.weights, trained - withheld)}
        if len(trained) < len(versions.weights):
            message[MASK]["keep"] = pack_mask(versions.weights, versions.held_by(client_id) & withheld)
        if client_id in state.local_work:
            message[LOCAL_WORK] = state.local_work[client_id]
        for extra in (state.training.outbox[None], state.training.outbox.get(client_id, {})):
            for kind, tensors in extra.items():
                message[kind] = {**message.get(kind, {}), **tensors}
        return message
