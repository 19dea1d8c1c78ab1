"""Replies as masked fixed-point vectors, one for each kind."""

import json
import math
import random
from collections.abc import Collection, Container
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.link import COLLECT
from fedcv.engine.message import SCORES, SCORING, STALLED, THAWED, TRAIN, Message, Tensors, find_fault
from fedcv.engine.query import Query
from fedcv.engine.roles import Summation
from fedcv.engine.scores import value_key
from fedcv.engine.server.interface import Server
from fedcv.engine.totals import Tally
from fedcv.errors import require
from fedcv.privacy import cohort, primitives, secure_site
from fedcv.privacy.minimum import COUNTS
from fedcv.privacy.rings import Narrow, Wide
from fedcv.privacy.secure_server import ANNOUNCE, PROTOCOL, SHARE, UNMASK, Meeting

_LAYOUT, _FAULT, _LOSS = "secure_layout", "secure_fault", "loss"
_DROPPED, _OVERFLOW = range(2)
_LARGEST_INTEGER = 2**40  # so that a sum of thousands is exact in FP64

Layout = dict[str, list[tuple[str, str, list[int]]]]
"""By kind, the parts of its vector: each a total's form (sum or mean), a tensor's name, and its shape."""


class MaskedSum(Summation):
    """The protocol of Bonawitz et al. (CCS 2017), and for queries that of ``cohort``. ``SecureSum`` has its options.

    A client divides its values by the number of clients, or multiplies them by its share of the weights. So if each
    value is within its ring's limit, the total is too.
    """

    threshold = 2 / 3
    narrow: Collection[str] = ("update", "control")
    narrow_limit = 32.0
    revealed: Container[str] = frozenset({"views", "labelled", "budget", PROTOCOL})

    single_replies = (PROTOCOL,)
    any_device = True
    order = 200  # it hides what all others have left in the reply

    def setup(self, model: LightningModule) -> None:
        primitives.check_installed()
        self._cohort = cohort.Cohort()

    def covered(self, unit: str) -> tuple[str, ...]:
        return (PROTOCOL,)

    def fewest(self, asked: int) -> int:
        return max(2, math.ceil(self.threshold * asked - 1e-9))

    def _ring(self, kind: str) -> Narrow:
        return Narrow(self.narrow_limit) if kind in self.narrow else Wide()

    # The server half

    def on_sample(self, server: Server) -> None:
        """If chance has drawn all clients from one site, the last makes way for one from another."""
        drawn = {server.sites[client_id] for client_id in server.sampled}
        others = [client_id for client_id in server.eligible if server.sites[client_id] not in drawn]
        if len(server.sampled) > len(drawn) == 1 and others:
            server.sampled = sorted([*server.sampled[:-1], random.choice(others)])

    def add_up(self, server: Server, tally: Tally) -> tuple[Message, Message]:
        if tally.whole:
            return self._cohort.add_up(server, tally), {}
        wanted = {"sum": tally.sums, "mean": tally.means}
        if tally.exchange in (TRAIN, COLLECT):
            wanted["sum"] = tally.sums | {SCORES: {_LOSS: torch.zeros(2)}}
        described = _describe(wanted)
        layout = _read(described)
        meeting = Meeting(server, tally.exchange, tally.weights, self.fewest)
        whole = sum(tally.weights[i] for i in meeting.headers)
        shares = {i: tally.weights[i] / whole for i in meeting.headers}
        additions = {
            i: {PROTOCOL: header | {"share": torch.tensor(shares[i], dtype=torch.float64)}, _LAYOUT: described}
            for i, header in meeting.headers.items()
        }
        rings, sizes = {k: self._ring(k) for k in layout}, {k: [math.prod(p[2]) for p in layout[k]] for k in layout}
        totals: dict[str, np.ndarray] = {
            kind: np.zeros((sum(sizes[kind]), ring.words), ring.word) for kind, ring in rings.items()
        }
        like = {_travels(k): {"masked": torch.from_numpy(totals[k]).view(ring.travels_as)} for k, ring in rings.items()}

        def expect(client_id: int, reply: Message) -> Message | str:
            for text, code in reply.get(_FAULT, {}).items():
                require(code.tolist() != _OVERFLOW, f"Round {server.round}, client {client_id}: {text[:300]}.")
                return text[:300]
            odd = any(t.dtype != like[k]["masked"].dtype for k in like.keys() & reply.keys() for t in reply[k].values())
            return "its masked values have another type" if odd else like

        came = []
        for client_id, reply in tally.deliver(additions, expect):
            came.append(client_id)
            for kind, ring in rings.items():
                ring.add(totals[kind], reply[_travels(kind)]["masked"].cpu().numpy().view(ring.word))
        meeting.unmask([(rings[kind], totals[kind]) for kind in layout], came)

        factors = {"sum": _divisor(len(shares)), "mean": 1 / sum(shares[i] for i in came)}
        found: dict[str, Message] = {"sum": {}, "mean": {}}
        for kind, ring in rings.items():
            parts = torch.from_numpy(ring.decode(totals[kind])).split(sizes[kind])
            for (form, name, shape), part in zip(layout[kind], parts, strict=True):
                found[form].setdefault(kind, {})[name] = part.mul_(factors[form]).view(shape)
        loss, weight = found["sum"].pop(SCORES, {}).get(_LOSS, (0, 0))
        if weight:
            server.log("train/loss", loss / weight)
        return found["sum"], found["mean"]

    def hidden_in_query(self, server: Server, asked: list[int]) -> float:
        return len(asked) * (1 - 1 / len({server.sites[client_id] for client_id in asked}))

    # The client half

    def on_request(self, client: Client) -> None:
        given = client.received.get(PROTOCOL, {})
        if client.exchange == ANNOUNCE:
            client.send(PROTOCOL, secure_site.announce(client, given))
        elif client.exchange == SHARE:
            client.send(PROTOCOL, secure_site.share(client, given, self.fewest))
        elif client.exchange == UNMASK:
            client.send(PROTOCOL, secure_site.unmask(client, given))
        elif client.exchange == cohort.KEYS:
            client.send(PROTOCOL, cohort.announce(client))
        elif client.exchange == cohort.PEERS:
            client.send(PROTOCOL, cohort.meet(client, given))

    def unseal(self, client: Client, sealed: Tensor) -> Tensor:
        return cohort.unseal(client, sealed)

    def hidden_among(self, client: Client, kind: str) -> int:
        if client.query is not None:
            return cohort.hidden_among(client)
        hides = kind not in self.revealed and secure_site.at(client, secure_site.SHARED)
        return secure_site.noise_shares(client) if hides else 1

    def on_send(self, client: Client, reply: Message) -> None:
        """Whatever the server asks, a kind that is not revealed leaves masked, or not at all."""
        if client.exchange in SCORING:
            return
        if client.query is not None:
            self._mask_query(client, client.query, reply)
            return
        require(THAWED not in reply, "A secure sum cannot carry a frozen parameter that the module has changed.")
        hidden = {kind: reply.pop(kind) for kind in list(reply) if kind not in self.revealed}
        hidden.pop(STALLED, None)
        loss = hidden.pop(SCORES, {}).get(value_key(_LOSS), torch.zeros(2))
        if _LAYOUT not in client.received:
            return
        layout = _read(client.received[_LAYOUT])
        hidden |= {SCORES: {_LOSS: loss if loss.abs().max() < 2**60 else torch.zeros(2)}} if SCORES in layout else {}
        try:
            vectors = self._encode(client, hidden, layout)
        except _UnfitError as error:
            text, code = error.args
            if secure_site.at(client, secure_site.SHARED):  # its site's other clients may need the shares that it holds
                secure_site.mask(client, client.received[PROTOCOL], [])
            reply[_FAULT] = {text: torch.tensor(code)}
            return
        secure_site.mask(client, client.received[PROTOCOL], list(vectors.values()))
        for kind, (ring, vector) in vectors.items():
            reply[_travels(kind)] = {"masked": torch.from_numpy(vector).view(ring.travels_as)}

    def _mask_query(self, client: Client, query: Query, reply: Message) -> None:
        kind = COUNTS if COUNTS in reply else query.kind
        totals = reply.get(kind, {})
        reply.clear()
        if query.totals(client.model):
            masked = cohort.mask(client, totals, sealed=kind == COUNTS)
            reply.update(
                {PROTOCOL: {masked: torch.empty(0)}} if isinstance(masked, str) else {kind: {"masked": masked}}
            )

    def _encode(self, client: Client, hidden: Message, layout: Layout) -> dict[str, tuple[Narrow, np.ndarray]]:
        if not secure_site.at(client, secure_site.SHARED):
            raise _UnfitError("it has lost its keys for this sum", _DROPPED)
        like = {
            kind: {
                name: hidden.get(kind, {}).get(name, torch.empty(0)).new_empty(()).expand(shape)
                for _, name, shape in parts
            }
            for kind, parts in layout.items()
        }
        if fault := find_fault(hidden, like):
            raise _UnfitError(fault, _DROPPED)
        header, vectors = client.received[PROTOCOL], {}
        factors = {"sum": 1 / _divisor(len(header["ids"])), "mean": min(1.0, abs(float(header["share"])))}
        for kind, parts in layout.items():
            ring, encoded = self._ring(kind), []
            for form, name, _ in parts:
                tensor = hidden[kind][name]
                require(not tensor.is_complex(), f"A secure sum cannot carry the complex numbers of {kind} {name}.")
                limit = ring.limit if tensor.is_floating_point() else min(ring.limit, _LARGEST_INTEGER)
                values = tensor.detach().to("cpu", torch.float64).numpy().ravel()
                if len(values) and not -limit < values.min() <= values.max() < limit:
                    advice = ". Raise SecureSum's narrow_limit, or lower the learning rate" * (kind in self.narrow)
                    raise _UnfitError(f"{kind} {name} overflows the secure sum's {limit:g}{advice}", _OVERFLOW)
                encoded.append(ring.encode(values * factors[form]))
            vectors[kind] = ring, np.concatenate(encoded)
        return vectors


class _UnfitError(Exception):
    """Why a reply cannot be masked, and whether that drops it or ends the run."""


def _travels(kind: str) -> str:
    """Scores are not checked as other kinds are, so the masked loss takes another name."""
    return "summed_loss" if kind == SCORES else kind


def _divisor(clients: int) -> int:
    """A power of two, which divides exactly."""
    return 1 << (clients - 1).bit_length()


def _describe(wanted: dict[str, Message]) -> Tensors:
    return {
        json.dumps([kind, form, name]): torch.tensor(like.shape, dtype=torch.int32)
        for form, kinds in wanted.items()
        for kind, tensors in kinds.items()
        for name, like in tensors.items()
    }


def _read(described: Tensors) -> Layout:
    layout: dict[str, list[Any]] = {}
    for key in sorted(described):
        kind, form, name = json.loads(key)
        layout.setdefault(kind, []).append((form, name, described[key].tolist()))
    return layout
