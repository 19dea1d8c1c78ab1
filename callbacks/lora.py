"""LoRA (Hu et al., ICLR 2022), with A fixed as in FFA-LoRA (Sun et al., ICLR 2024)."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from types import ModuleType

import torch
from lightning.pytorch import LightningModule
from torch import nn

from fedcv import Callback
from fedcv.errors import FedCVError, listing, require, require_positive
from fedcv.storage.adapters import ADAPTER


class LoRA(Callback):
    """Freezes the model, and gives its layers the weights W + BA. Only B and the head train and travel.

    B starts at zero. A follows from the run's seed and never changes, so the mean of the clients' B gives exactly the
    mean of their layers. The model that the run ends with has BA added to W, and no adapters. ``evaluate``
    rounds those weights as the wire would, so its scores can differ slightly from the run's.

    Subclasses of Linear and Conv2d, grouped convolutions, tied weights and ``nn.MultiheadAttention`` stay frozen,
    without adapters. ``configure_optimizers`` must take its parameters from modules, as ``self.parameters()`` does,
    and not as ``layer.weight``. For personal adapters, add FedPer with the layers ``*.lora_B``. A camera that did not
    train then gets the clients' mean, and so does a run that starts from this one.

    Args:
        rank: The number of rows in A.
        scale: Multiplies A, which peft draws as PyTorch does a layer's weights. It is LoRA's α over the rank.
        layers: Patterns for the modules whose Linear and Conv2d layers get adapters. By default those of the whole
            model that are not frozen, or all if all are.
        train: Patterns for the modules or parameters that train in full. By default all but the module named
            backbone; or else the one named head; or else the last one with a weight matrix.
    """

    fixed = ("rank", "scale", "layers", "train")

    def __init__(
        self, rank: int = 8, scale: float = 4.0, layers: list[str] | None = None, train: list[str] | None = None
    ) -> None:
        require_positive("LoRA", rank=rank, scale=scale)
        self.rank, self.scale, self.layers, self.train = rank, scale, layers, train

    def adapt_model(self, model: LightningModule) -> None:
        require(
            not any(name.endswith(".lora_A") for name, _ in model.named_modules()),
            f"{type(model).__name__} has adapters of its own. If the rest of it is frozen, only they travel already, "
            "so leave out LoRA.",
        )
        head = self._head(model)
        layers = self._layers(model, head)
        self._trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        trained = [model.get_parameter(name) for name in head if self.train or name in self._trainable]
        peft, chosen = _peft(), "|".join(map(re.escape, layers))
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=self.rank, lora_alpha=self.rank, target_modules=chosen), model, ADAPTER
        )
        del model.peft_config
        model.requires_grad_(False)
        for layer in map(model.get_submodule, layers):
            with torch.no_grad():
                layer.get_parameter(f"lora_A.{ADAPTER}.weight").mul_(self.scale)
            trained.append(layer.get_parameter(f"lora_B.{ADAPTER}.weight"))
            layer.__class__ = _with_whole_weight(type(layer))
        for parameter in trained:
            parameter.requires_grad_(True)

    def restore_model(self, model: LightningModule) -> None:
        for name, layer in list(model.named_modules()):
            if isinstance(layer, _peft().tuners.lora.LoraLayer):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in self._trainable)

    def _head(self, model: LightningModule) -> set[str]:
        """The names of the parameters that train in full."""
        parameters, children = dict(model.named_parameters()), dict(model.named_children())
        if self.train is not None:
            return _matching(list(parameters), self.train, "train")
        if "backbone" in children:
            return {name for name in parameters if not name.startswith("backbone.")}
        matrices = [name.rpartition(".")[0] for name, tensor in parameters.items() if tensor.ndim > 1]
        head = "head" if "head" in children or not matrices else matrices[-1]
        return {name for name in parameters if name.startswith(f"{head}.")}

    def _layers(self, model: LightningModule, head: set[str]) -> list[str]:
        """Those that an adapter can be merged into: no subclass, grouped convolution, or layer with a tied weight."""
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        found = {
            name: layer.weight.requires_grad
            for name, layer in model.named_modules()
            if type(layer) in (nn.Linear, nn.Conv2d)
            and getattr(layer, "groups", 1) == 1
            and uses[layer.weight] == 1
            and f"{name}.weight" not in head
        }
        require(
            found,
            f"LoRA finds no Linear or Conv2d layer to adapt in {type(model).__name__}, apart from what trains in full "
            f"({listing(sorted(head)) or 'nothing'}). Set its option train, or leave it out.",
        )
        if self.layers:
            return sorted(_matching(list(found), self.layers, "layers"))
        return [name for name, trainable in found.items() if trainable] or list(found)


def _matching(names: list[str], patterns: list[str], option: str) -> set[str]:
    """The names that match a pattern, or lie inside a module that does."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        require(matches, f"LoRA: nothing matches {pattern!r} in {option}. The choices are {listing(names)}.")
        found |= matches
    return found


def _with_whole_weight(cls: type) -> type:
    """peft's ``weight`` is W alone. Code that reads it, as nn.TransformerEncoderLayer does, must get W + BA."""
    weight = property(lambda layer: layer.base_layer.weight + layer.get_delta_weight(ADAPTER))
    return type(cls.__name__, (cls,), {"weight": weight})


def _peft() -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise FedCVError(f"LoRA needs {error.name}. Install it with pip install 'fedcv[lora]'.") from error
    return peft
