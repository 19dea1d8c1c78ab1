"""8-bit and 4-bit updates with error feedback, in both directions."""

import math
from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F

from fedcv import Client, Codec, Message, Server, Tensors
from fedcv.engine.message import WEIGHTS
from fedcv.errors import require_choice, require_positive

_STEPS = "weight_steps"


class Quantize(Codec):
    """Sends changes of the weights as packed integers, and carries what rounding loses into the next round.

    Up, a client adds its residual to its update, sends that quantised, and keeps the new residual. Down, the server
    keeps the model that up-to-date clients hold, and sends the quantised step from it to the true one. A client that
    sat out gets the steps that it missed, or the whole model if that is smaller. Buffers, and what other callbacks
    send, travel as usual. Each client keeps a residual and its copy of the model.

    Args:
        bits: Bits for each value.
        group_size: How many successive values share one BF16 scale.
    """

    saved = ("reference", "steps", "versions", "held")

    def __init__(self, bits: Literal[4, 8] = 8, group_size: int = 128) -> None:
        require_choice("Quantize", "bits", bits, (4, 8))
        require_positive("Quantize", group_size=group_size)
        self.bits, self.group_size = bits, group_size

    def setup(self, model: LightningModule) -> None:
        self.reference: Tensors = {}
        self.steps: dict[str, list[Tensor]] = {}
        self.versions: dict[str, int] = {}
        self.held: dict[int, dict[str, int]] = {}

    # The server half

    def on_round_start(self, server: Server) -> None:
        for name in server.parameters.keys() - server.local - self.reference.keys():
            self.reference[name] = server.parameters[name].to(server.plan.wire, copy=True)
            self.steps[name], self.versions[name] = [], 0

    def encode_message(self, server: Server, client_id: int, message: Message) -> None:
        held, whole, steps = self.held.get(client_id, {}), {}, {}
        for name in message[WEIGHTS]:
            missed = self.versions[name] - held[name] if name in held else 0
            if 0 < missed <= len(self.steps[name]):
                steps[name] = torch.stack(self.steps[name][-missed:])
            else:
                whole[name] = self.reference[name]
        message[WEIGHTS], message[_STEPS] = whole, steps

    def decode_update(self, server: Server, encoded: Tensors) -> Tensors:
        shared = server.shared
        if unknown := encoded.keys() - shared.keys():
            raise ValueError(f"update holds {min(unknown)}, which the server does not expect")
        return {name: self.unpack(packed, shared[name].shape) for name, packed in encoded.items()}

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        held = server.held_by(client_id)
        self.held[client_id] = {name: version for name, version in self.versions.items() if name in held}

    def on_round_end(self, server: Server) -> None:
        for name, weight in server.shared.items() if server.accepted else ():
            step = self.pack(weight - self.reference[name])
            self.reference[name] = self._advance(self.reference[name], step)
            worth_keeping = (self.reference[name].nbytes - 1) // max(step.nbytes, 1)
            self.steps[name] = [*self.steps[name], step][-worth_keeping:] if worth_keeping > 0 else []
            self.versions[name] += 1

    # The client half

    def decode_message(self, client: Client, message: Message) -> None:
        held, weights = client.state["quantize_model"], dict(message[WEIGHTS])
        for name, steps in message.pop(_STEPS, {}).items():
            weights[name] = held[name].cpu()
            for step in steps:
                weights[name] = self._advance(weights[name], step)
        held.update(weights)
        message[WEIGHTS] = weights

    def encode_update(self, client: Client) -> Tensors:
        residuals, encoded = client.state["quantize_residual"], {}
        for name, change in client.update.items():
            owed = change + residuals.get(name, 0)
            encoded[name] = self.pack(owed)
            client.update[name] = self.unpack(encoded[name], owed.shape).to(owed.device)
            residuals[name] = owed - client.update[name]
        return encoded

    # Both halves

    def pack(self, values: Tensor) -> Tensor:
        """Bytes: a BF16 scale for each group, then each value as a signed multiple of its scale, plus an offset."""
        flat, top = values.detach().cpu().float().flatten(), 2 ** (self.bits - 1) - 1
        groups = F.pad(flat, (0, -len(flat) % self.group_size)).view(-1, self.group_size)
        scales = (groups.abs().amax(1) / top).bfloat16()
        levels = (groups / scales[:, None]).nan_to_num(0).round().clamp(-top, top)
        codes = (levels.flatten()[: len(flat)] + top).to(torch.uint8)
        if self.bits == 4:
            codes = F.pad(codes, (0, len(codes) % 2))
            codes = codes[::2] | (codes[1::2] << 4)
        return torch.cat([scales.view(torch.uint8), codes])

    def unpack(self, packed: Tensor, shape: torch.Size) -> Tensor:
        count, top = shape.numel(), 2 ** (self.bits - 1) - 1
        header = 2 * math.ceil(count / self.group_size)
        if packed.dtype != torch.uint8 or packed.shape != (header + math.ceil(count * self.bits / 8),):
            raise ValueError(f"an update of shape {tuple(shape)} is not packed in {self.bits} bits")
        scales, codes = packed[:header].clone().view(torch.bfloat16).float(), packed[header:]
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 1).flatten()[:count]
        return ((codes.float() - top) * scales.repeat_interleave(self.group_size)[:count]).view(shape)

    def _advance(self, weight: Tensor, step: Tensor) -> Tensor:
        """Both halves do this on the CPU, so that their copies agree bit for bit."""
        return (weight + self.unpack(step, weight.shape)).to(weight.dtype)
