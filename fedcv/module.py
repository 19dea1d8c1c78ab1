"""The base class of clients whose loss is a weighted sum of named terms."""

import os
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fedcv.errors import FedCVError, require, require_non_negative


class Exportable(NamedTuple):
    """A model on its way to ONNX.

    Attributes:
        module: From the inputs to a tuple of the outputs. Each has the batch first.
        examples: From a batch size to inputs by name, which are drawn at random, but resemble real ones.
        outputs: Their names.
        about: JSON values for the file's metadata, with a description of each of the ``inputs``.
        notices: What the user must do outside the file.
    """

    module: nn.Module
    examples: Callable[[int], dict[str, Tensor]]
    outputs: list[str]
    about: dict[str, Any]
    notices: list[str]


class ClientModule(LightningModule):
    """A LightningModule that names its loss terms. Each is logged, and weighted from ``loss_weights``.

    Args:
        loss_weights: Weights by term name, for the module's terms and the callbacks' alike. The default is 1.
    """

    terms: ClassVar[tuple[str, ...]] = ()
    """The names that ``loss_terms`` may return."""

    needs: tuple[str, ...] = ()
    """What a callback must list in its ``provides``."""

    local_tensors: tuple[str, ...] = ()
    """The parameters and buffers that each client keeps to itself, whatever the method."""

    headline_scores: ClassVar[tuple[str, ...]] = ()
    """The progress bar shows the first of these that the run has."""

    def __init__(self, loss_weights: dict[str, float] | None = None) -> None:
        super().__init__()
        self.loss_weights = dict(loss_weights or {})
        require_non_negative("model.loss_weights", **self.loss_weights)
        self.description: dict[str, Any] = {}
        """What the data module's ``describe`` said."""
        self.run_notes: dict[str, Any] = {}
        """JSON values that a finished run stores with the model, such as its privacy, and a timeline's settings."""
        self.client = ""
        """The client whose model this is, if ``load_model`` was given one."""

    def configure_model(self) -> None:
        self.build_once(getattr(self.trainer.datamodule, "describe", dict)())  # type: ignore[attr-defined]

    def build_once(self, data: dict[str, Any]) -> None:
        if not self.description:
            self.build(data)
            self.description = data
        require(self.description == data, f"This {type(self).__name__} was built for other data. Create a new one.")

    def build(self, data: dict[str, Any]) -> None:
        """Create the layers that depend on the data. ``fit`` and ``load_model`` call it with the data's description."""

    def architecture(self) -> tuple[str, ...]:
        """The hyper-parameters that a run must have in common with the model that it starts from."""
        return ()

    def check_origin(self, data: dict[str, Any]) -> None:
        """Refuse to start from a model whose data had this description, if its weights would mean something else."""

    def inherit(self, tensors: dict[str, Tensor], data: dict[str, Any]) -> dict[str, Tensor]:
        """Some or all tensors of such a model, rearranged for this one: for instance, with the head's rows by class."""
        return tensors

    def predict(self, path: str | os.PathLike) -> dict[str, list[Any]]:
        """The answers for a file or folder of new data, as columns. ``fedcv predict`` writes them."""
        raise FedCVError(f"{type(self).__name__} has no predict.")

    def evaluate(self, path: str | os.PathLike, run_dir: str | os.PathLike | None = None) -> dict[str, Any]:
        """The scores on labelled data, as JSON values. Those ``by_class`` and so on are dicts of such dicts.

        ``run_dir`` is the model's run, if the clients' own layers are to count.
        """
        raise FedCVError(f"{type(self).__name__} has no evaluate.")

    def exportable(self) -> Exportable:
        """The model as a function of tensors, for ``fedcv export``."""
        raise FedCVError(f"{type(self).__name__} has no exportable.")

    def extras(self) -> dict[str, Tensor]:
        """Tensors to save with the model, besides its parameters and buffers."""
        return {}

    def load_extras(self, tensors: dict[str, Tensor]) -> None:
        """Take those, or the tensors that callbacks added to the global model."""

    def extras_at_site(self, states: Iterable[tuple[int, dict[str, dict[str, Tensor]]]]) -> dict[str, Tensor]:
        """More of those, which never travel: for the model that a site saves, from its clients' ids and states."""
        return {}

    def observe(self, batch: Any) -> dict[str, Tensor]:
        """Tensors with a row for each sample of a test batch. After a run, the data module's ``details`` gets them."""
        return {}

    def embed(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The batch's embeddings [B, d] and labels [B]. A sample without a label has −1."""
        raise NotImplementedError

    def loss_terms(self, batch: Any, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        embedding, labels = self.embed(batch)
        loss = self.weigh_terms(self.loss_terms(batch, embedding, labels), len(embedding))
        return {"loss": loss, "embedding": embedding, "labels": labels}

    def weigh_terms(self, terms: dict[str, Any], samples: int) -> Any:
        """Log the terms of a batch, and return their weighted sum."""
        for name, term in terms.items():
            self.log(f"loss/{name}", term, batch_size=samples)
        return sum(self.loss_weights.get(name, 1.0) * term for name, term in terms.items())


def require_embedding(model: LightningModule, needed_by: str, *attributes: str) -> None:
    """Refuse a module that lacks ``embed``, or one of the further attributes that a callback needs."""
    for name in ("embed", *attributes):
        require(
            hasattr(model, name) and not isinstance(getattr(model, name), nn.Module),  # a layer may be called embed
            f"{needed_by} works on embeddings, and {type(model).__name__} has no {name} to use. It needs a method "
            "embed(batch) that returns (embeddings, labels)" + "".join(f", and {a}" for a in attributes) + ".",
        )
