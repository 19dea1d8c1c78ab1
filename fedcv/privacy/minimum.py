"""The minimum count: no row of a query's total has few samples behind it, or differs by few from another."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedcv.engine.client.interface import Client
from fedcv.engine.client.state import Draft
from fedcv.engine.message import Tensors
from fedcv.engine.query import Batch, Query, Summands, Sums, Total, Weighting
from fedcv.engine.roles import Guard, Request, find_summation
from fedcv.engine.seeds import RandomState
from fedcv.engine.server.interface import Server
from fedcv.errors import require

COUNTS = "sealed_counts"
"""The kind of the counts that only the clients can read."""

_KEPT = "minimum/"
_KEY_RANGE = 2**31
_MOST_BLUR = 0.9


class MinimumCount(Guard):
    """Holds every query to the minimum m of the run's policy. Each site does so itself, and need not trust the server.

    A query takes two exchanges. In the first, the clients count the samples behind each row and column, and add those
    counts under a secure sum that only they can read. In the second they send their totals, by two rules.

    - A row with fewer than m samples at all sites together is withheld, and reads as zeros. So is a column in which
      fewer than m samples are not zero.
    - In any other row, each sample counts with a secret weight near 1, whose variance is m over the row's samples. Two
      rows that share all samples but one then differ in every one of them, as if by m or more. The weights follow from
      the row's set of samples, so asking again gives the same, and cannot average them away.

    That holds for the totals of two sets of sites too, so a server that feigns a dropout does not get one site's reply.
    Without a secure sum the server reads each reply, so a client applies the rules to its own counts.
    """

    single_replies = ()
    any_device = True
    order = 150  # after differential privacy, whose noise takes its place

    def covered(self, unit: str) -> tuple[str, ...]:
        return (COUNTS,)

    def ask(self, server: Server, request: Request) -> Sums | None:
        totals = request.query.totals(server.model)
        if not (totals and server.plan.summed):
            return request.send({})
        like = {"counts": torch.empty(sum(_sizes(totals)), dtype=torch.long)}
        sealed = request.send_sealed(COUNTS, like)
        return sealed and request.send({COUNTS: sealed})  # type: ignore[return-value]

    def answer(self, client: Client, query: Query) -> None:
        totals, summation = query.totals(client.model), find_summation(client.callbacks)
        if not totals:
            query.add_up(client, query.batches(client))
            return
        if summation is None:
            members, counts = _count(client, query)
        elif not client.received.get(COUNTS):
            members, counts = _count(client, query)
            client.secrets.update({_KEPT + name: groups for name, groups in members.items()})
            client.reply[COUNTS] = {"counts": counts}
            return
        else:
            if any(_KEPT + name not in client.secrets for name in totals):  # it has been restarted, and is asked again
                return
            members = {name: client.secrets.pop(_KEPT + name) for name in totals}
            counts = summation.unseal(client, client.received[COUNTS]["counts"])
        parts, behind = iter(counts.cpu().split(_sizes(totals))), []
        for name in totals:
            rows, columns = next(parts).view(2, -1), next(parts)
            client.weighting[name] = Weighting(
                _weights(client, members[name].cpu(), *rows), columns >= _minimum(client)
            )
            behind += rows[0][rows[0] >= _minimum(client)].tolist()
        client.samples_behind = min(behind, default=0)
        client.reply[query.kind] = query.add_up(client, _weighted(client, query.batches(client), members))


def _minimum(client: Client) -> int:
    assert client.plan.policy is not None
    return client.plan.policy.fewest


def _sizes(totals: dict[str, Total]) -> list[int]:
    """How many counts each total has for its rows, and then for its columns."""
    return [size for total in totals.values() for size in (2 * (total.groups or 1), sum(total.shape) or 1)]


def _count(client: Client, query: Query) -> tuple[Tensors, Tensor]:
    """By total, each sample's group; and all of the client's counts. It leaves the client as it was.

    A row has two: its samples, and a key that names their set.
    """
    assert isinstance(client.state, Draft)
    device, totals = client.model.device, query.totals(client.model)
    twin = replace(client, state=Draft(client.state.stored | client.state.opened, device), scratch={})
    found: dict[str, list[Tensor]] = {name: [torch.zeros(2, 0, dtype=torch.long)] for name in totals}
    columns = {name: torch.zeros(sum(total.shape) or 1, dtype=torch.long) for name, total in totals.items()}
    summed, generators = set(), RandomState(device)
    for batch in query.batches(twin):
        for name, part in batch.items():
            groups = part.groups()
            found[name].append(
                torch.stack([groups, torch.ones_like(groups) if part.samples is None else part.samples]).cpu()
            )
            columns[name] += _not_zero(part.only(groups >= 0), len(columns[name]))
            summed |= {name} if part.samples is not None else set()
    generators.restore()
    members, counts = {}, []
    for name, total in totals.items():
        (groups, samples), size = torch.cat(found[name], 1), total.groups or 1
        require(
            len(groups) in (0, client.site.samples) or name in summed,
            f"{type(query).__name__}.summands gives {name} another number of samples than {client.site.name} has. Give "
            "every sample once, and leave some out with Summands.group.",
        )
        require(not len(groups) or groups.max() < size, f"{type(query).__name__}: {name} has only {size} groups.")
        members[name], counted = groups, groups >= 0
        keys = torch.from_numpy((_sample_keys(client, len(groups)) % _KEY_RANGE).astype(np.int64)) * samples
        held, key = (groups.new_zeros(size).index_add_(0, groups[counted], of[counted]) for of in (samples, keys))
        counts += [held, key % _KEY_RANGE, columns[name]]
    return members, torch.cat(counts)


def _not_zero(part: Summands, size: int) -> Tensor:
    """The samples behind each column [size]: along each axis of a sample's contribution, one axis after the other."""
    samples = torch.ones(len(part.values)) if part.samples is None else part.samples.cpu().float()
    if part.values.ndim == 1:
        return (samples @ (part.values != 0).cpu().float()).long().view(size)
    counts = []
    for values, axis in _axes(part):
        if values.is_sparse:
            values = values.coalesce().cpu()
            rows, columns = values.indices()[:, values.values() != 0]
            counts.append(torch.zeros(values.shape[1]).index_add_(0, columns, samples[rows]))
        else:
            others = [other for other in range(1, values.ndim) if other != axis]
            filled = (values != 0).any(others) if others else values != 0
            counts.append(samples @ filled.cpu().float())
    return torch.cat(counts).long()


def _axes(part: Summands) -> list[tuple[Tensor, int]]:
    """Where each axis of the total comes from."""
    if part.times is None:
        return [(part.values, axis) for axis in range(1, part.values.ndim)]
    return [(part.values, part.values.ndim - 1), (part.times, part.times.ndim - 1)]


def _weights(client: Client, groups: Tensor, held: Tensor, keys: Tensor) -> Tensor:
    """Each sample's weight [N], from its row's counts at all sites. It is uniform about 1."""
    if not len(groups):
        return torch.zeros(0, device=client.model.device)
    minimum = _minimum(client)
    spread = (3 * minimum / held.clamp(min=1)).sqrt().clamp(max=_MOST_BLUR)
    mixed = _mixed(_sample_keys(client, len(groups)) ^ _mixed(keys[groups].numpy().astype(np.uint64)))
    draws = torch.from_numpy((mixed >> np.uint64(11)) / 2.0**52 - 1).float()
    return ((1 + spread[groups] * draws) * ((groups >= 0) & (held[groups] >= minimum))).to(client.model.device)


def _sample_keys(client: Client, count: int) -> np.ndarray:
    """A secret number for each of its samples. A simulated client's follow from the seed, so that a run repeats.

    A record keeps its number whichever client it is dealt to, and whatever else the site or the run holds.
    """
    site = client.site
    require(site.secret or client.identity is None, f"{site.name} has no secret for its minimum count.")
    if site.secret and len(site.records) == count:
        return _record_keys(site.secret, site.records)
    seed = f"{site.secret or client.plan.seed} {site.name}"
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(8 * count), np.uint64)


@lru_cache(maxsize=32)  # a solver asks hundreds of queries
def _record_keys(secret: str, records: tuple[str, ...]) -> np.ndarray:
    keys = (hashlib.shake_128(f"{secret} {record}".encode()).digest(8) for record in records)
    return np.frombuffer(b"".join(keys), np.uint64)


def _mixed(words: np.ndarray) -> np.ndarray:
    """A hash of each 64-bit word: shifts and odd multipliers, after which every bit depends on all."""
    for multiplier in (0xD6E8FEB86659FD93, 0xD6E8FEB86659FD93):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(multiplier)
    return words ^ (words >> np.uint64(32))


def _weighted(client: Client, batches: Iterable[Batch], members: Tensors) -> Iterator[Batch]:
    """The summands in the groups that were counted, whatever the query says now."""
    done = dict.fromkeys(members, 0)
    for batch in batches:
        for name, part in batch.items():
            rows = slice(done[name], done[name] + len(part.values))
            weights, groups = client.weighting[name].samples[rows], members[name][rows].to(part.values.device)
            require(len(weights) == len(part.values), f"A query's {name} has more samples than were counted.")
            part = _without_rare(part, client.weighting[name].columns)
            batch[name], done[name] = replace(part, group=groups.where(weights > 0, -1)).scaled(weights), rows.stop
        yield batch


def _without_rare(part: Summands, columns: Tensor) -> Summands:
    if columns.all():
        return part
    if part.values.ndim == 1:
        return replace(part, values=torch.zeros_like(part.values))
    axes, values, times = _axes(part), part.values, part.times
    masks = columns.to(values.device).split([source.shape[axis] for source, axis in axes])
    if times is not None:
        return replace(part, values=values * masks[0], times=times * masks[1])
    for (_, axis), mask in zip(axes, masks, strict=True):
        values = values * mask.view(-1, *[1] * (values.ndim - 1 - axis))
    return replace(part, values=values)
