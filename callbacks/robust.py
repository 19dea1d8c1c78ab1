"""Aggregators that a minority of dishonest clients cannot steer."""

from collections import defaultdict

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Aggregator, Message, Server, Tensors
from fedcv.errors import require, require_positive


class RobustRule(Aggregator):
    """Holds every client's change until the round's end. A subclass writes ``combine``.

    Tensors that different sets of clients upload are combined apart. A complex number is two coordinates.
    """

    single_replies = ("update", "buffers")
    any_device = True

    def setup(self, model: LightningModule) -> None:
        self._changes: dict[int, Tensors] = {}

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        self._changes[client_id] = {**reply["update"], **reply.get("buffers", {})}

    def aggregate(self, server: Server) -> Tensors:
        changes, self._changes, combined = self._changes, {}, Tensors()
        groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in server.weights:
            groups[tuple(client_id for client_id, change in changes.items() if name in change)].append(name)
        for clients, names in groups.items():
            if clients:
                rows = {name: _as_floats(torch.stack([changes[i].pop(name) for i in clients])) for name in names}
                combined |= self.combine(rows, [server.samples[i] for i in clients])
        return {n: torch.view_as_complex(t) if server.weights[n].is_complex() else t for n, t in combined.items()}

    def combine(self, rows: Tensors, samples: list[int]) -> Tensors:
        """One change from those of n clients, which are the rows [n, ...] of each tensor."""
        raise NotImplementedError


class Median(RobustRule):
    """The median of each coordinate (Yin et al., ICML 2018). Clients count equally."""

    def combine(self, rows: Tensors, samples: list[int]) -> Tensors:
        return _trimmed(rows, (len(samples) - 1) // 2)


class TrimmedMean(RobustRule):
    """The mean of each coordinate without its extremes (Yin et al., ICML 2018). Clients count equally.

    Args:
        attackers: The share of a round's clients that may be dishonest. So many, rounded down, are cut at each end.
    """

    def __init__(self, attackers: float = 0.2) -> None:
        self.attackers = _checked("TrimmedMean", attackers)

    def combine(self, rows: Tensors, samples: list[int]) -> Tensors:
        return _trimmed(rows, _count(self.attackers, len(samples)))


class Krum(RobustRule):
    """Multi-Krum (Blanchard et al., NeurIPS 2017): the mean, by samples, of the changes that lie closest to others.

    Of n changes with f attackers, each scores the sum of its squared distances to its n − f − 2 nearest.

    Args:
        attackers: The share of a round's clients that may be dishonest. f is that many, rounded down.
        keep: How many of the lowest scores are averaged. By default n − f. With 1 it is plain Krum.
    """

    def __init__(self, attackers: float = 0.2, keep: int | None = None) -> None:
        require_positive("Krum", keep=keep)
        self.attackers, self.keep = _checked("Krum", attackers), keep

    def combine(self, rows: Tensors, samples: list[int]) -> Tensors:
        count, attackers = len(samples), _count(self.attackers, len(samples))
        flat = (tensor.reshape(count, tensor[0].numel()).double() for tensor in rows.values())
        # Through products, a huge row would cancel the digits of the others' distances.
        squares = torch.stack([torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist") ** 2 for x in flat])
        scores = squares.sum(0).sort(1).values[:, 1 : 1 + max(1, count - attackers - 2)].sum(1)
        kept = scores.argsort(stable=True)[: self.keep or count - attackers]
        weights = scores.new_tensor(samples)[kept]
        return {name: torch.tensordot((weights / weights.sum()).to(t.dtype), t[kept], 1) for name, t in rows.items()}


def _checked(owner: str, attackers: float) -> float:
    require(0 <= attackers < 0.5, f"{owner}: attackers is a share, from 0 to below 0.5, not {attackers}.")
    return attackers


def _count(share: float, clients: int) -> int:
    return int(share * clients + 1e-9)


def _trimmed(rows: Tensors, cut: int) -> Tensors:
    return {name: tensor.sort(0).values[cut : len(tensor) - cut].mean(0) for name, tensor in rows.items()}


def _as_floats(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor if tensor.is_floating_point() else tensor.double()
