"""A module and its data, checked and taken through Lightning's set-up hooks."""

import copy
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from fedcv.data.loaders import with_a_batch
from fedcv.data.policy import SitePolicy
from fedcv.data.sites import FederatedDataModule, Site
from fedcv.engine.callback import Callback, having
from fedcv.engine.client.lightning_api import TrainerStandIn, check_layers, check_supported
from fedcv.engine.message import Tensors
from fedcv.engine.plan import Plan
from fedcv.engine.processes.worker import Worker
from fedcv.engine.roles import find_summation, needs_cpu
from fedcv.engine.seeds import RandomState, reseed
from fedcv.engine.weights import load_tensors, model_tensors
from fedcv.errors import listing, require, suggestion
from fedcv.module import ClientModule
from fedcv.privacy import find_privacy
from fedcv.privacy.policy import check_sizes, protect
from fedcv.run.modules import copy_of, lazy_tensors, materialise, parts_of, without_logs
from fedcv.run.origin import Origin

Holder = LightningDataModule | LightningModule


class Setup:
    """Every step is seeded by its name, so a simulation, a server and a site all build the same model.

    Args:
        fits: Whether it is for training, and not for scoring alone.
        origin: The stored model that the run starts from.

    Attributes:
        weights: What the module is left with if clients have used it. By default its own first weights.
        finished: Whether the run has reached its end.
        notes: What is stored with the final model, besides its weights.
        listed: The callbacks of the run's config. ``callbacks`` also has those that a policy adds.
    """

    def __init__(
        self,
        model: LightningModule,
        data: LightningDataModule | None,
        callbacks: list[Callback],
        plan: Plan,
        fits: bool = True,
        origin: Origin | None = None,
    ) -> None:
        if origin is not None:
            plan = replace(plan, inherits=True)
            if isinstance(data, FederatedDataModule):
                data.inherit(origin.about["data"])
        if isinstance(data, FederatedDataModule):
            data.policy, data.private = plan.policy or SitePolicy(), find_privacy(callbacks) is not None
        check_supported(model, data, plan.trains)
        _check_loss_weights(model, callbacks)
        self.model, self.data, self.callbacks, self.plan = model, data, callbacks, plan
        self.listed = callbacks
        if plan.policy is not None:
            self.enforce(plan.policy)
        self.holders: list[Holder] = [model] if data is None else [data, model]
        trainer = TrainerStandIn(model, data, plan)
        for holder in self.holders:
            holder.trainer = trainer  # type: ignore[assignment]
        self._stages = ["fit", "test"] if is_overridden("test_step", model) else ["fit"]
        self._set_up: list[Holder] = []
        self._fits, self.finished = fits, False
        self._worker: Worker | None = None
        self._adapted_by: list[Callback] = []
        self.weights: Tensors | None = None
        self.origin, self.notes = origin, dict[str, Any]()

    def enforce(self, policy: SitePolicy) -> None:
        """Put the run under a policy, in place of any other."""
        self.callbacks = protect(self.listed, policy)
        self.plan = replace(self.plan, policy=policy, summed=find_summation(self.callbacks) is not None)
        if isinstance(self.data, FederatedDataModule):
            self.data.policy = policy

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
        check_layers(self.model)
        self.model.cpu()
        if isinstance(self.model, ClientModule) and not self.model.training:  # as load_model gives it
            self.model.train()

    def materialise(self, sites: list[Site]) -> None:
        """Give lazy layers their shapes, from the first client's first batch."""
        require(
            not (self.plan.private and lazy_tensors(self.model)),
            "A private run cannot have lazy layers, whose shapes would come from a pass over a batch without noise. "
            "Give those layers their sizes.",
        )
        if lazy_tensors(self.model) and (loader := next((s.train for s in sites if s.train is not None), None)):
            with self._seeded("lazy layers"):
                materialise(self.model, self.data, next(iter(loader)))

    def start(self, fabric: Fabric) -> None:
        """Move the module to its device, and call ``on_fit_start``, which may still set its first weights."""
        self.model.to(fabric.device)
        if self._fits and is_overridden("on_fit_start", self.model):
            with self._seeded("fit"), without_logs(self.model):
                self.model.on_fit_start()
            check_layers(self.model)
        self.inherit()

    def inherit(self) -> None:
        if self.origin is not None:
            self.origin.apply(self.model)

    def adapt(self) -> None:
        """Let the callbacks change the module, which has its first weights."""
        for callback in having("adapt_model", self.callbacks):
            with self._seeded(f"adapt {type(callback).__name__}"):
                callback.adapt_model(self.model)
            self._adapted_by.append(callback)
            check_layers(self.model)

    def restore(self) -> None:
        while self._adapted_by:
            self._adapted_by.pop().restore_model(self.model)

    def as_stored(self, model: LightningModule, weights: Tensors) -> Tensors:
        """The weights of an adapted module, as those of one that its class builds."""
        if not self._adapted_by:
            return weights
        extras = weights.keys() - model_tensors(model := copy_of(model)).keys()
        load_tensors(model, weights)
        for callback in reversed(self._adapted_by):
            callback.restore_model(model)
        return model_tensors(model) | {name: weights[name] for name in sorted(extras)}

    @property
    def inherits_own(self) -> bool:
        """Whether clients start from their own layers. In a private run they do not, as its noise is not for those."""
        return not find_privacy(self.callbacks)

    def note_data(self, model: LightningModule) -> None:
        """Add what the data says of the final model to ``notes``. None of it has noise, so not in a private run."""
        if isinstance(self.data, FederatedDataModule) and not find_privacy(self.callbacks):
            self.notes |= self.data.run_notes(model)

    def server_module(self, fabric: Fabric) -> LightningModule:
        """A copy for the global weights. It stays on the device if its FP64 totals and all callbacks can work there."""
        on_cpu = fabric.device.type == "mps" or any(map(needs_cpu, self.callbacks))
        model = copy_of(self.model).to("cpu" if on_cpu else fabric.device)
        model.trainer = TrainerStandIn(model, self.data, self.plan)  # type: ignore[assignment]
        return model

    def checked(self, sites: list[Site]) -> list[Site]:
        """The sites, without the batches that the module has no step for."""
        sites = [replace(site, train=with_a_batch(site.train)) for site in sites]
        for site in sites:
            require(
                site.train is None or (isinstance(site.train, Sized) and len(site.train) and site.samples > 0),
                f"{site.name} has no training batch ({site.samples} samples). Use fewer clients.",
            )
        check_sizes(sites, self.plan)
        if not is_overridden("validation_step", self.model):
            sites = [replace(site, validate=None) for site in sites]
        if not is_overridden("test_step", self.model):
            sites = [replace(site, test=None) for site in sites]
        return sites

    def worker(self, fabric: Fabric, sites: Mapping[int, Site]) -> Worker:
        """It gets the module itself, and its own copy of the callbacks."""
        callbacks = copy.deepcopy(self.callbacks, parts_of(self.model))
        self._worker = Worker(fabric, self.model, self.data, sites, callbacks, self.plan)
        return self._worker

    def end_work(self) -> None:
        """Take the module back from the worker."""
        if (worker := self._worker) is not None:
            self._worker = None
            worker.stacker.release()
            worker.resident.release(self.weights, self._fits and self.finished)

    def close(self) -> None:
        self.end_work()
        self.restore()
        if self.finished and self._fits and isinstance(self.model, ClientModule):
            self.model.run_notes = self.notes
        for holder in self._set_up:
            for stage in self._stages:
                holder.teardown(stage)
        for holder in self.holders:
            holder.trainer = None

    @contextmanager
    def _seeded(self, name: str) -> Iterator[None]:
        """What follows draws the numbers that it would have drawn without this."""
        before = RandomState(self.model.device)
        reseed(self.plan.seed, name, device=self.model.device)
        yield
        before.restore()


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
