"""The base class of clients whose loss is a weighted sum of named terms."""

from typing import Any, ClassVar

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fedcv.errors import require, require_non_negative


class ClientModule(LightningModule):
    """A LightningModule that names its loss terms. Each is logged, and weighted from ``loss_weights``.

    Args:
        loss_weights: Weights by term name, for the module's terms and the callbacks' alike. The default is 1.
    """

    terms: ClassVar[tuple[str, ...]] = ()
    """The names that ``loss_terms`` may return."""

    headline_scores: ClassVar[tuple[str, ...]] = ()
    """The progress bar shows the first of these that the run has."""

    def __init__(self, loss_weights: dict[str, float] | None = None) -> None:
        super().__init__()
        self.loss_weights = dict(loss_weights or {})
        require_non_negative("model.loss_weights", **self.loss_weights)

    def embed(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The batch's embeddings [B, d] and labels [B]. A sample without a label has −1."""
        raise NotImplementedError

    def loss_terms(self, batch: Any, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        embedding, labels = self.embed(batch)
        terms = self.loss_terms(batch, embedding, labels)
        for name, term in terms.items():
            self.log(f"loss/{name}", term, batch_size=len(embedding))
        loss = sum(self.loss_weights.get(name, 1.0) * term for name, term in terms.items())
        return {"loss": loss, "embedding": embedding, "labels": labels}


def require_embedding(model: LightningModule, needed_by: str, *attributes: str) -> None:
    """Refuse a module that lacks ``embed``, or one of the further attributes that a callback needs."""
    for name in ("embed", *attributes):
        require(
            hasattr(model, name) and not isinstance(getattr(model, name), nn.Module),  # a layer may be called embed
            f"{needed_by} works on embeddings, and {type(model).__name__} has no {name} to use. It needs a method "
            "embed(batch) that returns (embeddings, labels)" + "".join(f", and {a}" for a in attributes) + ".",
        )
