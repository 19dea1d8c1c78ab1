"""A model's hidden widths, and cutting its tensors and layers down to the leading part of each."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedcv import Tensors
from fedcv.errors import listing, require

_MIXING = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORM = nn.modules.batchnorm._BatchNorm
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, _BATCH_NORM)


class Widths:
    """Every input and output of a Linear or a convolution is hidden, but the first's input and the last's output.

    A module corrects that with ``hidden_axes``: by the name of a parameter, a number for each of its axes. 0 leaves the
    axis whole, and n says that it joins n equal parts, such as attention heads, each of which is narrowed.
    """

    def __init__(self, model: nn.Module, narrows: bool) -> None:
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        self._axes = _hidden_axes(model) if narrows else dict.fromkeys(self._shapes, ())
        unknown = self._shapes.keys() - self._axes.keys()
        require(
            not unknown,
            f"HeteroFL cannot tell how to narrow {listing(sorted(unknown), 3)}. It knows Linear layers, ungrouped "
            "convolutions and norms. Describe others in their module's hidden_axes.",
        )
        frozen = [name for name, parameter in model.named_parameters() if narrows and not parameter.requires_grad]
        require(not frozen, f"HeteroFL needs every layer to train, and {listing(frozen, 3)} cannot. Unfreeze them.")

    def narrow(self, tensors: Tensors, ratio: float) -> Tensors:
        return {name: tensor[self._index(name, ratio)] for name, tensor in tensors.items()}

    def widen(self, tensors: Tensors, ratio: float) -> Tensors:
        """With zeros in the other places. Raises ``ValueError`` for tensors that are not the narrow model's."""
        wide = {}
        for name, tensor in tensors.items():
            if name not in self._shapes or tensor.shape != self._shape(name, ratio):
                raise ValueError(f"{name} does not fit the model of ratio {ratio:g}")
            wide[name] = tensor.new_zeros(self._shapes[name])
            wide[name][self._index(name, ratio)] = tensor
        return wide

    def mask(self, name: str, ratio: float) -> Tensor:
        """Ones where the narrow model holds the parameter, and zeros elsewhere."""
        return self.widen({name: torch.ones(self._shape(name, ratio))}, ratio)[name]

    def share(self, ratio: float) -> float:
        """The narrow model's share of all parameters."""
        held = sum(math.prod(self._shape(name, ratio)) for name in self._shapes)
        return held / sum(map(math.prod, self._shapes.values()))

    @contextmanager
    def narrowed(self, model: nn.Module, ratio: float) -> Iterator[None]:
        """Inside, the model's parameters are narrow tensors. It gets its own back unchanged."""
        with ExitStack() as stack:

            def swap(owner: Any, attribute: str, value: Any) -> None:
                stack.callback(setattr, owner, attribute, getattr(owner, attribute))
                setattr(owner, attribute, value)

            inputs = {layer: layer.weight.shape[1] for layer in model.modules() if isinstance(layer, _MIXING)}
            for name, parameter in model.named_parameters():
                swap(parameter, "data", parameter.data[self._index(name, ratio)])
            for layer, whole in inputs.items():
                if (scale := whole / layer.weight.shape[1]) != 1:
                    stack.enter_context(layer.register_forward_pre_hook(lambda _, x, scale=scale: x[0] * scale))
            for norm in model.modules():
                if isinstance(norm, nn.LayerNorm | nn.RMSNorm) and norm.weight is not None:
                    swap(norm, "normalized_shape", tuple(norm.weight.shape))
                elif isinstance(norm, _BATCH_NORM):
                    swap(norm, "track_running_stats", False)
            yield

    def _shape(self, name: str, ratio: float) -> tuple[int, ...]:
        return tuple(places.numel() for places in self._index(name, ratio))

    def _index(self, name: str, ratio: float) -> tuple[Tensor, ...]:
        """The places that are kept along each axis, shaped so that they index a tensor together."""
        shape, index = self._shapes[name], []
        for axis, size in enumerate(shape):
            places = torch.arange(size)
            if axis < len(self._axes[name]) and (parts := self._axes[name][axis]):
                places = places.view(parts, -1)[:, : math.ceil(ratio * size / parts - 1e-9)]
            index.append(places.reshape(-1, *[1] * (len(shape) - 1 - axis)))
        return tuple(index)


def _hidden_axes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    mixing = [layer for layer in model.modules() if isinstance(layer, _MIXING)]
    require(len(mixing) > 1, f"HeteroFL finds no hidden layer to narrow in {type(model).__name__}.")
    axes: dict[Tensor | None, tuple[int, ...]] = {}
    hidden = False
    for layer in model.modules():
        if isinstance(layer, _MIXING) and getattr(layer, "groups", 1) == 1:
            hidden = layer is not mixing[-1]
            axes |= {layer.weight: (int(hidden), int(layer is not mixing[0])), layer.bias: (int(hidden),)}
        elif isinstance(layer, _NORMS):
            axes |= dict.fromkeys(layer.parameters(), (int(hidden),))
    for owner in model.modules():
        axes |= {owner.get_parameter(name): parts for name, parts in getattr(owner, "hidden_axes", {}).items()}
    return {name: axes[parameter] for name, parameter in model.named_parameters() if parameter in axes}
