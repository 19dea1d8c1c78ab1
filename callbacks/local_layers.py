"""What methods that keep some layers with each client have in common."""

from itertools import compress
from typing import Any, ClassVar, Literal

import torch

from fedcv import Callback, Client, Server, Stage, Tensors, model_tensors
from fedcv.errors import require_choice
from fedcv.privacy import find_privacy


class LocalLayers(Callback):
    """Each client keeps the tensors in ``names``, which a subclass finds in ``setup``.

    A site that did not train needs them too. It gets their mean, by samples, over the clients that have trained, which
    takes only a total; or with ``unseen`` "initial" the values that all clients began with, so that none ever travels.
    ``None`` is the mean, unless the run is private for a whole client, which it would break.

    Attributes:
        kind: The name under which they travel. A subclass lists it in ``means``.
        exact: Whether they then travel unrounded.
    """

    saved: ClassVar[tuple[str, ...]] = ("trained",)
    order = Stage.LOCAL_TENSORS  # other callbacks must know what stays local
    kind: ClassVar[str]
    exact: ClassVar[bool] = False

    def __init__(self, unseen: Literal["mean", "initial"] | None = None) -> None:
        require_choice(type(self).__name__, "unseen", "mean" if unseen is None else unseen, ("mean", "initial"))
        self.unseen = unseen

    def keep(self, names: list[str]) -> None:
        self.names = names
        self.trained: set[int] | None = set()

    def covered(self, unit: str) -> tuple[str, ...] | None:
        if self.unseen == "initial" or (self.unseen is None and unit == "client"):
            return ()
        return (self.kind,) if unit == "sample" else None

    def on_round_start(self, server: Server) -> None:
        server.withhold(self.names, always=True)

    def on_round_end(self, server: Server) -> None:
        if self.trained is not None:
            self.trained.update(server.accepted)

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        privacy = find_privacy(server.callbacks)
        may = self.trained is not None and not (privacy and privacy.unit == "client")
        if self.unseen == "initial" or (self.unseen is None and not may):
            return
        kind, like = self.kind, {name: weights[name] for name in self.names if name not in server.frozen}
        wanted = {kind: {"wanted": torch.tensor([name in like for name in self.names])}}
        server.exchange(kind, {kind: like}, self.trained, wanted if len(like) < len(self.names) else None)
        for name, mean in server.mean(kind).items():
            whole = not (like[name].is_floating_point() or like[name].is_complex())
            weights[name] = (mean.round() if whole else mean).to(like[name].dtype)

    def on_request(self, client: Client) -> None:
        if client.exchange == self.kind:
            tensors, names = model_tensors(client.model), self.names
            if self.kind in client.received:
                names = list(compress(names, client.received[self.kind]["wanted"].tolist()))
            client.send(self.kind, {name: tensors[name] for name in names}, self.exact)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """FedPer's runs of fedcv 0.1.0 do not say who has trained. They continue as they began: by default no layer
        travels, and a mean is over all clients."""
        self.trained = state.get("trained")
