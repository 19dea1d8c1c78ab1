"""View-specific normalisation, from FedCVU (Zhang et al.)."""

from itertools import compress
from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import nn

from callbacks.support import tensors_of
from fedcv import Callback, Client, Server, Stage, Tensors, model_tensors
from fedcv.errors import require, require_choice

NORM_TYPES = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
"""The first covers every BatchNorm and InstanceNorm."""


class VSNorm(Callback):
    """Each client keeps its own normalisation layers (equation 3): scale, shift and any running statistics.

    Args:
        unseen: The norms of the global model, which cameras that did not train use. "mean" is the clients' norms
            weighted by samples, collected whenever that model is needed. With "initial" no norm ever leaves a client.
        frozen: Do not train scale and shift. Running statistics still follow the client's data.
        extra_types: Further layer types to treat as norms, beside BatchNorm, InstanceNorm, LayerNorm, GroupNorm
            and RMSNorm.
    """

    saved = ("trained",)
    single_replies = ()
    means = ("norms",)
    any_device = True
    order = Stage.LOCAL_TENSORS  # other callbacks must know what stays local

    def __init__(
        self,
        unseen: Literal["mean", "initial"] = "mean",
        frozen: bool = False,
        extra_types: list[type[nn.Module]] | None = None,
    ) -> None:
        require_choice(type(self).__name__, "unseen", unseen, ("mean", "initial"))
        self.unseen, self.frozen = unseen, frozen
        self.types: tuple[type[nn.Module], ...] = (*NORM_TYPES, *(extra_types or ()))

    def setup(self, model: LightningModule) -> None:
        self.names = tensors_of(model, self.types)
        self.parameters = [name for name, _ in model.named_parameters() if name in self.names]
        self.trained: set[int] = set()
        require(
            self.names,
            f"{type(self).__name__} finds no normalisation layer to keep local in {type(model).__name__}, so the run "
            "would be plain FedAvg. Remove the callback, or name the model's own type of norm in extra_types.",
        )

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return () if self.unseen == "initial" else ("norms",) if unit == "sample" else None

    def idle_hooks(self) -> tuple[str, ...]:
        return () if self.frozen else ("on_gradients",)

    def on_round_start(self, server: Server) -> None:
        server.withhold(self.names, always=True)

    def on_gradients(self, client: Client) -> None:
        if self.frozen:
            for name in self.parameters:
                client.model.get_parameter(name).grad = None

    def on_round_end(self, server: Server) -> None:
        self.trained.update(server.accepted)

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        if self.unseen == "initial":
            return
        like = {name: weights[name] for name in self.names if name not in server.frozen}
        wanted = {"norms": {"wanted": torch.tensor([name in like for name in self.names])}}
        server.exchange("norms", {"norms": like}, self.trained, wanted if len(like) < len(self.names) else None)
        for name, value in server.mean("norms").items():
            weights[name] = (value if like[name].is_floating_point() else value.round()).to(like[name].dtype)

    def on_request(self, client: Client) -> None:
        if client.exchange == "norms":
            tensors, names = model_tensors(client.model), self.names
            if "norms" in client.received:
                names = list(compress(names, client.received["norms"]["wanted"].tolist()))
            # Scales stay near 1, where BF16's step of 0.008 would erase most of what was learnt.
            client.send("norms", {name: tensors[name] for name in names}, exact=True)
