"""FedPer (Arivazhagan et al., 2019)."""

from typing import Any, Literal

from lightning.pytorch import LightningModule

from callbacks.support import find_blocks
from fedcv import Callback, Client, Server, Stage, Tensors, model_tensors
from fedcv.errors import require, require_choice


class FedPer(Callback):
    """The head stays with each client, and the rest of the model is averaged.

    Args:
        layers: Patterns for the modules that make up the head. By default the one named head, or else the last one
            with a weight matrix.
        unseen: The head of the global model: the "initial" one that all clients started from, so that no head ever
            travels; or their "mean" by samples, collected whenever that model is needed.
    """

    variants = ("global",)
    fixed = ("layers",)
    single_replies = ()
    means = ("head",)
    any_device = True
    order = Stage.LOCAL_TENSORS

    def __init__(self, layers: list[str] | None = None, unseen: Literal["initial", "mean"] = "initial") -> None:
        require_choice("FedPer", "unseen", unseen, ("initial", "mean"))
        self.layers, self.unseen = layers, unseen

    def setup(self, model: LightningModule) -> None:
        matrices = [name.rpartition(".")[0] for name, tensor in model.named_parameters() if tensor.ndim > 1]
        layers = self.layers or (["head"] if "head" in dict(model.named_children()) else matrices[-1:])
        require(layers, f"FedPer finds no head in {type(model).__name__}. Name its modules in layers.")
        self.names = [name for names in find_blocks(model, layers).values() for name in names]
        shared = [name for name, _ in model.named_parameters() if name not in self.names]
        require(shared, f"FedPer would share nothing: {type(model).__name__} has only its head. See method/alone.")

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return () if self.unseen == "initial" else ("head",) if unit == "sample" else None

    def on_round_start(self, server: Server) -> None:
        server.withhold(self.names, always=True)

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        if self.unseen == "mean":
            server.exchange("head", {"head": {name: weights[name] for name in self.names}})
            weights |= {name: mean.to(weights[name].dtype) for name, mean in server.mean("head").items()}

    def on_request(self, client: Client) -> None:
        if client.exchange == "head":
            tensors = model_tensors(client.model)
            client.send("head", {name: tensors[name] for name in self.names})

    def on_summary(self, server: Server, summary: dict[str, Any]) -> None:
        if self.unseen == "initial":
            summary["remarks"]["head"] = (
                "under FedPer no head travelled, so the global model has the one they began with"
            )
