"""The one module that a process trains, with a client's weights swapped in before its turn and out after it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor
from torchmetrics import Metric

from fedcv.data.sites import Site
from fedcv.engine.callback import Callback
from fedcv.engine.client.frozen import address, fills_its_memory, laid_out_as, shared
from fedcv.engine.client.interface import Client
from fedcv.engine.client.lightning_api import TrainerStandIn, batch_mover
from fedcv.engine.client.snapshot import Snapshot
from fedcv.engine.client.state import Draft
from fedcv.engine.message import (
    Tensors,
    unpack_mask,
)
from fedcv.engine.plan import Plan
from fedcv.engine.query import QUERY
from fedcv.engine.scores import Recorder
from fedcv.engine.weights import load_tensors, model_tensors
from fedcv.errors import listing, refuse
from fedcv.storage.client_states import OWN

# Which parameters need a gradient, if the client has changed that.
TRAINABLE = "_trainable"


class Resident:
    """Holds the module and the callbacks' client halves. It shares neither with the server.

    The module is the user's own object, so its closures, hooks and compiled code all reach the weights that train.

    Attributes:
        initial: The tensors that the module began with, and the server's frozen ones, whose names are ``frozen``.
    """

    def __init__(
        self,
        model: LightningModule,
        data: LightningDataModule | None,
        sites: Mapping[int, Site],
        callbacks: list[Callback],
        plan: Plan,
    ) -> None:
        self.model, self.sites, self.callbacks, self.plan = model, sites, callbacks, plan
        self._pristine = Snapshot([("", model)], with_code=False)
        self._given_trainable = [parameter.requires_grad for parameter in model.parameters()]
        self.parameters: Tensors = dict(model.named_parameters())
        tensors = model_tensors(model)
        self._uncopied = {name for name, own in self.parameters.items() if not own.requires_grad}  # until set_frozen
        self.initial = {n: t.detach() if n in self._uncopied else t.detach().clone() for n, t in tensors.items()}
        self.to_device, self.recorder = batch_mover(model, data), Recorder(model)
        self.trainer = TrainerStandIn(model, data, plan)
        log = self.recorder.log if model._compiler_ctx is None else torch.compiler.disable(self.recorder.log)
        vars(model).update(_trainer=self.trainer, log=log, optimizers=lambda *_, **__: self.trainer.optimizers[0])
        self._modes = [(module, module.training) for module in model.modules()]
        # By owner and key, because a module may replace a buffer instead of writing into it.
        self._buffer_places = [(m._buffers, key, buffer) for m, _ in self._modes for key, buffer in m._buffers.items()]
        self._buffers: dict[str, tuple[Any, str]] = {
            name: (model.get_submodule(name.rpartition(".")[0])._buffers, name.rpartition(".")[2])
            for name in tensors
            if name not in self.parameters
        }
        self._memory = {name: (tensor, tensor.data) for name, tensor in tensors.items()}
        swapped = set(map(id, tensors.values()))
        self._transient = [
            (module._buffers, key, None if buffer is None else buffer.clone())
            for module, _ in self._modes
            for key, buffer in module._buffers.items()
            if id(buffer) not in swapped and not isinstance(module, Metric)
        ]
        for callback in callbacks:
            callback.setup(model)
        self._trainable, self._layout = self.trainable(), self._present_layout()
        self.frozen: set[str] = set()
        self._shareable: set[str] = set()
        self._untouched: list[object] | None = None

    def tensors(self) -> Tensors:
        return self.parameters | {name: owner[key] for name, (owner, key) in self._buffers.items()}

    def set_frozen(self, tensors: Mapping[str, Tensor]) -> None:
        """Before the first turn: take the frozen tensors, which no message will hold, and which nobody may write to.

        The module gives up its own memory for theirs, unless it keeps a view of that.
        """
        self.frozen = set(tensors)
        self.initial |= {name: self.initial[name].clone() for name in self._uncopied - self.frozen}
        self.initial |= {name: laid_out_as(self.initial[name], tensor) for name, tensor in tensors.items()}
        viewed = {address(tensor) for tensor in self._pristine.tensors if tensor.layout == torch.strided}
        own = {name: self.parameters[name] for name in tensors}
        self._shareable = {n for n, t in own.items() if fills_its_memory(t) and address(t) not in viewed}
        self.share(self.initial)

    def share(self, weights: Mapping[str, Tensor]) -> set[str]:
        """Load those of the weights that are frozen tensors, without a copy, and return their names."""
        names = {name for name in self._shareable if weights[name] is self.initial[name]}
        for name in names - self.intact(names):
            own = self.parameters[name]
            own.data = shared(self.initial[name])
            self._memory[name] = own, own.data
        return names

    def intact(self, names: Iterable[str]) -> set[str]:
        """Of these frozen tensors, those that the module still shares, and so cannot have changed."""
        return {name for name in names if address(self.parameters[name]) == address(self.initial[name])}

    def load(self, client: Client) -> None:
        """Leave nothing of the client before in the model. Hundreds of queries in a row seldom leave anything."""
        untouched = QUERY in client.received and not (
            client.global_weights.keys() - client.frozen or OWN in client.state
        )
        if not (untouched and self._untouched == self._marks()):
            self.hold(client.start_weights)
            self._untouched = self._marks() if untouched else None
        self.set_trainable(self.trainable_for(client))
        self.recorder.clear(client.site.samples or 1)

    @torch.no_grad()
    def hold(self, weights: Mapping[str, Tensor]) -> None:
        self.reset()
        loaded = self.share(weights)
        if tensors := {name: tensor for name, tensor in self.tensors().items() if name not in loaded}:
            torch._foreach_copy_(list(tensors.values()), [weights[name] for name in tensors])

    def reset(self) -> None:
        """Restore what no client keeps: the modes, the tensors' own memory, and the buffers that do not travel."""
        self._untouched = None
        for owner, key, buffer in self._buffer_places:
            owner[key] = buffer if buffer is None or not buffer.requires_grad else buffer.detach_()
        for tensor, data in self._memory.values():
            if not tensor.is_set_to(data):
                tensor.data = data
        for owner, key, buffer in self._transient:
            owner[key] = None if buffer is None else buffer.clone()
        self.reset_modes()

    def reset_modes(self) -> None:
        for module, training in self._modes:
            if module.training != training:
                module.training = training

    def trainable(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters.values()]

    def trainable_for(self, client: Client) -> list[bool]:
        """A layer that a client has frozen or unfrozen stays so in its later rounds, and only in its own."""
        assert isinstance(client.state, Draft)
        if TRAINABLE not in client.state.stored:
            return self._trainable
        chosen = set(unpack_mask(self.parameters, client.state.stored[TRAINABLE]["mask"]))
        return [name in chosen for name in self.parameters]

    def set_trainable(self, flags: Iterable[bool]) -> None:
        for parameter, flag in zip(self.parameters.values(), flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad = flag

    def check_layout(self) -> None:
        """Refuse a module whose tensors are no longer those that the server knows."""
        if self._present_layout() != self._layout:
            now, then = model_tensors(self.model), self.initial
            changed = [name for name in {**then, **now} if name not in now or name not in then]
            changed += [name for name in then if name in now and now[name].shape != then[name].shape]
            changed += [name for name, own in self.parameters.items() if now.get(name, own) is not own]
            if changed:
                advice = "create it, at its full size, in __init__ or configure_model"
                refuse(f"Adding, replacing or resizing {listing(dict.fromkeys(changed))} during training", advice)
        for name, buffer in self.model.named_buffers() if self._transient else ():
            if buffer.layout != torch.strided and buffer._version:
                refuse(f"Changing the sparse buffer {name}", "a sparse buffer does not travel; make it dense")

    def release(self, weights: Mapping[str, Tensor] | None, fitted: bool) -> None:
        """Give the module back, on the CPU, with these weights or else its first, and with nothing of a client's."""
        model, ends = self.model, fitted and type(self.model).on_fit_end is not LightningModule.on_fit_end
        self.reset()
        for parameter in self.parameters.values():
            parameter.grad = None
        if not ends:  # on_fit_end may read what the steps have gathered
            self._pristine.restore()
            self.set_trainable(self._given_trainable)
        load_tensors(model, self.initial if weights is None else weights)
        try:
            if ends:
                model.on_fit_end()
        finally:
            for name in ("log", "optimizers"):
                vars(model).pop(name, None)
            model.cpu()

    def _marks(self) -> list[object]:
        """They change when a tensor is written to or replaced, or a layer changes its mode."""
        tensors = [*self.parameters.values(), *(owner[key] for owner, key, _ in self._buffer_places)]
        written = [tensor is None or (id(tensor), tensor._version) for tensor in tensors]
        return [*written, *(module.training for module, _ in self._modes)]

    def _present_layout(self) -> list[object]:
        return [
            (
                len(module._modules),
                *map(id, module._parameters.values()),
                *(b is None or b.shape for b in module._buffers.values()),
            )
            for module, _ in self._modes
        ]
