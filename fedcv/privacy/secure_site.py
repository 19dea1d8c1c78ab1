"""A client's four turns in a secure sum. It takes each once, in order, and else answers nothing."""

import numpy as np
import torch

from fedcv.engine.client.interface import Client
from fedcv.engine.message import Tensors
from fedcv.errors import require
from fedcv.privacy import primitives
from fedcv.privacy.primitives import KEY, PROOF, SEED, KeyPair, as_bytes, as_tensor
from fedcv.privacy.rings import Narrow

ANNOUNCED, SHARED, MASKED = range(3)


def announce(client: Client) -> Tensors:
    """Draw three new seeds: for the keys of its boxes, for its masks with each other client, and for its own mask."""
    client.secrets.clear()
    client.secrets.update(seeds=as_tensor(client.secret_bytes(3 * SEED)).view(3, SEED), stage=torch.tensor(ANNOUNCED))
    keys = _public_keys(client)
    proof = client.identity.sign(_signed(client.round, client.id, keys)) if client.identity else b""
    return {"keys": as_tensor(keys), "proof": as_tensor(proof.ljust(PROOF, b"\0"))}


def share(client: Client, given: Tensors, least: int) -> Tensors:
    """Lock a share of both mask seeds in a box for each client. The threshold must be at ``least`` this."""
    if not at(client, ANNOUNCED):
        return {}
    ids, keys, threshold = given["ids"].tolist(), list(map(as_bytes, given["keys"])), int(given["threshold"])
    _require(least <= threshold <= len(ids), f"a threshold of {threshold} for {len(ids)} clients")
    _require(len(set(ids)) == len(set(keys)) == len(keys), "a client twice")
    _require(dict(zip(ids, keys, strict=True)).get(client.id) == _public_keys(client), "other keys as this client's")
    for peer, key, proof in zip(ids, keys, given["proofs"], strict=True) if client.identity else ():
        require(
            client.identity and client.identity.verify(as_bytes(proof), _signed(client.round, peer, key)),
            f"The keys of client {peer} in the secure sum are not signed by a site in this one's folder peers. "
            "Add that site's public key, if it is new. Otherwise the server may be posing as a site.",
        )
    own, *seeds = map(as_bytes, client.secrets["seeds"])
    pair, shares = KeyPair(own), [primitives.split(seed, threshold, len(ids)) for seed in seeds]
    boxes = [
        primitives.lock(pair.agree(key[:KEY], f"box from {client.id} to {peer}"), b"".join(both))
        for peer, key, *both in zip(ids, keys, *shares, strict=True)
    ]
    client.secrets.update({name: given[name] for name in ("ids", "keys", "threshold")}, stage=torch.tensor(SHARED))
    return {"boxes": as_tensor(boxes)}


def mask(client: Client, given: Tensors, vectors: list[tuple[Narrow, np.ndarray]]) -> None:
    """Open the boxes of the clients that are still there, and add a mask for each of those, and its own."""
    secrets, peers = client.secrets, given["ids"].tolist()
    keys = dict(zip(secrets["ids"].tolist(), map(as_bytes, secrets["keys"]), strict=True))
    _require_enough(client, peers, list(keys))
    for_boxes, for_pairs, own = map(as_bytes, secrets["seeds"])
    opener, pair, shares = KeyPair(for_boxes), KeyPair(for_pairs), []
    masks = {primitives.derive(own, "own mask"): False}
    for peer, box in zip(peers, given["boxes"], strict=True):
        opened = primitives.unlock(opener.agree(keys[peer][:KEY], f"box from {peer} to {client.id}"), as_bytes(box))
        _require(opened, f"shares that client {peer} did not make")
        shares.append(opened or b"")
        if peer != client.id:
            masks[pair.agree(keys[peer][KEY:], "pair's mask")] = peer < client.id
    _require(len(masks) == len(peers), "one client's key as another's")
    primitives.add_masks(vectors, masks)
    del secrets["seeds"], secrets["keys"]
    secrets.update(ids=given["ids"], shares=as_tensor(shares).view(-1, 2, SEED), stage=torch.tensor(MASKED))


def unmask(client: Client, given: Tensors) -> Tensors:
    """For each client one share: of its own mask if its reply came, and else of its masks with the others."""
    if not at(client, MASKED):
        return {}
    came, peers, shares = given["ids"].tolist(), client.secrets["ids"].tolist(), client.secrets["shares"]
    _require_enough(client, came, peers)
    client.secrets.clear()
    return {"shares": torch.stack([both[int(peer in came)] for peer, both in zip(peers, shares, strict=True)])}


def at(client: Client, stage: int) -> bool:
    return int(client.secrets.get("stage", -1)) == stage


def _public_keys(client: Client) -> bytes:
    return b"".join(KeyPair(as_bytes(seed)).public for seed in client.secrets["seeds"][:2])


def _signed(round: int, client_id: int, keys: bytes) -> bytes:
    return f"fedcv secure sum, round {round}, client {client_id}: ".encode() + keys


def _require_enough(client: Client, ids: list[int], before: list[int]) -> None:
    sound = len(set(ids)) == len(ids) and client.id in ids and set(ids) <= set(before)
    _require(sound and len(ids) >= int(client.secrets["threshold"]), "too few clients, or unknown ones")


def _require(condition: object, what: str) -> None:
    require(condition, f"The server does not follow the secure sum's protocol: it has sent {what}.")
