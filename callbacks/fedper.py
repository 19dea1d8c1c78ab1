"""FedPer (Arivazhagan et al., 2019)."""

from typing import Literal

from lightning.pytorch import LightningModule

from callbacks.local_layers import LocalLayers
from callbacks.support import find_blocks
from fedcv.errors import require


class FedPer(LocalLayers):
    """The head stays with each client, and the rest of the model is averaged.

    Args:
        layers: Patterns for the modules that make up the head. By default the one named head, or else the last one
            with a weight matrix.
        unseen: The head of the global model, which sites that did not train use. "mean" is the clients' heads weighted
            by samples, collected whenever that model is needed. With "initial" no head ever leaves a client.
            By default it is the mean, but beside ClientDP the initial one.
    """

    kind = "head"
    variants = ("global",)
    fixed = ("layers",)
    single_replies = ()
    means = ("head",)
    any_device = True

    def __init__(self, layers: list[str] | None = None, unseen: Literal["mean", "initial"] | None = None) -> None:
        super().__init__(unseen)
        self.layers = layers

    def setup(self, model: LightningModule) -> None:
        matrices = [name.rpartition(".")[0] for name, tensor in model.named_parameters() if tensor.ndim > 1]
        layers = self.layers or (["head"] if "head" in dict(model.named_children()) else matrices[-1:])
        method = type(self).__name__
        require(layers, f"{method} finds no head in {type(model).__name__}. Name its modules in layers.")
        self.keep([name for names in find_blocks(model, layers).values() for name in names])
        shared = [name for name, _ in model.named_parameters() if name not in self.names]
        require(shared, f"{method} would share nothing: {type(model).__name__} has only its head. See method/alone.")
