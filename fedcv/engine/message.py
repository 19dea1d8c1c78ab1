"""Messages: all that passes between the server and a client."""

import math
from collections.abc import Container, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Message = dict[str, Tensors]
"""Named tensors on the CPU, grouped by kind. Traffic is metered by kind."""

# The engine's own exchanges.
JOIN, TRAIN, VALIDATE, TEST = "join", "train", "validate", "test"
SCORING = (VALIDATE, TEST)
# The engine's own kinds.
WEIGHTS, BUFFERS, UPDATE, MASK, SCORES, ROSTER = "weights", "buffers", "update", "mask", "scores", "roster"

WIRES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def to_wire(tensors: Mapping[str, Tensor], wire: torch.dtype | None, copy: bool = True) -> Tensors:
    """Copy tensors for sending. Floats take the wire's type; with ``wire=None`` all keep their own."""
    return {
        name: tensor.detach().to("cpu", wire if wire and tensor.is_floating_point() else tensor.dtype, copy=copy)
        for name, tensor in tensors.items()
    }


def from_wire(tensors: Mapping[str, Tensor], device: torch.device | str = "cpu", copy: bool = True) -> Tensors:
    """Received tensors on a device, with BF16 widened to FP32. Only their sole owner may go without a copy."""
    return {
        name: tensor.to(device, torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype, copy=copy)
        for name, tensor in tensors.items()
    }


def payload_bytes(tensors: Mapping[str, Tensor]) -> int:
    """The size of the serialised tensors, without the header that lists their names and shapes."""
    return sum(tensor.nbytes for tensor in tensors.values())


def pack_mask(names: Iterable[str], chosen: Container[str]) -> Tensor:
    """One bit a name."""
    return torch.from_numpy(np.packbits([name in chosen for name in names]))


def unpack_mask(names: Iterable[str], bits: Tensor) -> list[str]:
    return [name for name, bit in zip(names, np.unpackbits(bits.numpy()), strict=False) if bit]


def all_finite(tensor: Tensor) -> bool:
    # A sum carries any NaN or infinity, and needs no mask as large as the tensor. But it can overflow by itself.
    return not tensor.is_floating_point() or math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def find_fault(reply: Message, expected: Message) -> str | None:
    """Say why a reply cannot be used, or return ``None`` if it holds just what is expected, all finite."""
    for kind in sorted((reply.keys() | expected.keys()) - {SCORES}):
        tensors, like = reply.get(kind, {}), expected.get(kind, {})
        if missing := like.keys() - tensors.keys():
            return f"{kind} lacks {min(missing)}"
        if extra := tensors.keys() - like.keys():
            return f"{kind} holds {min(extra)}, which the server does not expect"
        for name, tensor in tensors.items():
            if tensor.shape != like[name].shape:
                return f"{kind} {name} has shape {tuple(tensor.shape)}, not {tuple(like[name].shape)}"
            if tensor.is_floating_point() != like[name].is_floating_point():
                return f"{kind} {name} has type {tensor.dtype}, not {like[name].dtype}"
            if not all_finite(tensor):
                return f"{kind} {name} is not finite"
    return None
