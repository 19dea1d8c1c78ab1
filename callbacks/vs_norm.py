"""View-specific normalisation, from FedCVU (Zhang et al.)."""

from typing import Literal

from lightning.pytorch import LightningModule
from torch import nn

from callbacks.local_layers import LocalLayers
from callbacks.support import tensors_of
from fedcv import Client
from fedcv.errors import require

NORM_TYPES = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
"""The first covers every BatchNorm and InstanceNorm."""


class VSNorm(LocalLayers):
    """Each client keeps its own normalisation layers (equation 3): scale, shift and any running statistics.

    Args:
        unseen: The norms of the global model, which cameras that did not train use. "mean" is the clients' norms
            weighted by samples, collected whenever that model is needed. With "initial" no norm ever leaves a client.
        frozen: Do not train scale and shift. Running statistics still follow the client's data.
        extra_types: Further layer types to treat as norms, beside BatchNorm, InstanceNorm, LayerNorm, GroupNorm
            and RMSNorm.
    """

    kind = "norms"
    exact = True  # scales stay near 1, where BF16's step of 0.008 would erase most of what was learnt
    single_replies = ()
    means = ("norms",)
    any_device = True

    def __init__(
        self,
        unseen: Literal["mean", "initial"] = "mean",
        frozen: bool = False,
        extra_types: list[type[nn.Module]] | None = None,
    ) -> None:
        super().__init__(unseen)
        self.frozen = frozen
        self.types: tuple[type[nn.Module], ...] = (*NORM_TYPES, *(extra_types or ()))

    def setup(self, model: LightningModule) -> None:
        self.keep(tensors_of(model, self.types))
        self.parameters = [name for name, _ in model.named_parameters() if name in self.names]
        require(
            self.names,
            f"{type(self).__name__} finds no normalisation layer to keep local in {type(model).__name__}, so the run "
            "would be plain FedAvg. Remove the callback, or name the model's own type of norm in extra_types.",
        )

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return super().covered(unit)  # dropping a gradient shows nothing of the data

    def idle_hooks(self) -> tuple[str, ...]:
        return () if self.frozen else ("on_gradients",)

    def on_gradients(self, client: Client) -> None:
        if self.frozen:
            for name in self.parameters:
                client.model.get_parameter(name).grad = None
