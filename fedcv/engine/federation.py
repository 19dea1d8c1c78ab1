"""Assembling a server and its sites from a module, a data module and callbacks."""

import copy
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.modules.batchnorm import _BatchNorm

from fedcv.engine.callback import Callback
from fedcv.engine.evaluation import evaluate, scoring_messages
from fedcv.engine.lightning_api import LocalTrainer, check_supported
from fedcv.engine.message import TEST, VALIDATE, Tensors
from fedcv.engine.partition import Partitioner, central_site, loader_of
from fedcv.engine.plan import Plan
from fedcv.engine.processes import Processes
from fedcv.engine.ranks import Ranks, compare_identities
from fedcv.engine.resident import Call
from fedcv.engine.seeds import derive_seed, reseed
from fedcv.engine.server import Server
from fedcv.engine.sites import FederatedDataModule, Site
from fedcv.engine.store import StateStore
from fedcv.engine.worker import Link, Worker
from fedcv.errors import listing, require, suggestion
from fedcv.module import ClientModule


class Federation:
    """A server, and a worker for all sites. The worker gets its own copy of the model and of the callbacks."""

    def __init__(
        self,
        fabric: Fabric,
        processes: Processes,
        model: LightningModule,
        data: LightningDataModule | None,
        partitioner: Partitioner | None,
        callbacks: list[Callback],
        plan: Plan,
        store: StateStore,
        connect: Callable[[Worker], Link],
    ) -> None:
        check_supported(model, data)
        _check_loss_weights(model, callbacks)
        self.model, self.data, self.store = model, data, store
        model.trainer = LocalTrainer(model, data, plan)  # type: ignore[assignment]
        if data is not None:
            data.trainer = model.trainer
        self.stages = ["fit", "test"] if is_overridden("test_step", model) else ["fit"]
        for holder in self._holders:
            reseed(plan.seed, "prepare")
            with processes.first() as prepares:
                if prepares:
                    holder.prepare_data()
            for stage in self.stages:
                reseed(plan.seed, "setup", stage)
                holder.setup(stage)
        reseed(plan.seed, "model")
        model.configure_model()
        _check_needs(model, callbacks)
        model.cpu()
        if not model.training:
            model.train()
        self.sites = _find_sites(model, data, partitioner, plan)

        self.resident = copy.deepcopy(model)
        self.worker = Worker(fabric, self.resident, data, self.sites, copy.deepcopy(callbacks), plan, store)
        clients = {site_id: site.name for site_id, site in enumerate(self.sites) if site.train is not None}
        self.link = Ranks(self.worker, processes) if processes.count > 1 else connect(self.worker)
        self.server = Server(model, callbacks, plan, self.link, clients)
        self.description = data.describe() if isinstance(data, FederatedDataModule) else {}
        self.identity: dict[str, Any] = {
            "seed": plan.seed,
            "callbacks": [type(callback).__name__ for callback in callbacks],
            "clients": {self.sites[i].name: f"{self.sites[i].samples} samples" for i in clients},
            "data settings": self.description,
            "training data": {self.sites[i].name: self.sites[i].fingerprint for i in clients},
            "model tensors": {name: list(tensor.shape) for name, tensor in self.server.weights.items()},
            "wire type": str(plan.wire),
        }
        """What a checkpoint must have in common with this federation."""
        compare_identities(processes, self.identity)

    @property
    def _holders(self) -> list[LightningDataModule | LightningModule]:
        return [self.model] if self.data is None else [self.data, self.model]

    def score(self) -> tuple[Tensors, dict[str, float]]:
        """The global model, and the test and validation scores."""
        weights = self.server.global_model()
        scores = [evaluate(self.server, self.sites, exchange, weights) for exchange in (TEST, VALIDATE)]
        return weights, scores[0] | scores[1]

    def observe(self, weights: Tensors) -> dict[str, Tensors]:
        """By site, what the model that was scored there makes of each test sample.

        It is for the report, and is read at the site, as only a simulation can. No callback's server half sees it.
        """
        if not isinstance(self.model, ClientModule) or not is_overridden("observe", self.model, ClientModule):
            return {}
        call, messages = Call(TEST, self.server.round), scoring_messages(self.server, self.sites, TEST, weights)
        return {self.sites[i].name: self.worker.observe(call, *self.worker.jobs([(i, sent)])) for i, sent in messages}

    def close(self) -> None:
        for holder in self._holders:
            for stage in self.stages:
                holder.teardown(stage)
        for holder in self._holders:
            holder.trainer = None


def _check_needs(model: LightningModule, callbacks: list[Callback]) -> None:
    provided = {name for callback in callbacks for name in callback.provides}
    for owner in (model, *callbacks):
        if not isinstance(owner, ClientModule | Callback):
            continue
        missing = [name for name in owner.needs if name not in provided]
        require(
            not missing,
            f"{type(owner).__name__} needs {listing(missing)}, which none of trainer.callbacks provides. "
            "Add a method overlay for this task, or the callback from docs/methods.md.",
        )


def _check_loss_weights(model: LightningModule, callbacks: list[Callback]) -> None:
    if not hasattr(model, "terms"):
        return
    known = [term for owner in (model, *callbacks) for term in getattr(owner, "terms", ())]
    for name in getattr(model, "loss_weights", {}):
        require(
            name in known,
            f"model.loss_weights: neither the model nor a callback has a term {name}.{suggestion(name, known)} "
            f"This run's terms are {listing(known)}.",
        )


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

    require(any(site.train is not None for site in sites), "No site has training data.")
    for site in sites:
        require(
            site.train is None or (isinstance(site.train, Sized) and len(site.train) and site.samples > 0),
            f"{site.name} has no training batch ({site.samples} samples). Use fewer clients, or, if its loader "
            "drops the last batch, smaller batches.",
        )
    if not is_overridden("validation_step", model):
        sites = [replace(site, validate=None) for site in sites]
    if not is_overridden("test_step", model):
        sites = [replace(site, test=None) for site in sites]
    return sites
