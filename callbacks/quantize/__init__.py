"""Updates of 1 to 8 bits a value, with error feedback, in both directions."""

from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.quantize.packing import Packing, count_values
from fedcv import Client, Codec, Message, Server, Tensors
from fedcv.errors import require, require_choice, require_positive

_WEIGHTS, _STEPS = "weights", "weight_steps"


class Quantize(Codec):
    """Sends changes of the weights as packed integers, and carries what rounding loses into the next round.

    Up, a client adds its residual to its update, sends that quantised, and keeps the new residual. Down, the server
    keeps the model that up-to-date clients hold, and sends the quantised step from it to the true one. A client that
    sat out gets the steps that it missed, or the whole model if that is smaller. A tensor that a callback has ``put``
    is sent whole. Buffers, and what other callbacks send, travel as usual.
    Each client keeps a residual and its copy of the model.

    Args:
        bits: Bits for each value.
        group_size: How many successive values share one BF16 scale.
    """

    saved = ("reference", "steps", "versions", "held")
    fixed = ("bits", "group_size")
    single_replies = ()
    any_device = True

    def __init__(self, bits: Literal[1, 2, 4, 8] = 8, group_size: int = 128) -> None:
        require_choice("Quantize", "bits", bits, (1, 2, 4, 8))
        require_positive("Quantize", group_size=group_size)
        require(group_size % 8 == 0, f"Quantize: group_size must be a multiple of 8, not {group_size}.")
        self.bits, self.group_size = bits, group_size
        self.packing = Packing(bits, group_size)

    def setup(self, model: LightningModule) -> None:
        self.reference: Tensors = {}
        self.steps: dict[str, list[Tensor]] = {}
        self.versions: dict[str, int] = {}
        self.held: dict[int, dict[str, int]] = {}

    # The server half

    def encode_message(self, server: Server, client_id: int, message: Message) -> None:
        held, whole, steps = self.held.get(client_id, {}), {}, {}
        for name in message[_WEIGHTS]:
            if self.versions.get(name) != server.version(name):  # it is new, or has changed by more than a step
                whole_type = server.plan.wire if (own := server.parameters[name]).is_floating_point() else own.dtype
                self.reference[name] = own.to(whole_type, copy=True)
                self.steps[name], self.versions[name] = [], server.version(name)
            missed = self.versions[name] - held[name] if name in held else 0
            if 0 < missed <= len(self.steps[name]):
                steps[name] = torch.stack(self.steps[name][-missed:])
            else:
                whole[name] = self.reference[name]
        message[_WEIGHTS], message[_STEPS] = whole, steps

    def update_bytes(self, parameter: Tensor) -> int:
        return self.packing.bytes_for(count_values(parameter))

    def decode_update(self, server: Server, encoded: Tensors) -> Tensors:
        shared = server.shared
        if unknown := encoded.keys() - shared.keys():
            raise ValueError(f"update holds {min(unknown)}, which the server does not expect")
        return self.packing.unpack(encoded, shared)

    def on_round_end(self, server: Server) -> None:
        for client_id in server.accepted:
            held = server.held_by(client_id)
            self.held[client_id] = {name: version for name, version in self.versions.items() if name in held}
        shared = {n: w for n, w in server.shared.items() if self.versions.get(n) == server.version(n) - 1}
        shared = shared if server.accepted else {}
        steps = self.packing.pack({name: weight - self.reference[name] for name, weight in shared.items()})
        self.reference |= self._advance(self.reference, steps)
        for name, step in steps.items():
            worth_keeping = (self.reference[name].nbytes - 1) // max(step.nbytes, 1)
            self.steps[name] = [*self.steps[name], step][-worth_keeping:] if worth_keeping > 0 else []
            self.versions[name] += 1

    # The client half

    def decode_message(self, client: Client, message: Message) -> None:
        held, weights = client.state["quantize_model"], dict(message[_WEIGHTS])
        missed = {name: steps.to(client.model.device) for name, steps in message.pop(_STEPS, {}).items()}
        weights |= {name: held[name] for name in missed}
        for number in range(max(map(len, missed.values()), default=0)):
            weights |= self._advance(weights, {n: steps[number] for n, steps in missed.items() if number < len(steps)})
        held.update(weights)
        message[_WEIGHTS] = weights

    def encode_update(self, client: Client) -> Tensors:
        residuals = client.state["quantize_residual"]
        owed = {
            name: change + residuals[name] if name in residuals else change for name, change in client.update.items()
        }
        encoded = self.packing.pack(owed)
        for name, sent in self.packing.unpack(encoded, owed).items():
            client.update[name] = sent
            residuals[name] = owed[name] - client.update[name]
        return encoded

    # Both halves

    def _advance(self, weights: Tensors, steps: Tensors) -> Tensors:
        """A product, a sum and a cast, each rounded alone. So the halves agree bit for bit, on any devices."""
        changes = self.packing.unpack(steps, weights)
        return {name: (weights[name] + change).to(weights[name].dtype) for name, change in changes.items()}
