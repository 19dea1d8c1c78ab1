"""A federation whose sites all live in the processes of one run."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.modules.batchnorm import _BatchNorm, _LazyNormBase

from fedcv.data.partition import Partitioner, central_site, loader_of
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.engine.link import Call, Link
from fedcv.engine.message import LOCAL_WORK, TEST, TRAIN, Message, Tensors
from fedcv.engine.plan import Plan
from fedcv.engine.processes.group import Processes
from fedcv.engine.processes.ranks import Ranks, compare_identities, from_first
from fedcv.engine.processes.worker import InProcessLink
from fedcv.engine.query import QUERY
from fedcv.engine.seeds import derive_seed
from fedcv.engine.server.evaluation import scoring_messages
from fedcv.errors import require
from fedcv.module import ClientModule
from fedcv.privacy import find_privacy
from fedcv.run.clock import Clock, TimedLink
from fedcv.run.federation import Federation
from fedcv.run.origin import first_states
from fedcv.run.setup import Setup
from fedcv.storage.client_states import RESULTS, ClientStates
from fedcv.storage.run_folder import RunFolder


class Simulation(Federation):
    kind = "simulated (fedcv fit)"

    def __init__(
        self,
        setup: Setup,
        fabric: Fabric,
        processes: Processes,
        partitioner: Partitioner | None,
        clock: Clock | None,
        client_states: ClientStates,
        connect: Callable[[InProcessLink], Link],
    ) -> None:
        for holder in setup.holders:
            with processes.first() as prepares:
                if prepares and (holder.prepare_data_per_node or not processes.rank):
                    setup.prepare(holder)
            setup.set_up(holder)
        setup.build()
        sites = setup.checked(_find_sites(setup.model, setup.data, partitioner, setup.plan))
        self._data = setup.data if isinstance(setup.data, FederatedDataModule) else None
        setup.materialise(sites)
        setup.start(fabric)
        setup.adapt()
        self._precision = fabric.strategy.precision.precision
        model = setup.server_module(fabric)
        self.worker, self._processes = setup.worker(fabric, dict(enumerate(sites))), processes
        self._local, self.stack_size = InProcessLink(self.worker, client_states), self.worker.stacker.size
        link = Ranks(self._local, processes) if processes.count > 1 else connect(self._local)
        self._clock, self._timed = clock or (Clock() if setup.plan.asynchronous else None), None
        if self._clock:
            clients = [site_id for site_id, site in enumerate(sites) if site.train is not None]
            self._timed = TimedLink(link, self._clock, clients, setup.plan, self._work)
        # A closure in the server's copy still refers to the original, so that too must hold the global weights.
        description, hold = self._data.describe() if self._data else {}, self.worker.resident.hold
        super().__init__(setup, model, sites, self._timed or link, client_states, description, before_hooks=hold)
        self.link = link
        self.server.speeds.update({i: pace.speed for i, pace in self._timed.paces.items()} if self._timed else {})
        setup.weights = self.server.weights
        compare_identities(processes, self.identity)
        if setup.plan.private:  # with a hash of the data, whoever has a checkpoint could test any guess at a sample
            del self.identity["training data"]

    def start(self) -> None:
        super().start()
        self.worker.resident.set_frozen(from_first(self._processes, self.rounds.versions.frozen_tensors()))
        if (origin := self.setup.origin) and not self.server.round and self.setup.inherits_own:
            ids = {self.sites[i].name: i for i in self.server.samples}
            states = first_states(self.server.model, list(ids), origin.own, origin, self.server.frozen)
            for name, state in states.items():
                self.client_states.put(ids[name], state)

    def run_round(self, on_reply: Callable[[], None]) -> dict[str, float]:
        if self._timed is None:
            return super().run_round(on_reply)
        self._timed.running = True
        logs = super().run_round(on_reply)
        self._timed.running = False
        return self._time() | logs

    def _time(self) -> dict[str, float]:
        return {"simulated_seconds": round(self._timed.now, 4)} if self._timed else {}

    def _work(self, call: Call, client_id: int, message: Message) -> float:
        """In training samples. A query counts as a forward pass over the client's, which is a third of the work."""
        server, site = self.server, self.sites[client_id]
        if call.exchange != TRAIN:
            return site.samples / 3 if QUERY in message else 0.0
        work = {unit: int(count) for unit, count in message.get(LOCAL_WORK, {}).items()}
        work = work or {"epochs": server.phase.local_epochs, "steps": server.phase.local_steps or 0}
        steps_an_epoch = math.ceil(len(site.train) / server.plan.accumulate_grad_batches)  # type: ignore[arg-type]
        epochs = work.get("steps", 0) / steps_an_epoch or work["epochs"]
        return epochs * site.samples * math.prod(each.relative_work(server, client_id) for each in server.callbacks)

    def fixed_options(self) -> dict[str, Any]:
        return super().fixed_options() | {"trainer.clock": asdict(self._clock) if self._clock else "not set"}

    def keep_ledgers(self, folder: Path) -> None:
        self._local.vault.open(folder, {str(i): samples for i, samples in self.server.samples.items()})

    def can_rewind(self) -> bool:
        return True

    def finish(self, weights: Tensors) -> None:
        plan, model = self.server.plan, self.server.model
        if (plan.summed or plan.policy) and not plan.private and isinstance(model, ClientModule):
            weights = weights | model.extras_at_site((i, self.client_states.get(i)) for i in self.server.samples)
        super().finish(weights)
        self.worker.resident.hold(weights)
        self.setup.weights, self.setup.finished = weights, True

    def take_notes(self) -> None:
        super().take_notes()
        self.setup.note_data(self.server.model)

    def export(self, weights: Tensors, folder: RunFolder) -> None:
        """What describes single samples has no noise, and a run's folder gets passed on."""
        privacy = find_privacy(self.server.callbacks)
        if privacy and not privacy.public_scores:
            super().export(weights, folder)
            return
        if self._data:
            if is_overridden("take_results", self._data, FederatedDataModule):
                states = ((self.sites[i].name, self.client_states.get(i)) for i in self.server.samples)
                self._data.take_results({name: state.get(RESULTS, {}) for name, state in states})
            self._data.export(self.server.model, folder.path)
        super().export(self.final_weights or weights, folder)
        if self._data:  # after the model, which a fault here must not cost
            folder.write_details(self._data.details(self.server.model, self._observe(weights)))

    def _observe(self, weights: Tensors) -> dict[str, Tensors]:
        """By site, what the model that was scored there makes of each test sample.

        It is for the report, and is read at the site, as only a simulation can. No callback's server half sees it.
        """
        model = self.server.model
        if not isinstance(model, ClientModule) or not is_overridden("observe", model, ClientModule):
            return {}
        call, encode = Call(TEST, self.server.round), self.rounds.transport.encode
        messages = ((i, encode(TEST, i, sent)) for i, sent in scoring_messages(self.rounds, self.sites, TEST, weights))
        return {self.sites[i].name: self.worker.observe(call, *self._local.jobs([(i, sent)])) for i, sent in messages}

    def summary(self) -> dict[str, Any]:
        remarks = dict(self._data.remarks() if self._data else {})
        if self.server.plan.private:
            remarks.pop("data", None)  # how it was read, with exact counts
        return {
            **self._time(),
            "device": self.server.device.type,
            "precision": self._precision,
            **self.worker.stacker.summary(),
            "remarks": remarks,
        }

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | ({"clock": self._timed.state_dict()} if self._timed else {})
        return state | self.worker.stacker.state_dict() | {"ledgers": self._local.vault.ledgers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.worker.stacker.adopt(state)
        self._local.vault.ledgers = state.get("ledgers", {})  # for a branch; the run's own folder has later ones
        if self._timed:
            require("clock" in state, "This run began without trainer.clock, so its time is unknown. Start a new run.")
            self._timed.load_state_dict(state["clock"])


def _find_sites(
    model: LightningModule, data: LightningDataModule | None, partitioner: Partitioner | None, plan: Plan
) -> list[Site]:
    source = data or model
    if isinstance(data, FederatedDataModule):
        require(partitioner is None, f"{type(data).__name__} has its own sites: remove trainer.partitioner.")
        sites = data.sites()
    elif plan.pooled:
        sites = [central_site(source)]
    else:
        require(
            partitioner,
            f"{type(source).__name__} does not say which client holds what. Set trainer.partitioner to "
            "fedcv.IID, fedcv.Dirichlet or fedcv.ByGroup.",
        )
        assert partitioner is not None
        batch_norm = any(isinstance(module, _BatchNorm | _LazyNormBase) for module in model.modules())
        sites = [*partitioner.clients(source, derive_seed(plan.seed, "partition"), batch_norm), central_site(source)]
    if plan.pooled:
        loader = loader_of(source, "train_dataloader")
        fingerprint = f"{derive_seed([site.fingerprint for site in sites]):x}"
        pool = Site("pool", loader, len(getattr(loader, "dataset", loader)), fingerprint=fingerprint)
        sites = [pool, *(replace(site, train=None) for site in sites)]
    return sites
