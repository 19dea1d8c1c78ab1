"""A federation whose sites all live in the processes of one run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.modules.batchnorm import _BatchNorm

from fedcv.engine.assembly import Assembly
from fedcv.engine.evaluation import scoring_messages
from fedcv.engine.federation import Federation
from fedcv.engine.message import TEST, Tensors
from fedcv.engine.partition import Partitioner, central_site, loader_of
from fedcv.engine.plan import Plan
from fedcv.engine.processes import Processes
from fedcv.engine.ranks import Ranks, compare_identities
from fedcv.engine.resident import Call
from fedcv.engine.run_folder import RunFolder
from fedcv.engine.seeds import derive_seed
from fedcv.engine.sites import FederatedDataModule, Site
from fedcv.engine.store import StateStore
from fedcv.engine.worker import Link, LocalSites
from fedcv.errors import require
from fedcv.module import ClientModule


class Simulation(Federation):
    kind = "simulated (fedcv fit)"

    def __init__(
        self,
        assembly: Assembly,
        fabric: Fabric,
        processes: Processes,
        partitioner: Partitioner | None,
        store: StateStore,
        connect: Callable[[LocalSites], Link],
    ) -> None:
        for holder in assembly.holders:
            with processes.first() as prepares:
                if prepares:
                    assembly.prepare(holder)
            assembly.set_up(holder)
        assembly.build()
        sites = assembly.checked(_find_sites(assembly.model, assembly.data, partitioner, assembly.plan))
        self._data = assembly.data if isinstance(assembly.data, FederatedDataModule) else None
        self.worker = assembly.worker(fabric, dict(enumerate(sites)))
        self._local, self.stack_size = LocalSites(self.worker, store), self.worker.stacker.size
        link = Ranks(self._local, processes) if processes.count > 1 else connect(self._local)
        super().__init__(assembly, sites, link, store, self._data.describe() if self._data else {})
        compare_identities(processes, self.identity)

    @contextmanager
    def fitting(self) -> Iterator[None]:
        self.worker.resident.model.on_fit_start()
        yield
        self.worker.resident.model.on_fit_end()

    def export(self, weights: Tensors, folder: RunFolder) -> None:
        if self._data:
            self._data.export(self.server.model, folder.path)
        super().export(weights, folder)
        if self._data:  # after the model, which a fault here must not cost
            folder.write_details(self._data.details(self.server.model, self._observe(weights)))

    def _observe(self, weights: Tensors) -> dict[str, Tensors]:
        """By site, what the model that was scored there makes of each test sample.

        It is for the report, and is read at the site, as only a simulation can. No callback's server half sees it.
        """
        model = self.server.model
        if not isinstance(model, ClientModule) or not is_overridden("observe", model, ClientModule):
            return {}
        call, messages = Call(TEST, self.server.round), scoring_messages(self.server, self.sites, TEST, weights)
        return {self.sites[i].name: self.worker.observe(call, *self._local.jobs([(i, sent)])) for i, sent in messages}

    def summary(self) -> dict[str, Any]:
        return {
            "stack_clients": self.stack_size,
            "unstacked": self.worker.stacker.refusals,
            "remarks": self._data.remarks() if self._data else {},
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"unstacked": self.worker.stacker.refusals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.worker.stacker.refusals = state["unstacked"]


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
        batch_norm = any(isinstance(module, _BatchNorm) for module in model.modules())
        sites = [*partitioner.clients(source, derive_seed(plan.seed, "partition"), batch_norm), central_site(source)]
    if plan.pooled:
        loader = loader_of(source, "train_dataloader")
        fingerprint = f"{derive_seed([site.fingerprint for site in sites]):x}"
        pool = Site("pool", loader, len(getattr(loader, "dataset", loader)), fingerprint=fingerprint)
        sites = [pool, *(replace(site, train=None) for site in sites)]
    return sites
