"""What a callback's server half may read of one client's reply."""

from fedcv.engine.callback import Callback
from fedcv.engine.message import Message, Tensors
from fedcv.errors import FedCVError


class _Declared(dict[str, Tensors]):
    """The kinds of a reply that a callback has said it reads."""

    def __init__(self, reply: Message, callback: Callback) -> None:
        kinds = reply if callback.single_replies is None else callback.single_replies
        super().__init__({kind: reply[kind] for kind in kinds if kind in reply})
        self._callback = callback

    def __missing__(self, kind: str) -> Tensors:
        if kind in (self._callback.single_replies or ()):
            raise KeyError(kind)
        name = type(self._callback).__name__
        advice = "list it in single_replies" if self._callback.single_replies is not None else "have it revealed"
        raise FedCVError(f"{name} reads {kind} from a single reply. Use server.sum, or {advice}.")


def visible(reply: Message, callback: Callback | None, summed: bool) -> Message:
    whole = callback is None or (callback.single_replies is None and not summed)
    return reply if whole or callback is None else _Declared(reply, callback)
