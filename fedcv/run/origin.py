"""The stored model that a run starts from, and what the run takes over from it."""

import hashlib
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from fedcv.engine.message import Message, Tensors
from fedcv.engine.weights import load_tensors, model_tensors
from fedcv.errors import FedCVError, listing, require
from fedcv.module import ClientModule
from fedcv.storage.client_states import OWN
from fedcv.storage.files import require_format
from fedcv.storage.finished import FinishedRun, find_model
from fedcv.storage.model_file import load_model_file, plain
from fedcv.storage.names import stored_name
from fedcv.storage.run_folder import RunFolder
from fedcv.storage.tensors import load_tree, save_tree

FORMAT_VERSION = 1


@dataclass
class Origin:
    """A new run keeps a copy, so that it resumes whatever becomes of the model that it started from.

    Attributes:
        about: What the model's file says of it.
        own: By a simulated client's name, the tensors that it kept to itself.
        at_sites: Where real sites have theirs: the ``run``'s name, and by client's name its id and state's version.
        sha256: That of the model's file.
    """

    path: str
    tensors: Tensors
    about: dict[str, Any]
    own: dict[str, Tensors] = field(default_factory=dict)
    at_sites: dict[str, Any] = field(default_factory=dict)
    sha256: str = ""

    def save(self, folder: RunFolder) -> None:
        save_tree(folder.origin, {"format_version": FORMAT_VERSION, **vars(self)})

    def for_others(self) -> dict[str, Any]:
        """What other processes and real sites make theirs from."""
        return vars(self) | {"path": "the stored model", "own": {}}

    def apply(self, model: LightningModule) -> None:
        """Give a built module these weights, or say why they do not fit it."""
        try:
            then, now = self.about["model"], stored_name(type(model))
            require(then.rpartition(".")[2] == now.rpartition(".")[2], f"it holds a {then}, and the model is a {now}")
            given = self.tensors
            if isinstance(model, ClientModule):
                for name in model.architecture():
                    then = self.about["hyper_parameters"].get(name, now := plain(model.hparams[name]))
                    require(then == now, f"model.{name} was {then}, and is {now}")
                model.check_origin(self.about["data"])
                given = model.inherit(given, self.about["data"])
            own = model_tensors(model)
            absent = [name for name in own if name not in given]
            require(not absent, f"it has no {listing(absent, 5)}")
            for name, tensor in own.items():
                had, has = list(given[name].shape), list(tensor.shape)
                require(had == has, f"{name} had the shape {had}, and has {has}")
            extra = [name for name in given if name not in own and not isinstance(model, ClientModule)]
            require(not extra, f"it has {listing(extra, 5)}, which the model lacks")
        except FedCVError as error:
            raise FedCVError(f"trainer.init_from: {self.path} does not fit this run: {error}.") from None
        load_tensors(model, given)


def find_origin(init_from: Path | None, checkpoint: Path | None) -> Origin | None:
    """That of the run which is resumed, or else the stored model."""
    if checkpoint is None:
        return None if init_from is None else _read(init_from)
    if (copy := RunFolder(checkpoint.absolute().parents[1]).origin).exists():
        stored = load_tree(copy)
        require_format(copy, stored.pop("format_version"), FORMAT_VERSION)
        return Origin(**stored)
    require(
        init_from is None,
        f"trainer.init_from starts a new run, and ckpt_path continues {checkpoint}, which has no record of a model "
        "that it started from. Give one of the two.",
    )
    return None


def refuse_overlap(init_from: Path | None, run_dir: Path | None) -> None:
    if init_from is not None and run_dir is not None:
        held, new = init_from.resolve(), run_dir.resolve()
        require(
            not (new == held.parent if held.is_file() else new.is_relative_to(held)),
            f"The run would be written to {run_dir}, where trainer.init_from is. Choose another --trainer.run_dir.",
        )


def first_states(
    model: LightningModule, names: list[str], own: dict[str, Tensors], origin: Origin, frozen: Set[str]
) -> dict[str, Message]:
    """By name, the state that clients start with: what they kept in the earlier run.

    If a camera had other clients then, each new one starts from their mean. What the stored model lacks, such as
    adapters that have been merged into it, is left out.
    """
    states, known = {}, (model_tensors(model).keys() - frozen) & origin.tensors.keys()
    for name in names:
        kin = [own[name]] if name in own else [held for other, held in own.items() if camera(other) == camera(name)]
        if not kin:
            continue
        common = [key for key in kin[0] if key in known and all(key in held for held in kin)]
        kept = {key: torch.stack([held[key] for held in kin]).double().mean(0).to(kin[0][key].dtype) for key in common}
        kept = model.inherit(kept, origin.about["data"]) if isinstance(model, ClientModule) else kept
        if kept := {key: tensor for key, tensor in kept.items() if key in common}:
            states[name] = {OWN: kept}
    return states


def camera(client: str) -> str:
    """What the names of one camera's clients have in common. Any other client's name stands for itself."""
    return client.partition(", client ")[0]


def _read(path: Path) -> Origin:
    try:
        tensors, about = load_model_file(file := find_model(path))
    except FedCVError as error:
        raise FedCVError(f"trainer.init_from: {error}") from None
    run = FinishedRun.of(path) if path != file else None
    with file.open("rb") as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    return Origin(str(path), tensors, about, run.local_tensors() if run else {}, run.at_sites() if run else {}, sha256)
