"""The exported model: tensors in safetensors, and as JSON what is needed to build the module again."""

import json
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.errors import require
from fedcv.storage.files import require_format
from fedcv.storage.names import stored_name
from fedcv.storage.tensors import load_tensors_file, save_tensors

FORMAT_VERSION = 1
ONLY_CLIENTS = "only_clients"
"""The note on a model that nobody has trained, because its run's clients shared nothing."""


def save_model_file(
    path: Path,
    model: LightningModule,
    weights: dict[str, Tensor],
    data: dict[str, Any],
    notes: dict[str, Any] | None = None,
) -> None:
    about = {
        "format_version": FORMAT_VERSION,
        "model": stored_name(type(model)),
        "hyper_parameters": plain(model.hparams),
        "data": data,
        **({"notes": notes} if notes else {}),
    }
    save_tensors(path, weights, {"fedcv": json.dumps(about)})  # one entry: safetensors writes several in any order


def load_model_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, metadata = load_tensors_file(path)
    require("fedcv" in metadata, f"{path} is not a model that fedcv exported.")
    about = json.loads(metadata["fedcv"])
    require_format(path, about["format_version"], FORMAT_VERSION)
    return tensors, about


def plain(value: Any) -> Any:
    """A hyper-parameter as a JSON value."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float | str) else type(value).__name__
