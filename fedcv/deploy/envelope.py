"""Requests and answers as bytes: safetensors, with the structure as JSON in one more tensor. Nothing is pickled."""

import json
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedcv.storage.tensors import from_outline, to_outline

Envelope = dict[str, Any]
_OUTLINE = "outline"


def seal(envelope: Envelope) -> bytes:
    """A tensor that several of a site's clients are sent travels once."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}

    def keep(tensor: Tensor) -> str:
        if id(tensor) not in keys:
            keys[id(tensor)] = key = str(len(keys))
            tensors[key] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return keys[id(tensor)]

    outline = bytearray(json.dumps(to_outline(envelope, keep)).encode())
    return safetensors.torch.save({**tensors, _OUTLINE: torch.frombuffer(outline, dtype=torch.uint8)})


def unseal(sealed: bytes) -> Envelope:
    """Raises ``ValueError`` for bytes that ``seal`` did not make."""
    try:
        tensors = safetensors.torch.load(sealed)
        envelope = from_outline(json.loads(tensors.pop(_OUTLINE).numpy().tobytes()), tensors.__getitem__)
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError("it cannot be read") from error
    if not isinstance(envelope, dict):
        raise ValueError("it cannot be read")
    return envelope
