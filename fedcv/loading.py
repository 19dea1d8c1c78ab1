"""Opening the model that a run exported, and saving it again."""

import importlib
import os
from pathlib import Path

from fedcv.engine.weights import load_tensors, model_tensors
from fedcv.errors import FedCVError, require
from fedcv.module import ClientModule
from fedcv.storage.model_file import load_model_file, save_model_file
from fedcv.storage.run_folder import RunFolder

_OUR_PACKAGES = ("fedcv", "fedclust")


def load_model(path: str | os.PathLike, cls: type[ClientModule] | None = None) -> ClientModule:
    """The global model of a finished run, on the CPU and in eval mode.

    Its ``description`` has what it knows of the data, such as class names and encoder settings.

    Args:
        path: The run folder, or its model.safetensors.
        cls: The model's class, if it is your own. A file is never trusted to name code outside fedcv.
    """
    path = Path(path).expanduser()
    if path.is_dir() or path.name == RunFolder(path).config.name:
        folder = RunFolder(path if path.is_dir() else path.parent)
        require(folder.model.exists(), f"{folder.path} holds no finished run: it has no {folder.model.name}.")
        path = folder.model
    tensors, about = load_model_file(path)
    model = (cls or _our_class(about["model"], path))(**about["hyper_parameters"])
    model.build_once(about["data"])
    own = model_tensors(model)
    for name, tensor in own.items():
        require(name in tensors and tensors[name].shape == tensor.shape, f"{path} does not fit its model, at {name}.")
    load_tensors(model, tensors)
    return model.eval()


def save_model(model: ClientModule, path: str | os.PathLike) -> None:
    """Write a trained model, such as one that has been calibrated, for ``load_model`` and ``fedcv predict``."""
    save_model_file(Path(path).expanduser(), model, model_tensors(model) | model.extras(), model.description)


def _our_class(name: str, path: Path) -> type[ClientModule]:
    module, _, attribute = name.rpartition(".")
    if module.partition(".")[0] in _OUR_PACKAGES and "._" not in module:
        found = getattr(importlib.import_module(module), attribute, None)
        if isinstance(found, type) and issubclass(found, ClientModule):
            return found
    raise FedCVError(f"{path} holds a {name}, which is not fedcv's. Open it with fedcv.load_model(path, {attribute}).")
