"""Nested tensors and JSON values in one safetensors file. Nothing is pickled."""

import errno
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedcv.errors import FedCVError
from fedcv.storage.digests import digest
from fedcv.storage.files import replacing

_PAIRS = " (real, imaginary)"
"""Ends the name of a complex128 tensor, which safetensors has no type for. It gets a last dimension of two."""


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    apart: dict[str, Tensor] = {}
    storages: set[int] = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        if tensor.dtype == torch.complex128:
            name, tensor = name + _PAIRS, torch.view_as_real(tensor)
        storage = tensor.untyped_storage().data_ptr()
        apart[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would make the file private, whatever the umask
        try:
            safetensors.torch.save_file(apart, partial, metadata)
            partial.chmod(mode)
        except SafetensorError as error:
            raise OSError(errno.EIO, str(error).rpartition("I/O error: ")[2].partition(" (os error")[0]) from error


def load_tensors_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            # Copies, because the originals are views of a file that may soon be deleted.
            tensors, metadata = {name: file.get_tensor(name).clone() for name in file.offset_keys()}, file.metadata()
    except (SafetensorError, OSError) as error:
        raise FedCVError(f"{path} is missing or damaged: {error}.") from error
    for name in [name for name in tensors if name.endswith(_PAIRS)]:
        tensors[name.removesuffix(_PAIRS)] = torch.view_as_complex(tensors.pop(name))
    return tensors, metadata or {}


def tensor_digest(tensor: Tensor) -> str:
    """It is the same only for the same type, shape and bits."""
    bits = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return digest([str(tensor.dtype), list(tensor.shape), digest(bits)])


def save_tree(path: Path, tree: Any) -> None:
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor) -> str:
        tensors[key := str(len(tensors))] = tensor
        return key

    outline = json.dumps(to_outline(tree, keep))
    save_tensors(path, tensors, {"tree": outline})


def load_tree(path: Path) -> Any:
    tensors, metadata = load_tensors_file(path)
    try:
        return from_outline(json.loads(metadata["tree"]), tensors.__getitem__)
    except (KeyError, ValueError) as error:
        raise FedCVError(f"{path} is damaged, or is not part of a fedcv checkpoint.") from error


def to_outline(tree: Any, keep: Callable[[Tensor], Any]) -> Any:
    """The tree as JSON values. Each tensor is handed to ``keep``, which returns a key for it."""

    def encode(node: Any) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, torch.Tensor):
            return {"tensor": keep(node)}
        if isinstance(node, Mapping):
            return {"dict": [[encode(key), encode(value)] for key, value in node.items()]}
        for kind in (list, tuple, set):
            if isinstance(node, kind):
                return {kind.__name__: [encode(item) for item in node]}
        raise FedCVError(
            f"A checkpoint cannot hold a {type(node).__name__}: state must be made of tensors, numbers, strings, "
            "lists, tuples, sets and dicts."
        )

    return encode(tree)


def from_outline(outline: Any, find: Callable[[Any], Tensor]) -> Any:
    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            return find(content)
        if kind == "dict":
            return {decode(key): decode(value) for key, value in content}
        return {"list": list, "tuple": tuple, "set": set}[kind](decode(item) for item in content)

    return decode(outline)
