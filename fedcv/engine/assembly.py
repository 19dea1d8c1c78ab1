"""A module and its data, checked and taken through Lightning's set-up hooks."""

import copy
from collections.abc import Mapping, Sized
from dataclasses import replace

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from fedcv.engine.callback import Callback
from fedcv.engine.lightning_api import LocalTrainer, check_supported
from fedcv.engine.plan import Plan
from fedcv.engine.seeds import reseed
from fedcv.engine.sites import Site
from fedcv.engine.worker import Worker
from fedcv.errors import listing, require, suggestion
from fedcv.module import ClientModule

Holder = LightningDataModule | LightningModule


class Assembly:
    """Every step is seeded by its name, so a simulation, a server and a site all build the same model."""

    def __init__(
        self, model: LightningModule, data: LightningDataModule | None, callbacks: list[Callback], plan: Plan
    ) -> None:
        check_supported(model, data)
        _check_loss_weights(model, callbacks)
        self.model, self.data, self.callbacks, self.plan = model, data, callbacks, plan
        self.holders: list[Holder] = [model] if data is None else [data, model]
        trainer = LocalTrainer(model, data, plan)
        for holder in self.holders:
            holder.trainer = trainer  # type: ignore[assignment]
        self._stages = ["fit", "test"] if is_overridden("test_step", model) else ["fit"]
        self._set_up: list[Holder] = []

    def prepare(self, holder: Holder) -> None:
        reseed(self.plan.seed, "prepare")
        holder.prepare_data()

    def set_up(self, holder: Holder) -> None:
        self._set_up.append(holder)
        for stage in self._stages:
            reseed(self.plan.seed, "setup", stage)
            holder.setup(stage)

    def build(self) -> None:
        reseed(self.plan.seed, "model")
        self.model.configure_model()
        _check_needs(self.model, self.callbacks)
        self.model.cpu()
        if not self.model.training:
            self.model.train()

    def checked(self, sites: list[Site]) -> list[Site]:
        """The sites, without the batches that the module has no step for."""
        for site in sites:
            require(
                site.train is None or (isinstance(site.train, Sized) and len(site.train) and site.samples > 0),
                f"{site.name} has no training batch ({site.samples} samples). Use fewer clients, or, if its loader "
                "drops the last batch, smaller batches.",
            )
        if not is_overridden("validation_step", self.model):
            sites = [replace(site, validate=None) for site in sites]
        if not is_overridden("test_step", self.model):
            sites = [replace(site, test=None) for site in sites]
        return sites

    def worker(self, fabric: Fabric, sites: Mapping[int, Site]) -> Worker:
        """It gets its own copy of the model and of the callbacks."""
        return Worker(fabric, copy.deepcopy(self.model), self.data, sites, copy.deepcopy(self.callbacks), self.plan)

    def close(self) -> None:
        for holder in self._set_up:
            for stage in self._stages:
                holder.teardown(stage)
        for holder in self.holders:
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
