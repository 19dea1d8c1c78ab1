"""The server's side of one secure sum."""

from collections.abc import Collection

import numpy as np
import torch

from fedcv.engine.message import Tensors
from fedcv.engine.server.interface import Server
from fedcv.errors import require
from fedcv.privacy import primitives
from fedcv.privacy.primitives import BOX, KEY, PROOF, SEED, KeyPair, as_bytes
from fedcv.privacy.rings import Narrow

PROTOCOL = "secure_sum"
"""The kind of everything that travels besides the masked values."""

ANNOUNCE, SHARE, UNMASK = (f"{PROTOCOL}/{stage}" for stage in ("keys", "shares", "unmask"))


class Meeting:
    """Passes keys and shares between the clients, and removes the masks from their total.

    Attributes:
        headers: For each client that has given out its shares, what must go with its message.
    """

    def __init__(self, server: Server, exchange: str, asked: Collection[int], threshold: int) -> None:
        self._server, self._exchange, self._asked, self._threshold = server, exchange, len(asked), threshold
        require(
            len(asked) >= threshold,
            f"Round {server.round}: only {len(asked)} of the clients would be in the secure sum of {exchange}, which "
            f"needs {threshold}. Use more clients, or raise trainer.participation.",
        )
        announced = self._ask(ANNOUNCE, asked, {}, keys=(2 * KEY,), proof=(PROOF,))
        self._keys = {client_id: as_bytes(reply["keys"])[KEY:] for client_id, reply in announced.items()}
        self._places = {client_id: place for place, client_id in enumerate(announced)}
        keys, proofs = (torch.stack([reply[name] for reply in announced.values()]) for name in ("keys", "proof"))
        given = {"ids": _ids(announced), "keys": keys, "proofs": proofs, "threshold": torch.tensor(threshold)}
        shared = self._ask(SHARE, announced, given, boxes=(len(announced), BOX))
        boxes, ids = torch.stack([reply["boxes"] for reply in shared.values()], 1), _ids(shared)
        self.headers: dict[int, Tensors] = {i: {"ids": ids, "boxes": boxes[self._places[i]]} for i in shared}

    def unmask(self, totals: list[tuple[Narrow, np.ndarray]], came: list[int]) -> None:
        self._require_enough(came)
        answers = self._ask(UNMASK, came, {"ids": _ids(came)}, shares=(len(self.headers), SEED))
        enough, masks = list(answers.items())[: self._threshold], {}
        for row, client_id in enumerate(self.headers):
            seed = primitives.combine({self._places[i]: as_bytes(reply["shares"][row]) for i, reply in enough})
            if client_id in came:
                masks[primitives.derive(seed, "own mask")] = True
                continue
            pair = KeyPair(seed)
            require(pair.public == self._keys[client_id], "A client has sent a false share in the secure sum.")
            masks |= {pair.agree(self._keys[other], "pair's mask"): other < client_id for other in came}
        primitives.add_masks(totals, masks)

    def _ask(
        self, stage: str, clients: Collection[int], given: Tensors, **shapes: tuple[int, ...]
    ) -> dict[int, Tensors]:
        like = {name: torch.empty(shape, dtype=torch.uint8) for name, shape in shapes.items()}
        replies = self._server.exchange(stage, {PROTOCOL: like}, clients, {PROTOCOL: given})
        answers = {client_id: reply[PROTOCOL] for client_id, reply in replies}
        self._require_enough(answers)
        return answers

    def _require_enough(self, clients: Collection[int]) -> None:
        require(
            len(clients) >= self._threshold,
            f"Round {self._server.round} has failed: only {len(clients)} of {self._asked} clients are left in the "
            f"secure sum of {self._exchange}, which needs {self._threshold}. It has revealed nothing. Resume the run "
            "once the others are back.",
        )


def _ids(clients: Collection[int]) -> torch.Tensor:
    return torch.tensor(list(clients), dtype=torch.int32)
