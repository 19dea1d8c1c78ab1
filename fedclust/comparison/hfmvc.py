"""The client of HFMVC (Jiang et al., ACM MM 2024)."""

from typing import Any

from torch import Tensor, nn

from fedclust.comparison.base import ViewClient
from fedclust.comparison.parts import Autoencoder, squared_distances, unit
from fedclust.data.batches import Batch
from fedcv.errors import require_positive


class _View(Autoencoder):
    def __init__(self, inputs: int, hidden: tuple[int, ...], width: int, head_width: int) -> None:
        super().__init__(inputs, hidden, width)
        self.head = nn.Linear(width, head_width)


class HFMVCClient(ViewClient):
    """An autoencoder and a linear head for each view. The callback HFMVC adds the two contrastive losses.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The widths of an encoder's hidden layers.
        width: The width of its output.
        head_width: The width of the unit embedding h.
        lr: Adam's learning rate.
        loss_weights: Weights by term: reconstruction; feature_contrast, which is 0.1 by default; and model_contrast.
    """

    holding = "groups' views"
    needs = ("joined views", "scaled views")
    terms = ("reconstruction",)
    phases = ("pretrain", "contrast")

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (500, 500, 2000),
        width: int = 512,
        head_width: int = 128,
        lr: float = 1e-3,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__(num_clusters, lr, {"feature_contrast": 0.1, **(loss_weights or {})})
        require_positive("model", width=width, head_width=head_width, hidden=min(hidden, default=1))
        self.save_hyperparameters()

    def build_layers(self, data: dict[str, Any]) -> int:
        shape = self.hparams["hidden"], self.hparams["width"], self.hparams["head_width"]
        self.views: Any = nn.ModuleList(_View(inputs, *shape) for inputs in self.widths)
        return shape[2] * len(self.widths)

    def code(self, view: int, values: Tensor) -> Tensor:
        return unit(self.views[view].head(self.views[view].encoder(values)))

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        ((view, values),) = self.scaled(batch).items()
        code, error = self.views[view](values)
        outputs = {"codes": unit(self.views[view].head(code))} if self.phase == "contrast" else {}
        return {"loss": self.weigh_terms({"reconstruction": error}, len(code)), **outputs}

    def forward(self, batch: Batch) -> Tensor:
        codes = self.embed(batch)[0].unflatten(1, (len(self.widths), -1))
        return self.logits(codes, batch.present, self.centres)

    def logits(self, codes: Tensor, present: Tensor, centres: Tensor) -> Tensor:
        """For codes [B, V, d]: a sample is compared with its own views' blocks of the centres [K, V d]."""
        blocks = enumerate(centres.chunk(len(self.widths), 1))
        apart = [squared_distances(codes[:, view], block) * present[:, view, None] for view, block in blocks]
        return -sum(apart[1:], apart[0]) / self.temperature
