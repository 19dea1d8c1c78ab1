"""The base of methods whose server does not wait for every client."""

import json
from collections.abc import Iterable, Mapping

import torch

from fedcv.engine.callback import Callback
from fedcv.engine.client.interface import Client
from fedcv.engine.link import COLLECT
from fedcv.engine.message import BUFFERS, TRAIN, Message, Tensors
from fedcv.engine.roles import Aggregator, Codec, Guard
from fedcv.engine.server.interface import Server
from fedcv.engine.weights import buffer_change
from fedcv.storage import vault

_HELD = "_held"


class Asynchronous(Aggregator):
    """An aggregator whose rounds end once some clients have finished. The others train on, and count in a later one.

    A round starts the sampled clients that are free, from the current model. A client keeps its reply until enough have
    finished, and the server then collects theirs in one exchange. So a secure sum can hide them, and the server holds
    no single reply. A client's new state counts once its reply is accepted, as in any round.
    """

    order = 180  # it holds back what the others have left in the reply, until a site's gate and secure sum see it

    def buffer_size(self, server: Server) -> int:
        """How many clients must have finished. A site's come together, and a secure sum takes two sites."""
        raise NotImplementedError

    def on_buffer_full(self, server: Server, staleness: Mapping[int, int]) -> None:
        """``server.sampled`` is now those, and ``staleness`` has the rounds since each began. Call ``server.weigh``."""

    def conflict(self, other: Callback) -> str | None:
        if isinstance(other, Codec):
            return "a codec keeps in step with the model of one round, and an update may come rounds later"
        if isinstance(other, Guard) and other.adds_noise:
            return "the noise is sized for equal turns and fixed weights, and here both follow from a client's speed"
        return None

    def on_send(self, client: Client, reply: Message) -> None:
        if client.exchange == TRAIN:
            opened = client.state.opened  # type: ignore[attr-defined]
            state = {group: opened.pop(group) for group in list(opened) if group not in vault.GROUPS}
            began = {BUFFERS: {name: client.global_weights[name] for name in reply.get(BUFFERS, ())}}
            client.state[_HELD] = _flat(reply, state, began)
            reply.clear()
        elif client.exchange == COLLECT and _HELD in client.state:
            held, state, began = _parts(client.state.pop(_HELD), 3)
            # A buffer moves to the mean of the clients' values. A stale change could turn a variance negative.
            for name, then in began[BUFFERS].items():
                held[BUFFERS][name] += buffer_change(then, client.global_weights[name])
            reply.update(held)
            client.state.update(state)


def find_asynchronous(callbacks: Iterable[Callback]) -> Asynchronous | None:
    return next((callback for callback in callbacks if isinstance(callback, Asynchronous)), None)


def _flat(*messages: Message) -> Tensors:
    """Several messages as one group of tensors. Each kind also has an entry without a name, since it may be empty."""
    return {
        json.dumps([number, kind, name]): tensor
        for number, message in enumerate(messages)
        for kind, tensors in message.items()
        for name, tensor in [(None, torch.empty(0)), *tensors.items()]
    }


def _parts(flat: Tensors, count: int) -> list[Message]:
    messages: list[Message] = [{} for _ in range(count)]
    for key, tensor in flat.items():
        number, kind, name = json.loads(key)
        messages[number].setdefault(kind, {}).update({} if name is None else {name: tensor})
    return messages
