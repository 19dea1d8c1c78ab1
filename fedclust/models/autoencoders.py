"""The networks of H²-FedMVC and FMCSC."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedcv import limits

_HEAD_SCALE = 0.1


def mlp(*widths: int) -> nn.Sequential:
    limits.PARAMETERS.check("model.hidden", sum(inputs * outputs for inputs, outputs in pairwise(widths)))
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


class ViewModel(nn.Module):
    """Per-view autoencoders, a head for each view, and the common head H.

    H reads [z¹ … zⱽ] with zeros for absent views. Its first layer is kept as one matrix for each view, which is the
    same thing, so that a client trains, sends and blends only the columns of its own views.
    """

    def __init__(self, widths: Mapping[int, int], hidden: Sequence[int], width: int, head_width: int) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict({str(v): mlp(size, *hidden, width) for v, size in widths.items()})
        self.decoders = nn.ModuleDict({str(v): mlp(width, *reversed(hidden), size) for v, size in widths.items()})
        self.heads = nn.ModuleDict({str(v): mlp(width, head_width, width) for v in widths})
        self.inputs = nn.ModuleDict({str(v): nn.Linear(width, head_width, bias=False) for v in widths})
        self.common = _Common(head_width, width)
        # Only the direction of a head's output counts, so small weights cost nothing and turn faster under Adam. At
        # PyTorch's default size, the paper's rate and 175 steps leave the heads close to where they began.
        with torch.no_grad():
            for head in (self.heads, self.inputs, self.common):
                for name, parameter in head.named_parameters():
                    parameter.mul_(0 if name.endswith("bias") else _HEAD_SCALE)

    def encode(self, views: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return {view: self.encoders[str(view)](values) for view, values in views.items()}

    def fuse(self, codes: Mapping[int, Tensor], present: Tensor) -> Tensor:
        """The unit embedding h [B, d], from each view's z."""
        hidden = sum(self.inputs[str(view)](code * present[:, view, None]) for view, code in codes.items())
        return F.normalize(self.common(hidden).float(), dim=1)

    def forward(self, views: Mapping[int, Tensor], present: Tensor) -> Tensor:
        return self.fuse(self.encode(views), present)


class _Common(nn.Module):
    def __init__(self, head_width: int, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(head_width))
        self.output = nn.Linear(head_width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output(F.relu(hidden + self.bias))
