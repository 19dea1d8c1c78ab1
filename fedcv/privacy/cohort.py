"""The secure sum of queries: pairwise masks from keys that last for a round, and a total of all replies or of none.

A solver asks hundreds of queries, and wants the same clients in each. So nothing is shared out against dropouts: a sum
takes one exchange, and if a reply is missing, its masks never cancel, and the query is asked again with new ones.

A sealed total has one more mask, from a secret that the clients share and the server lacks, and two checks under that
secret. The server adds it up and hands it back, but can neither read nor change it.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from fedcv.data.policy import Refusal
from fedcv.engine.client.interface import Client
from fedcv.engine.message import Message, Tensors
from fedcv.engine.server.interface import Server
from fedcv.engine.totals import Tally
from fedcv.errors import require
from fedcv.privacy import primitives
from fedcv.privacy.primitives import KEY, PROOF, SEED, KeyPair, as_bytes, as_tensor
from fedcv.privacy.rings import Narrow, Vast, Wide
from fedcv.privacy.secure_server import PROTOCOL
from fedcv.privacy.secure_site import STRANGER

KEYS, PEERS = (f"{PROTOCOL}/query {stage}" for stage in ("keys", "peers"))
_OWN, _CHECKS, _LARGEST_COUNT = "cohort/", 2, 2**40
_BOX = KEY + 16
_WORDS = Narrow(1.0)  # it only adds, and wraps around in the words that it is given


class Cohort:
    """The server's side: the clients that have agreed on keys in this round."""

    def __init__(self) -> None:
        self._round, self._number, self._boxes = 0, 0, dict[int, Tensor]()

    def add_up(self, server: Server, tally: Tally) -> Message:
        asked, ((kind, like),) = list(tally.weights), tally.sums.items()
        require(
            len({server.sites[i] for i in asked}) > 1,
            f"Round {server.round} has failed: only one site is left in the secure sum of {tally.exchange}, which "
            "needs two. It has revealed nothing. Resume the run once the others are back.",
        )
        if (self._round != server.round or not self._boxes.keys() >= set(asked)) and not self._meet(server, tally):
            return {}
        self._number += 1
        header = {"ids": _ids(asked), "number": torch.tensor(self._number)}
        additions = {i: {PROTOCOL: header | ({"box": self._boxes[i]} if tally.sealed else {})} for i in asked}
        sizes = [like[name].numel() for name in sorted(like)]
        ring = _WORDS if tally.sealed else _ring(tensor.dtype for tensor in like.values())
        total, came = np.zeros((sum(sizes) + _CHECKS * tally.sealed, ring.words), np.uint64), 0
        masked = {kind: {"masked": torch.from_numpy(total).view(torch.int64)}}

        def expect(client_id: int, reply: Message) -> Message | str:
            sound = all(tensor.dtype == torch.int64 for tensor in reply.get(kind, {}).values())
            return next(iter(reply.get(PROTOCOL, ())), "")[:300] or (masked if sound else "it is not masked")

        for _, reply in tally.deliver(additions, expect):
            ring.add(total, reply[kind]["masked"].cpu().numpy().view(np.uint64))
            came += 1
        if came < len(asked):
            self._boxes = {}
            return {}
        if tally.sealed:
            return {kind: dict.fromkeys(like, masked[kind]["masked"].flatten())}
        parts = zip(sorted(like), torch.from_numpy(ring.decode(total)).split(sizes), strict=True)
        return {kind: {name: part.view(like[name].shape) for name, part in parts}}

    def _meet(self, server: Server, tally: Tally) -> bool:
        """Have all clients agree on new keys, and say whether those that are to be asked have."""

        def ask(stage: str, clients: Iterable[int], given: Tensors, **shapes: tuple[int, ...]) -> dict[int, Tensors]:
            like = {PROTOCOL: {name: torch.empty(shape, dtype=torch.uint8) for name, shape in shapes.items()}}
            return {i: reply[PROTOCOL] for i, reply in server.exchange(stage, like, clients, {PROTOCOL: given})}

        self._round, self._number, self._boxes = server.round, 0, {}
        met = keys = ask(KEYS, server.present, {}, key=(KEY,), proof=(PROOF,))
        if keys.keys() >= tally.weights.keys():
            given = {name: torch.stack([reply[name] for reply in keys.values()]) for name in ("key", "proof")}
            given, first = given | {"ids": _ids(keys)}, min(tally.weights)
            given["first"] = torch.tensor(first)
            met = ask(PEERS, [first], given, boxes=(len(keys), _BOX))
            met |= ask(PEERS, keys.keys() - {first}, given, boxes=(0, _BOX))
        tally.missing.update(tally.weights.keys() - met.keys())
        if not tally.missing:
            self._boxes = {i: box for i, box in zip(keys, met[first]["boxes"], strict=True) if i in met}
        return not tally.missing


def announce(client: Client) -> Tensors:
    """Forget the keys so far, and draw a new one."""
    for name in [name for name in client.secrets if name.startswith(_OWN)]:
        del client.secrets[name]
    client.secrets[_OWN + "seed"] = as_tensor(seed := client.secret_bytes(SEED))
    key = KeyPair(seed).public
    proof = client.identity.sign(_signed(client.round, client.id, key)) if client.identity else b""
    return {"key": as_tensor(key), "proof": as_tensor(proof.ljust(PROOF, b"\0"))}


def meet(client: Client, given: Tensors) -> Tensors:
    """Agree on a secret with each client. The first also draws one for all, and locks it in a box for each."""
    if (seed := client.secrets.pop(_OWN + "seed", None)) is None:
        return {}
    pair, ids, keys = KeyPair(as_bytes(seed)), given["ids"].tolist(), list(map(as_bytes, given["key"]))
    _require(len(set(ids)) == len(set(keys)) == len(keys), "a client twice")
    _require(dict(zip(ids, keys, strict=True)).get(client.id) == pair.public, "another key as this client's")
    sites = ids
    if client.identity is not None:
        signed = zip(ids, keys, map(as_bytes, given["proof"]), strict=True)
        tags = [client.identity.verify(proof, _signed(client.round, i, key)) for i, key, proof in signed]
        if not all(tags):
            raise Refusal(f"A key in the secure sum is {STRANGER}")
        sites = list(map(tags.index, tags))
    first = int(given["first"])
    everyone = hashlib.sha256(repr((ids, first)).encode() + b"".join(keys)).hexdigest()
    secrets = [pair.agree(key, f"masks of queries among {everyone}") for key in keys]
    kept = {"ids": _ids(ids), "sites": _ids(sites), "pairs": as_tensor(secrets), "first": given["first"]}
    client.secrets.update({_OWN + name: tensor for name, tensor in (kept | {"number": torch.tensor(0)}).items()})
    if client.id != first:
        return {"boxes": torch.zeros(0, _BOX, dtype=torch.uint8)}
    common = client.secret_bytes(KEY)
    return {"boxes": as_tensor([primitives.lock(_derived(secret, b"box"), common) for secret in secrets])}


def hidden_among(client: Client) -> int:
    """The client adds one in so many parts of the noise's variance. The total has them all, without any one site's."""
    if _OWN + "sites" not in client.secrets or PROTOCOL not in client.received:
        return 1
    sites, ids = _of_those_asked(client, "sites"), client.received[PROTOCOL]["ids"].tolist()
    return max(1, (len(sites.unique()) - 1) * int((sites == sites[ids.index(client.id)]).sum()))


def mask(client: Client, totals: Tensors, sealed: bool) -> Tensor | str:
    """The totals as one masked vector, or why they cannot be sent."""
    _require(PROTOCOL in client.received, "a query outside a secure sum")
    secrets, header = client.secrets, client.received[PROTOCOL]
    if _OWN + "pairs" not in secrets:
        return "it has lost its keys for this sum"
    if not totals:
        return "it has nothing to send"
    ids, number = header["ids"].tolist(), int(header["number"])
    _require(number > int(secrets[_OWN + "number"]), "the same sum twice")
    _require(len(_of_those_asked(client, "sites").unique()) > 1, "a sum over one site")
    secrets[_OWN + "number"] = header["number"]
    values = np.concatenate([totals[name].detach().to("cpu", torch.float64).numpy().ravel() for name in sorted(totals)])
    if not np.isfinite(values).all():
        return "a total is not finite"
    assert client.query is not None
    ring = _ring(total.dtype for total in client.query.totals(client.model).values())
    if np.abs(values).max(initial=0) >= ring.limit / len(ids):
        return f"a total overflows the secure sum's {ring.limit / len(ids):g}"
    context = _context(client, number)
    pairs = zip(ids, map(as_bytes, _of_those_asked(client, "pairs")), strict=True)
    masks = {_derived(secret, context): peer < client.id for peer, secret in pairs if peer != client.id}
    if sealed:
        vector = _checked(values.astype(np.uint64), common := _derived(_common_secret(client), context))
        masks |= {_derived(common, b"seal"): False} if client.id == ids[0] else {}
    else:
        vector = ring.encode(values)
    primitives.add_masks([(_WORDS if sealed else ring, vector)], masks)
    return torch.from_numpy(vector).view(torch.int64)


def unseal(client: Client, sealed: Tensor) -> Tensor:
    """The total of the sum just before this one, which must have been for the same query, among the same clients."""
    _require(_OWN + "common" in client.secrets, "counts that were never taken")
    number = int(client.secrets[_OWN + "number"])
    common = _derived(as_bytes(client.secrets[_OWN + "common"]), _context(client, number))
    vector = sealed.cpu().numpy().view(np.uint64).reshape(-1, 1).copy()
    primitives.add_masks([(_WORDS, vector)], {_derived(common, b"seal"): True})
    counts = vector[:-_CHECKS, 0]
    _require(counts.max() < _LARGEST_COUNT and (_checked(counts, common) == vector).all(), "false counts")
    return torch.from_numpy(counts.astype(np.int64))


def _ring(dtypes: Iterable[torch.dtype | None]) -> Wide:
    """Totals in FP64 are moments of raw columns, which may be in any unit."""
    return Vast() if torch.float64 in dtypes else Wide()


def _context(client: Client, number: int) -> bytes:
    """What masks depend on. They cancel only among clients that were asked the same, under the same minimum."""
    assert client.query is not None
    kind, ids = client.query.kind, client.received[PROTOCOL]["ids"].tolist()
    digest = hashlib.sha256(repr((number, ids, kind, client.plan.policy)).encode())
    for name, tensor in sorted(client.received.get(kind, {}).items()):
        if "/" not in name:  # the parts of a dict differ from client to client
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.digest()


def _checked(counts: np.ndarray, secret: bytes) -> np.ndarray:
    """The counts [N + 2, 1], followed by two secret linear functions of them, which add up as the counts do."""
    factors = np.zeros((_CHECKS * len(counts), 1), np.uint64)
    primitives.add_masks([(_WORDS, factors)], {_derived(secret, b"checks"): False})
    return np.concatenate([counts, factors.reshape(_CHECKS, -1) @ counts])[:, None]


def _common_secret(client: Client) -> bytes:
    secrets = client.secrets
    if _OWN + "common" not in secrets:
        first = secrets[_OWN + "ids"].tolist().index(int(secrets[_OWN + "first"]))
        key = _derived(as_bytes(secrets[_OWN + "pairs"][first]), b"box")
        common = primitives.unlock(key, as_bytes(client.received[PROTOCOL]["box"]))
        _require(common, "a secret that the first client did not make")
        secrets[_OWN + "common"] = as_tensor(common or b"")
    return as_bytes(secrets[_OWN + "common"])


def _of_those_asked(client: Client, name: str) -> Tensor:
    """The rows, for the clients in this sum, of something that is kept for each client."""
    ids, known = client.received[PROTOCOL]["ids"].tolist(), client.secrets[_OWN + "ids"].tolist()
    _require(len(set(ids)) == len(ids) and client.id in ids and set(ids) <= set(known), "unknown clients")
    return client.secrets[_OWN + name][list(map(known.index, ids))]


def _derived(secret: bytes, purpose: bytes) -> bytes:
    return hashlib.blake2b(purpose, key=secret, digest_size=KEY).digest()


def _signed(round: int, client_id: int, key: bytes) -> bytes:
    return f"fedcv secure sum of queries, round {round}, client {client_id}: ".encode() + key


def _ids(clients: Iterable[int]) -> Tensor:
    return torch.tensor(list(clients), dtype=torch.int32)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Refusal(f"The server does not follow the secure sum's protocol: it has sent {what}.")
