"""A client's four turns in a secure sum. It takes each once, in order, and else answers nothing.

Thresholds count sites, which a client tells apart by their signatures. A site has one share of each secret, however
many clients it has, and its first client holds that.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedcv.data.policy import Refusal
from fedcv.engine.client.interface import Client
from fedcv.engine.message import Tensors
from fedcv.privacy import primitives
from fedcv.privacy.primitives import KEY, PROOF, SEED, KeyPair, as_bytes, as_tensor
from fedcv.privacy.rings import Narrow

ANNOUNCED, SHARED, MASKED = range(3)
STRANGER = (
    "not signed by a site that this one knows. If that site is new, this one needs the authority.pub of fedcv keys. "
    "Otherwise the server may be posing as a site."
)
_PREFIX = "secure_sum/"


def holders(sites: Mapping[int, Hashable]) -> list[int]:
    """From each client's site, the clients that hold shares: the first of each site."""
    first: dict[Hashable, int] = {}
    for client_id, site in sites.items():
        first.setdefault(site, client_id)
    return list(first.values())


def sites_among(present: Collection[int], sites: Mapping[int, Hashable], whole: bool) -> int:
    """How many sites have a client present. A site's noise is complete only if it is ``whole``, with all of them."""
    partial = {sites[client_id] for client_id in sites.keys() - present} if whole else set()
    return len({sites[client_id] for client_id in present} - partial)


def announce(client: Client, given: Tensors) -> Tensors:
    """Draw three new seeds: for the keys of its boxes, for its masks with each other client, and for its own mask."""
    seeds = as_tensor(client.secret_bytes(3 * SEED)).view(3, SEED)
    keys = b"".join(KeyPair(as_bytes(seed)).public for seed in seeds[:2])
    purpose = _purpose(client.round, as_bytes(given["exchange"]).decode(errors="replace"))
    proof = client.identity.sign(_signed(purpose, client.id, keys)) if client.identity else b""
    announced = {"keys": as_tensor(keys), "proof": as_tensor(proof.ljust(PROOF, b"\0"))}
    _keep(client, ANNOUNCED, announced, seeds=seeds, purpose=as_tensor(purpose))
    return announced


def share(client: Client, given: Tensors, fewest: Callable[[int], int]) -> Tensors:
    """Lock a share of both mask seeds in a box for each site. ``fewest`` gives the least threshold for so many."""
    if not at(client, ANNOUNCED):
        return {}
    held, ids, threshold = _held(client), given["ids"].tolist(), int(given["threshold"])
    keys, proofs = (dict(zip(ids, map(as_bytes, given[name]), strict=True)) for name in ("keys", "proofs"))
    _require(len(set(keys.values())) == len(ids), "a client twice")
    announced = as_bytes(held["keys"]), as_bytes(held["proof"])
    _require((keys.get(client.id), proofs.get(client.id)) == announced, "other keys as this client's")
    tags = {peer: _signer(client, as_bytes(held["purpose"]), peer, keys[peer], proofs[peer]) for peer in ids}
    first = {tags[holder]: holder for holder in holders(tags)}
    _require(fewest(len(first)) <= threshold <= len(first), f"a threshold of {threshold} for {len(first)} sites")

    roster = {"ids": given["ids"], "keys": given["keys"], "threshold": given["threshold"]}
    roster["sites"] = torch.tensor([first[tags[peer]] for peer in ids])
    own, *seeds = map(as_bytes, held["seeds"])
    pair, shares = KeyPair(own), [primitives.split(seed, threshold, len(first)) for seed in seeds]
    view = _digest(roster)
    boxes = [
        primitives.lock(pair.agree(keys[peer][:KEY], f"box from {client.id} to {peer} in {view}"), b"".join(both))
        for peer, *both in zip(first.values(), *shares, strict=True)
    ]
    _keep(client, SHARED, held | roster, view=as_tensor(view.encode()))
    return {"boxes": as_tensor(boxes)}


def noise_shares(client: Client) -> int:
    """The client adds one in so many parts of the variance. The total has them all, even without any one site's."""
    sites = _sites(held := _held(client))
    return (int(held["threshold"]) - 1) * list(sites.values()).count(sites[client.id])


def mask(client: Client, given: Tensors, vectors: list[tuple[Narrow, np.ndarray]]) -> None:
    """Add a mask for each client that is still there, and its own. A holder opens the boxes of those."""
    held, peers = _held(client), given["ids"].tolist()
    _require(as_bytes(held["purpose"]) == _purpose(client.round, client.exchange), "the keys of another sum")
    keys = dict(zip(held["ids"].tolist(), map(as_bytes, held["keys"]), strict=True))
    _require(client.id in peers, "a list of clients without this one")
    _require_enough(client, held, peers, keys)
    for_boxes, for_pairs, own = map(as_bytes, held.pop("seeds"))
    pair, masks = KeyPair(for_pairs), {primitives.derive(own, "own mask"): False}
    masks |= {pair.agree(keys[peer][KEY:], "pair's mask"): peer < client.id for peer in peers if peer != client.id}
    _require(len(masks) == len(peers), "one client's key as another's")
    primitives.add_masks(vectors, masks)
    if _sites(held)[client.id] != client.id:
        return forget(client)
    opener, view, shares = KeyPair(for_boxes), as_bytes(held["view"]).decode(), []
    for peer, box in zip(peers, given["boxes"], strict=True):
        key = opener.agree(keys[peer][:KEY], f"box from {peer} to {client.id} in {view}")
        shares.append(primitives.unlock(key, as_bytes(box)) or b"")
        _require(shares[-1], f"shares that client {peer} did not make for this sum")
    return _keep(client, MASKED, held, peers=given["ids"], shares=as_tensor(shares).view(-1, 2, SEED))


def unmask(client: Client, given: Tensors) -> Tensors:
    """For each client one share: of its own mask if its reply came, and else of its masks with the others."""
    if not at(client, MASKED):
        return {}
    held, came = _held(client), given["ids"].tolist()
    _require_enough(client, held, came, peers := held["peers"].tolist())
    forget(client)
    return {"shares": held["shares"][range(len(peers)), [int(peer in came) for peer in peers]]}


def at(client: Client, stage: int) -> bool:
    return int(client.secrets.get(f"{_PREFIX}stage", -1)) == stage


def forget(client: Client) -> None:
    """Drop the secrets of this sum, and no others."""
    for name in _held(client):
        del client.secrets[_PREFIX + name]


def _held(client: Client) -> Tensors:
    return {name.removeprefix(_PREFIX): t for name, t in client.secrets.items() if name.startswith(_PREFIX)}


def _keep(client: Client, stage: int, held: Tensors, **more: Tensor) -> None:
    forget(client)
    client.secrets.update({_PREFIX + name: t for name, t in (held | more | {"stage": torch.tensor(stage)}).items()})


def _sites(held: Tensors) -> dict[int, int]:
    """For each client, the one that holds its site's shares."""
    return dict(zip(held["ids"].tolist(), held["sites"].tolist(), strict=True))


def _purpose(round: int, exchange: str) -> bytes:
    return json.dumps(["fedcv secure sum", round, exchange]).encode()


def _signed(purpose: bytes, client_id: int, keys: bytes) -> bytes:
    return purpose + f" client {client_id}: ".encode() + keys


def _signer(client: Client, purpose: bytes, peer: int, keys: bytes, proof: bytes) -> Hashable:
    """A site that signs for another's client only makes that client one of its own, and so adds no site."""
    if client.identity is None:
        return peer
    if tag := client.identity.verify(proof, _signed(purpose, peer, keys)):
        return tag
    raise Refusal(f"The keys of client {peer} in the secure sum are {STRANGER}")


def _digest(roster: Tensors) -> str:
    """It is part of a box's key, so only clients that were told of the same clients and sites can exchange shares."""
    return hashlib.sha256(b"".join(map(as_bytes, roster.values()))).hexdigest()


def _require_enough(client: Client, held: Tensors, ids: list[int], before: Collection[int]) -> None:
    _require(len(set(ids)) == len(ids) and set(ids) <= set(before), "a client twice, or an unknown one")
    _require(sites_among(ids, _sites(held), client.plan.private) >= int(held["threshold"]), "too few sites")


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Refusal(f"The server does not follow the secure sum's protocol: it has sent {what}.")
