"""The client of FedDMVC (Chen et al., ACM MM 2023) and FCUIF (Ren et al., Information Fusion 2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from fedclust.comparison.base import ViewClient
from fedclust.comparison.parts import Autoencoder, sharpen, student
from fedclust.data.batches import Batch
from fedcv.errors import require, require_positive


class _View(Autoencoder):
    sizes: Tensor

    def __init__(self, inputs: int, hidden: tuple[int, ...], width: int, clusters: int) -> None:
        super().__init__(inputs, hidden, width)
        self.centres = nn.Parameter(torch.zeros(clusters, width))
        self.register_buffer("sizes", torch.zeros(clusters))
        for layer in (module for module in self.modules() if isinstance(module, nn.Linear)):
            nn.init.xavier_uniform_(layer.weight, nn.init.calculate_gain("relu"))
            nn.init.zeros_(layer.bias)


class FedDMVCClient(ViewClient):
    """An autoencoder and K trainable centres for each view. The callback FedDMVC or FCUIF adds the clustering loss.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The widths of an encoder's hidden layers.
        width: The width of a code.
        lr: Adam's learning rate.
        loss_weights: Weights by term: reconstruction, and clustering, which is 0.1 by default.
    """

    terms = ("reconstruction",)
    phases = ("pretrain", "cluster")

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (500, 500, 2000),
        width: int = 10,
        lr: float = 1e-3,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__(num_clusters, lr, {"clustering": 0.1, **(loss_weights or {})})
        require_positive("model", width=width, hidden=min(hidden, default=1))
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        hidden, width = self.hparams["hidden"], self.hparams["width"]
        self.views: Any = nn.ModuleList(_View(inputs, hidden, width, self.num_clusters) for inputs in self.widths)
        return width * len(self.widths)

    def code(self, view: int, values: Tensor) -> Tensor:
        return self.views[view].encoder(values).float()

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        ((view, values),) = self.scaled(batch).items()
        code, error = self.views[view](values)
        outputs = {"assignments": student(code, self.views[view].centres)} if self.phase == "cluster" else {}
        return {"loss": self.weigh_terms({"reconstruction": error}, len(code)), **outputs}

    def forward(self, batch: Batch) -> Tensor:
        """The logarithm of the mean, over a sample's views, of their sharpened assignments."""
        total = self.centres.new_zeros(len(batch.present), self.num_clusters)
        for view, values in self.scaled(batch).items():
            own = self.views[view]
            if not torch.compiler.is_exporting():
                name = self.description["views"][view]["name"]
                require(
                    own.sizes.any(), f"This model cannot assign by the view {name}, whose weights stayed at its site."
                )
            total = (
                total + sharpen(student(self.code(view, values), own.centres), own.sizes) * batch.present[:, view, None]
            )
        return total.clamp(min=1e-12).log()
