"""Sites spread over the processes of a run.

The first process has the server and all stored state. It lends a client's state to whichever process does that client's
job, so work can be balanced anew in every exchange, and a checkpoint does not depend on the number of processes.
"""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import groupby, islice
from typing import Any

from fedcv.engine.link import Call, CallForSums, Job, Link, Outcome, Sum
from fedcv.engine.message import JOIN, SCORING, VALIDATE, Message, payload_bytes, to_wire
from fedcv.engine.processes.group import Processes
from fedcv.engine.processes.worker import InProcessLink, Worker
from fedcv.engine.stacked.stacker import Stacker
from fedcv.errors import FedCVError
from fedcv.storage.checkpoint import difference

_WAVE_BYTES = 2**27
"""How much of models a process is given at a time, which bounds the replies that wait for their turn."""


class Ranks:
    """A ``Link`` that does its share of the jobs, and sends the rest to the other processes."""

    def __init__(self, local: InProcessLink, processes: Processes) -> None:
        self._local, self._processes, self.settle = local, processes, local.settle
        self._worker = worker = local.worker
        self._owed: dict[int, tuple[dict[int, Outcome], list[int]]] = {}
        self._wave = processes.count * max(2, min(256, _WAVE_BYTES // max(payload_bytes(worker.resident.tensors()), 1)))

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        if call.exchange == JOIN:
            yield from self._local.deliver(call, messages)
            return
        messages = iter(messages)
        while jobs := self._local.jobs(islice(messages, self._wave)):
            self.collect_all()
            shares = balance([self._cost(call, job) for job in jobs], self._processes.count)
            lent = {rank: share for rank, share in enumerate(shares) if rank and share}
            for rank, share in lent.items():
                self._processes.send(rank, [call, _packed(call, [jobs[n] for n in share], self._worker.stacker)])
            outcomes = dict(zip(shares[0], self._worker.work(call, [jobs[n] for n in shares[0]]), strict=True))
            owners = {number: rank for rank, share in lent.items() for number in share}
            self._owed = {rank: (outcomes, share) for rank, share in lent.items()}
            for number, job in enumerate(jobs):
                if number not in outcomes:  # only now, so that the server folds replies while others are packed
                    self._collect(owners[number])
                yield from self._local.stage([job], [outcomes.pop(number)])
        self._local.vault.flush()

    def collect_all(self) -> None:
        """Take what the other processes have yet to send. A callback may start an exchange inside another."""
        for rank in list(self._owed):
            self._collect(rank)

    def _collect(self, rank: int) -> None:
        outcomes, share = self._owed.pop(rank)
        replies, places, states, found = self._processes.receive(rank)
        replies = [reply if isinstance(reply, dict) else Sum(*reply) for reply in replies]
        for phase, reason in found["unstacked"].items():
            self._worker.stacker.refuse(phase, reason)
        self._worker.stacker.adopt(found)
        self._worker.stacker.explain()
        for number, reply, changes in zip(share, (replies[place] for place in places), states, strict=True):
            # State is copied, because a view would keep alive the whole buffer that it arrived in.
            outcomes[number] = Outcome(reply, {group: to_wire(tensors, None) for group, tensors in changes.items()})

    def _cost(self, call: Call, job: Job) -> int:
        site = self._worker.resident.sites[job.site_id]
        if call.exchange not in SCORING:
            return site.samples
        loader = site.validate if call.exchange == VALIDATE else site.test
        counted = getattr(loader, "dataset", loader)
        return len(counted) if isinstance(counted, Sized) else 1


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Deal jobs out, the largest first, each to the process with least so far. Return each one's, in order."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for cost, equals in groupby(sorted(range(len(costs)), key=lambda number: -costs[number]), costs.__getitem__):
        numbers, ranks = list(equals), []
        for _ in numbers:
            ranks.append(loads.index(min(loads)))
            loads[ranks[-1]] += max(cost, 1)
        for number, rank in zip(numbers, sorted(ranks), strict=True):  # early replies come from the first process
            shares[rank].append(number)
    return [sorted(share) for share in shares]


def compare_identities(processes: Processes, identity: dict[str, Any]) -> None:
    """Refuse processes that have set up different federations, as machines with different data would."""
    if processes.rank:
        processes.send(0, identity)
    for rank in range(1, processes.count) if processes.rank == 0 else ():
        for what, theirs in processes.receive(rank).items():
            if theirs != identity[what]:
                raise FedCVError(f"Process {rank} has different {what}: {difference(identity[what], theirs)}.")


def from_first(processes: Processes, tree: Any) -> Any:
    """The first process's tensors and JSON values, in every process."""
    if processes.rank:
        return processes.receive(0)
    for rank in range(1, processes.count):
        processes.send(rank, tree)
    return tree


def serve(worker: Worker, processes: Processes) -> Any:
    """Do the first process's jobs until it sends the run's result, and return that."""
    while True:
        call, content = processes.receive(0)
        if call is None:
            return content
        sums, messages, places, sites, known = content
        jobs = [Job(site_id, messages[place], state) for place, (site_id, state) in zip(places, sites, strict=True)]
        worker.stacker.adopt(known)
        outcomes = worker.work(CallForSums.of(Call(*call), *sums) if sums else Call(*call), jobs)
        replies = _distinct([outcome.reply for outcome in outcomes])
        processes.send(0, [*replies, [outcome.changes for outcome in outcomes], worker.stacker.state_dict()])


def _packed(call: Call, jobs: list[Job], stacker: Stacker) -> list[Any]:
    sums = isinstance(call, CallForSums) and [call.weights, call.plain]
    sites = [[job.site_id, job.state] for job in jobs]
    return [sums, *_distinct([job.message for job in jobs]), sites, stacker.state_dict()]


def _distinct(items: list[Any]) -> tuple[list[Any], list[int]]:
    """Each object once, and each item's place among those. Clients often share a message, and a stack's their sum."""
    distinct = {id(item): item for item in items}
    places = {key: place for place, key in enumerate(distinct)}
    return list(distinct.values()), [places[id(item)] for item in items]


def dismiss(link: Link, processes: Processes, result: Any) -> None:
    if isinstance(link, Ranks):
        link.collect_all()
    for rank in range(1, processes.count):
        processes.send(rank, [None, result])
