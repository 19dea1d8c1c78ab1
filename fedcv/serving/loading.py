"""Opening the model that a run exported, and saving it again."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fedcv.engine.weights import load_tensors, model_tensors
from fedcv.errors import FedCVError, listing, require
from fedcv.module import ClientModule
from fedcv.storage.finished import FinishedRun, find_model
from fedcv.storage.model_file import ONLY_CLIENTS, load_model_file, save_model_file
from fedcv.storage.names import with_current_paths
from fedcv.system.console import say

_OUR_PACKAGES = ("fedcv", "fedclust")


def load_model(
    path: str | os.PathLike, cls: type[ClientModule] | None = None, client: str | int | None = None
) -> ClientModule:
    """The global model of a finished run, or one client's, on the CPU and in eval mode.

    Its ``description`` has what it knows of the data, such as class names and encoder settings.

    Args:
        path: The run folder, or its model.safetensors.
        cls: The model's class, if it is your own. A file is never trusted to name code outside fedcv.
        client: A client's name, as in the summary's ``by_client``, or its id. The model then has that client's own
            layers or personal model, which are read from the run's folder.
    """
    path = find_model(Path(path).expanduser())
    tensors, about = load_model_file(path)
    model = (cls or _our_class(about["model"], path))(**about["hyper_parameters"])
    model.build_once(about["data"])
    own = model_tensors(model)
    for name, tensor in own.items():
        require(name in tensors and tensors[name].shape == tensor.shape, f"{path} does not fit its model, at {name}.")
    model.run_notes = about.get("notes", {})
    if client is None:
        tensors |= _put_together(FinishedRun.of(path), model) if model.run_notes.pop(ONLY_CLIENTS, False) else {}
    else:
        model.client = (run := FinishedRun.of(path)).find_client(client)
        tensors |= (personal := run.own_tensors(model.client))
        model.run_notes.pop(ONLY_CLIENTS, None)
        if personal:  # it has not been through the noise
            model.run_notes.pop("privacy", None)
        say(f"The model is that of {model.client}{'' if personal else ', which is the global one'}.")
    load_tensors(model, tensors)
    return model.eval()


def save_model(model: ClientModule, path: str | os.PathLike) -> None:
    """Write a trained model, such as one that has been calibrated, for ``load_model`` and ``fedcv predict``."""
    weights = model_tensors(model) | model.extras()
    save_model_file(Path(path).expanduser(), model, weights, model.description, model.run_notes)


@contextmanager
def as_scored(model: ClientModule, run: FinishedRun | None, client: str | None) -> Iterator[bool]:
    """Inside, the model is what a site of its run scored: rounded as it travelled, with a client's own layers,
    and in the run's precision.

    It yields whether the client has any. Without a run, the model stays as it is.
    """
    own = run.own_tensors(client) if run and client else {}
    tensors, wire = model_tensors(model), run.wire if run else torch.float32
    wanted = {
        name: parameter.detach().to(wire) for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    before = {name: tensors[name].data for name in wanted | own}
    try:
        for name, value in (wanted | own).items():
            tensors[name].data = value.to(before[name])
        mixed = run is not None and run.summary.get("precision") == "bf16-mixed"
        with torch.autocast(model.device.type, torch.bfloat16, enabled=mixed, cache_enabled=False):
            yield bool(own)
    finally:
        for name, value in before.items():
            tensors[name].data = value


def _put_together(run: FinishedRun, model: ClientModule) -> dict[str, torch.Tensor]:
    """Where no weights were shared, the clients' own make a model only if each has another part of it."""
    path = run.folder.path
    require(
        run.clients and not run.keeps_at_sites,
        f"The run in {path} shared no weights, so its model cannot answer for new data. That takes the clients' own, "
        "which are in a simulation's checkpoint, or in a real site's folder.",
    )
    found: dict[str, torch.Tensor] = {}
    for own in map(run.own_tensors, run.clients):
        require(
            not found.keys() & own.keys() & dict(model.named_parameters()).keys(),
            f"The clients of {path} trained alone, so there is no global model. Give a client: "
            f"{listing(map(repr, run.clients))}.",
        )
        found |= own
    return found


def _our_class(name: str, path: Path) -> type[ClientModule]:
    module, _, attribute = with_current_paths(name).rpartition(".")
    if module.partition(".")[0] in _OUR_PACKAGES and "._" not in module:
        found = getattr(importlib.import_module(module), attribute, None)
        if isinstance(found, type) and issubclass(found, ClientModule):
            return found
    raise FedCVError(f"{path} holds a {name}, which is not fedcv's. Open it with fedcv.load_model(path, {attribute}).")
