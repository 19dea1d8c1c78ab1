"""The server's side of one secure sum."""

from collections.abc import Callable, Collection

import numpy as np
import torch

from fedcv.engine.message import Tensors
from fedcv.engine.server.interface import Server
from fedcv.errors import require
from fedcv.privacy import primitives
from fedcv.privacy.primitives import BOX, KEY, PROOF, SEED, KeyPair, as_bytes, as_tensor
from fedcv.privacy.rings import Narrow
from fedcv.privacy.secure_site import holders, sites_among

PROTOCOL = "secure_sum"
"""The kind of everything that travels besides the masked values."""

ANNOUNCE, SHARE, UNMASK = (f"{PROTOCOL}/{stage}" for stage in ("keys", "shares", "unmask"))


class Meeting:
    """Passes keys and shares between the clients, and removes the masks from their total.

    Args:
        fewest: The threshold, for so many sites.

    Attributes:
        headers: For each client that has given out its shares, what must go with its message.
    """

    def __init__(self, server: Server, exchange: str, asked: Collection[int], fewest: Callable[[int], int]) -> None:
        self._server, self._exchange, self._sites = server, exchange, {i: server.sites[i] for i in asked}
        self._asked = len(holders(self._sites))
        self._threshold = threshold = fewest(self._asked)
        require(
            self._asked >= threshold,
            f"Round {server.round}: only {self._asked} of the sites would be in the secure sum of {exchange}, which "
            f"needs {threshold}. Use more sites, or raise trainer.participation. A simulated client counts as a site.",
        )
        announced = self._ask(
            ANNOUNCE, asked, {"exchange": as_tensor(exchange.encode())}, keys=(2 * KEY,), proof=(PROOF,)
        )
        self._sites = {client_id: self._sites[client_id] for client_id in announced}
        self._require_enough(announced)
        self._keys = {client_id: as_bytes(reply["keys"])[KEY:] for client_id, reply in announced.items()}
        self._places = {client_id: place for place, client_id in enumerate(holders(self._sites))}
        keys, proofs = (torch.stack([reply[name] for reply in announced.values()]) for name in ("keys", "proof"))
        given = {"ids": _ids(announced), "keys": keys, "proofs": proofs, "threshold": torch.tensor(threshold)}
        shared = self._ask(SHARE, announced, given, boxes=(len(self._places), BOX))
        self._require_enough(shared)
        boxes, ids = torch.stack([reply["boxes"] for reply in shared.values()], 1), _ids(shared)
        self.headers: dict[int, Tensors] = {client_id: {"ids": ids} for client_id in shared}
        for holder in self._places.keys() & shared.keys():
            self.headers[holder]["boxes"] = boxes[self._places[holder]]

    def unmask(self, totals: list[tuple[Narrow, np.ndarray]], came: list[int]) -> None:
        self._require_enough(came)
        present = {self._sites[client_id] for client_id in came}
        asked = [holder for holder in self._places if self._sites[holder] in present]
        answers = self._ask(UNMASK, asked, {"ids": _ids(came)}, shares=(len(self.headers), SEED))
        self._require_sites(len(answers))
        enough = {
            self._places[i]: reply["shares"].cpu().numpy() for i, reply in list(answers.items())[: self._threshold]
        }
        masks = {}
        for row, client_id in enumerate(self.headers):
            seed = primitives.combine({place: shares[row].tobytes() for place, shares in enough.items()})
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
        return {client_id: reply[PROTOCOL] for client_id, reply in replies}

    def _require_enough(self, clients: Collection[int]) -> None:
        self._require_sites(sites_among(clients, self._sites, self._server.plan.private))

    def _require_sites(self, left: int) -> None:
        require(
            left >= self._threshold,
            f"Round {self._server.round} has failed: only {left} of {self._asked} sites are left in the secure sum of "
            f"{self._exchange}, which needs {self._threshold}. It has revealed nothing. Resume the run once the others "
            "are back.",
        )


def _ids(clients: Collection[int]) -> torch.Tensor:
    return torch.tensor(list(clients), dtype=torch.int32)
