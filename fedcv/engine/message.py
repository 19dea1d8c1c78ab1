"""Messages: all that passes between the server and a client."""

import cmath
from collections.abc import Container, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Message = dict[str, Tensors]
"""Named tensors, grouped by kind. Traffic is metered by kind."""

# The engine's own exchanges.
JOIN, TRAIN, VALIDATE, TEST = "join", "train", "validate", "test"
SCORING = (VALIDATE, TEST)
# The engine's own kinds.
WEIGHTS, BUFFERS, UPDATE, MASK, SCORES, ROSTER = "weights", "buffers", "update", "mask", "scores", "roster"
FROZEN, THAWED, LOCAL_WORK, STALLED = "frozen_weights", "thawed_weights", "local_work", "stalled_training"
VARIANT = "scoring_variant"

WIRES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def to_wire(tensors: Mapping[str, Tensor], wire: torch.dtype | None, copy: bool = True) -> Tensors:
    """Copy tensors for sending, on their own device. Floats take the wire's type, unless that is ``None``."""
    sent = {}
    for name, tensor in tensors.items():
        dtype = wire if wire and tensor.dtype.is_floating_point else tensor.dtype
        kept = not copy and dtype == tensor.dtype and not tensor.requires_grad
        sent[name] = tensor if kept else tensor.detach().to(dtype, copy=copy)
    return sent


def from_wire(tensors: Mapping[str, Tensor], device: torch.device | str = "cpu", copy: bool = True) -> Tensors:
    """Received tensors on a device, with BF16 widened to FP32. Only their sole owner may go without a copy."""
    received, device = {}, torch.device(device)
    direct = device.type == "cuda"  # towards a GPU, a copy need not be waited for
    for name, tensor in tensors.items():
        dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
        kept = not copy and dtype == tensor.dtype and tensor.device == device
        received[name] = tensor if kept else tensor.to(device, dtype, non_blocking=direct, copy=copy)
    return received


def payload_bytes(tensors: Mapping[str, Tensor]) -> int:
    """The size of the serialised tensors, without the header that lists their names and shapes."""
    return sum(tensor.nbytes for tensor in tensors.values())


def bytes_by_kind(message: Mapping[str, Tensors]) -> dict[str, int]:
    return {
        kind: payload_bytes(tensors) for kind, tensors in message.items() if any(map(Tensor.numel, tensors.values()))
    }


def pack_mask(names: Iterable[str], chosen: Container[str]) -> Tensor:
    """One bit a name."""
    return torch.from_numpy(np.packbits([name in chosen for name in names]))


def unpack_mask(names: Iterable[str], bits: Tensor) -> list[str]:
    return [name for name, bit in zip(names, np.unpackbits(bits.cpu().numpy()), strict=False) if bit]


def is_continuous(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def first_not_finite(tensors: Iterable[tuple[str, Tensor]]) -> str | None:
    """The first name whose tensor holds a NaN or an infinity. Unless one does, it waits for the device only once."""
    # A sum carries any NaN or infinity, and needs no mask as large as the tensor. But it can overflow by itself.
    tensors = [(name, tensor) for name, tensor in tensors if is_continuous(tensor)]
    if not (values := [tensor for _, tensor in tensors if tensor.numel()]):
        return None
    sums = torch._foreach_norm(values, 1) if values[0].is_cuda else [tensor.sum() for tensor in values]
    if cmath.isfinite(torch.stack(sums).sum().item()):
        return None
    return next((name for name, tensor in tensors if not tensor.isfinite().all()), None)


def find_fault(reply: Mapping[str, Tensors], expected: Message) -> str | None:
    """Say why a reply cannot be used, or return ``None`` if it holds just what is expected, all finite."""
    if fault := _find_misfit(reply, expected):
        return fault
    infinite = first_not_finite(named_tensors(reply))
    return infinite and f"{infinite} is not finite"


def _find_misfit(reply: Mapping[str, Tensors], expected: Message) -> str | None:
    """The same for names, shapes and types alone."""
    for kind in sorted((reply.keys() | expected.keys()) - {SCORES}):
        tensors, like = reply.get(kind, {}), expected.get(kind, {})
        if missing := like.keys() - tensors.keys():
            return f"{kind} lacks {min(missing)}"
        if extra := tensors.keys() - like.keys():
            return f"{kind} holds {min(extra)}, which the server does not expect"
        for name, tensor in tensors.items():
            if tensor.shape != like[name].shape:
                return f"{kind} {name} has shape {tuple(tensor.shape)}, not {tuple(like[name].shape)}"
            if tensor.dtype != like[name].dtype and _kind_of(tensor.dtype) != _kind_of(like[name].dtype):
                return f"{kind} {name} has type {tensor.dtype}, not {like[name].dtype}"
    return None


def named_tensors(reply: Mapping[str, Tensors]) -> list[tuple[str, Tensor]]:
    """All but the scores, which may be anything."""
    return [(f"{kind} {name}", t) for kind in sorted(reply.keys() - {SCORES}) for name, t in reply[kind].items()]


def _kind_of(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex
