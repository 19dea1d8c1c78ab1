"""The clients' side of every exchange, for the sites in this process."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule

from fedcv.data.policy import Refusal
from fedcv.data.sites import Site
from fedcv.engine.callback import Callback, having
from fedcv.engine.client.interface import Client
from fedcv.engine.client.isolation import Isolation
from fedcv.engine.client.loop import ClientLoop
from fedcv.engine.client.resident import Resident
from fedcv.engine.client.turns import Turns
from fedcv.engine.link import Call, Job, Outcome
from fedcv.engine.message import JOIN, ROSTER, SCORING, TRAIN, Message, Tensors
from fedcv.engine.plan import Plan
from fedcv.engine.query import QUERY, Query
from fedcv.engine.roles import find_guard, find_queries
from fedcv.engine.seeds import reseed
from fedcv.engine.stacked.stacker import Stacker
from fedcv.storage.client_states import ClientStates
from fedcv.storage.vault import Vault
from fedcv.system.devices import exact_products


class Worker:
    """Does the jobs of the sites whose data this process has. It keeps no client's state."""

    def __init__(
        self,
        fabric: Fabric,
        model: LightningModule,
        data: LightningDataModule | None,
        sites: Mapping[int, Site],
        callbacks: list[Callback],
        plan: Plan,
    ) -> None:
        self.resident = Resident(model, data, sites, callbacks, plan)
        self.loop = ClientLoop(fabric, self.resident)
        self._turns = Turns(self.resident, self.loop)
        self.stacker = Stacker(self.resident, self.loop, self._turns)
        self._queries, self._guard = find_queries(callbacks), find_guard(callbacks)

    def work(self, call: Call, jobs: list[Job]) -> list[Outcome]:
        together = self.stacker.train(call, jobs)
        outcomes = [together.get(job.site_id) or self._visit(call, job) for job in jobs]
        self.stacker.explain()
        return outcomes

    def observe(self, call: Call, job: Job) -> Tensors:
        return self.loop.observe(self._enter(call, job))

    def _enter(self, call: Call, job: Job) -> Client:
        resident = self.resident
        reseed(resident.plan.seed, call.round, call.exchange, job.site_id, device=resident.model.device)
        client = self._turns.receive(call, job)
        resident.load(client)
        for callback in resident.callbacks if call.exchange in SCORING else ():
            callback.on_score_start(client)
        return client

    def _visit(self, call: Call, job: Job) -> Outcome:
        resident = self.resident
        if call.exchange == JOIN:
            return Outcome({ROSTER: {"samples": torch.tensor(resident.sites[job.site_id].samples)}}, {})
        client = self._enter(call, job)
        # All clients share the module, and a private one must not pass on what it has seen, even in scoring.
        isolated = resident.plan.private and resident.plan.trains and call.exchange in (TRAIN, *SCORING)
        with Isolation(resident, client.site) if isolated else nullcontext():
            return self._turn(call, client)

    def _turn(self, call: Call, client: Client) -> Outcome:
        resident = self.resident
        if call.exchange in SCORING:
            self.loop.score(client)
        elif call.exchange == TRAIN:
            self._turns.start_training(client, having("on_train_start", resident.callbacks))
            self.loop.train(client)
            resident.check_layout()
            self._turns.conclude(client)
        else:
            client.query = self._query_in(client)
            with exact_products():
                for callback in resident.callbacks:
                    callback.on_request(client)
                if client.query is not None:
                    self._answer(client, client.query)
        return self._turns.outcome(client, resident.recorder.tensors())

    def _query_in(self, client: Client) -> Query | None:
        if (kind := next(iter(client.received.get(QUERY, ())), None)) is None:
            return None
        if kind not in self._queries:
            raise Refusal(f"The server has asked for {kind[:100]!r}, which is not a query of this run.")
        return self._queries[kind].read(client.received.get(kind, {}))

    @torch.no_grad()
    def _answer(self, client: Client, query: Query) -> None:
        if self._guard is not None:
            self._guard.answer(client, query)
        else:
            client.reply[query.kind] = query.add_up(client, query.batches(client))


class InProcessLink:
    """A ``Link`` to a worker in this process, and the clients' state."""

    def __init__(self, worker: Worker, states: ClientStates) -> None:
        self.worker, self.states, self.vault = worker, states, Vault()
        self._staged: dict[int, Message] = {}

    def deliver(self, call: Call, messages: Iterable[tuple[int, Message]]) -> Iterator[tuple[int, Message]]:
        messages = iter(messages)
        while jobs := self.jobs(islice(messages, self.worker.stacker.at_once(call))):
            yield from self.stage(jobs, self.worker.work(call, jobs))
        self.vault.flush()

    def settle(self, site_id: int, accepted: bool) -> None:
        staged = self._staged.pop(site_id, None)
        if accepted and staged is not None:
            self.states.put(site_id, staged)

    def jobs(self, messages: Iterable[tuple[int, Message]]) -> list[Job]:
        return [Job(i, message, self.vault.lend(str(i), self.states.get(i))) for i, message in messages]

    def stage(self, jobs: list[Job], outcomes: list[Outcome]) -> Iterator[tuple[int, Message]]:
        """Yield the replies, and hold each client's new state until ``settle``."""
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._staged.pop(job.site_id, None)  # that of a reply which was lost, and so never settled
            if outcome.changes:
                self.vault.take(str(job.site_id), outcome.changes)
                if outcome.changes_state:
                    self._staged[job.site_id] = outcome.state_after(job)
            yield job.site_id, outcome.reply
