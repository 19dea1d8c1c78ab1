"""What every clustering client has: scaled views, an embedding that all sites share, and cluster centres in it."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from fedclust import metrics
from fedclust.data.batches import Batch
from fedclust.data.holdings import BY_VIEW, Holding
from fedclust.data.readers.dataset import Layout, Several
from fedclust.serving import prediction
from fedclust.serving.evaluation import score_clusters
from fedclust.serving.exported import exportable
from fedcv import limits
from fedcv.errors import listing, require
from fedcv.module import ClientModule, Exportable
from fedcv.serving.loading import as_scored
from fedcv.storage.finished import FinishedRun


class Scaler(nn.Module):
    """Standardises one view with the federation's statistics."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.scale).nan_to_num(0.0)  # an empty cell takes the mean


class ClusterClient(ClientModule):
    """The base of clustering clients. A subclass writes ``build_layers``, ``represent``, ``parts`` and its training.

    The buffers ``scalers`` and ``centres`` [K, d] are set by the server. Until it has, the centres are zeros.

    Args:
        num_clusters: How many clusters. With ``None``, as many as the data has classes.
        temperature: Divides the cosines to the centres, which gives the logits.
        loss_weights: Weights by term of the loss. The default is 1.
    """

    needs: tuple[str, ...] = ("scaled views", "cluster centres")
    headline_scores = ("acc", "supervised/acc", "silhouette")
    takes_sparse: ClassVar[bool] = False
    """Whether a view that was stored as a sparse matrix may come in batches as sparse tensors."""
    holding: ClassVar[Holding] = "samples"
    """How the data module lays out the samples and views among clients."""
    joins_views: ClassVar[bool] = False
    """Whether it takes one view at each client in place of that, where no site has several."""
    trains_on_complete: ClassVar[bool] = False
    """Whether its training batches have only the samples with every view."""
    centres: Tensor
    answers: dict[str, Tensor]
    """In a vertical run, at a client: its samples' ``cluster`` [N], and whether each is ``counted`` here [N]."""

    def __init__(self, num_clusters: int | None, temperature: float, loss_weights: dict[str, float] | None) -> None:
        super().__init__(loss_weights)
        require(
            num_clusters is None or 2 <= num_clusters <= limits.CLUSTERS.most,
            f"model.num_clusters must be from 2 to {limits.CLUSTERS.most}, not {num_clusters}.",
        )
        self.num_clusters, self.temperature = num_clusters or 0, temperature

    def build(self, data: dict[str, Any]) -> None:
        require("views" in data, f"{type(self).__name__} needs multi-view data: start from --config multiview.")
        classes = len(data["classes"])
        require(self.num_clusters or classes > 1, "The data has no labels to count: set --model.num_clusters.")
        require(
            classes <= limits.CLUSTERS.most,
            f"The labels have {classes} values. If they are not classes, set data.labels none.",
        )
        self.num_clusters = clusters = self.num_clusters or classes
        self.widths: list[int] = [view["width"] for view in data["views"]]
        self.supervised: bool = data["supervised"]
        self.scalers = nn.ModuleList(Scaler(width) for width in self.widths)
        self.embedding_dim = self.build_layers(data)
        self.register_buffer("centres", torch.zeros(clusters, self.embedding_dim))
        self.balance = metrics.Balance(clusters)
        scores = metrics.AGAINST_LABELS
        self.scores = nn.ModuleDict({name: metric(clusters, classes) for name, metric in scores.items() if classes})

    def build_layers(self, data: dict[str, Any]) -> int:
        """Create the layers for ``self.widths`` and ``self.num_clusters``, and return the embedding's width."""
        raise NotImplementedError

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        """Unit embeddings [B, d] of scaled views, using just those that ``present`` [B, V] marks."""
        raise NotImplementedError

    def parts(self, views: Collection[int], phase: str) -> tuple[list[str], list[str]]:
        """Name the layers that a client with these views trains in a phase, and those that it only reads."""
        raise NotImplementedError

    @property
    def has_centres(self) -> bool:
        return bool(self.centres.any())

    @property
    def is_vertical(self) -> bool:
        """Whether each client of its run has one view, so that the server works out the clusters, and tells them."""
        return self.description.get("holding") in BY_VIEW

    @property
    def found_clusters(self) -> int:
        """``num_clusters``, or fewer if the run has chosen the count."""
        return self.num_clusters

    def is_table(self, view: int) -> bool:
        """Whether a view's columns have names."""
        return bool(self.description["views"][view]["columns"])

    def scaled(self, batch: Batch) -> dict[int, Tensor]:
        return {view: self.scalers[view](values) for view, values in batch.views.items()}

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.represent(self.scaled(batch), batch.present), batch.labels

    def forward(self, batch: Batch) -> Tensor:
        """Logits over the clusters [B, K]."""
        return self.embed(batch)[0].float() @ self.centres.T / self.temperature

    def predict(
        self,
        path: str | os.PathLike,
        views: list[str] | str | None = None,
        labels: str | None = None,
        mask: str | None = None,
        id_column: str | None = None,
        samples_in: str | None = None,
        skip_columns: Several = None,
        keep_columns: Several = None,
        skip_rows: Several = None,
        missing_values: Several = None,
    ) -> dict[str, list[Any]]:
        """The cluster of each sample in a data set, from whichever of the model's views it has.

        The options are the data module's. A view may be given as "NAME=TRAINED", to say which of the model's it is.
        """
        layout = Layout.of(
            views, labels, mask, id_column, samples_in, skip_columns, keep_columns, skip_rows, missing_values
        )
        return prediction.predict(self, Path(path), layout)[0]

    def evaluate(
        self, path: str | os.PathLike, run_dir: str | os.PathLike | None = None, **layout: Any
    ) -> dict[str, Any]:
        """ACC, NMI, ARI and purity on a labelled data set. The options are those of ``predict``.

        Each sample has all the views that the file gives it. The result also has ``samples``, the ACC ``by_class`` and
        ``by_views``, the ``clusters`` that the labels were matched to, and ``unknown_labels``, which training lacked.
        """
        with as_scored(self, None if run_dir is None else FinishedRun.of(run_dir), None):
            columns, labels = prediction.predict(self, Path(path), Layout.of(**layout))
        return score_clusters(columns, labels, self.found_clusters, self.description["classes"])

    def exportable(self) -> Exportable:
        return exportable(self)

    def check_origin(self, data: dict[str, Any]) -> None:
        then, now = (
            [[view[key] for key in ("name", "width", "columns")] for view in d["views"]]
            for d in (data, self.description)
        )
        names = [listing(f"{name} (width {width})" for name, width, _ in views) for views in (then, now)]
        require(names[0] == names[1], f"its views were {names[0]}, and are {names[1]}")
        for one, other in zip(then, now, strict=True):
            require(one == other, f"the view {one[0]} had other columns, or had them in another order")

    def observe(self, batch: Batch) -> dict[str, Tensor]:
        if self.is_vertical:
            counted, clusters = (self.answers[name][batch.rows] for name in ("counted", "cluster"))
            found = {"clusters": clusters.long(), "labels": batch.labels, "present": batch.present}
            return {name: values[counted] for name, values in found.items()}
        embedding, labels = self.embed(batch)
        return {"embedding": embedding, "clusters": self(batch).argmax(1), "labels": labels, "present": batch.present}

    def log_scores(self, clusters: Tensor, labels: Tensor) -> None:
        self.balance.update(clusters, self.found_clusters)
        self.log("balance", self.balance)
        for name, metric in self.scores.items():
            assert isinstance(metric, Metric)
            metric.update(clusters, labels)
            self.log(name, metric)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        if not self.is_vertical:
            self.score(batch)
        elif self.answers and len((found := self.observe(batch))["clusters"]):
            self.log_scores(found["clusters"], found["labels"])

    def score(self, batch: Batch) -> None:
        if not self.has_centres:
            return
        clusters, views = self(batch).argmax(1), self.scaled(batch)
        centres = self.centres[: self.found_clusters]
        self.log_scores(clusters, batch.labels)
        self.log("silhouette", metrics.silhouette(self.represent(views, batch.present), centres).mean())

        # How often two views of one sample, each taken alone, fall in the same cluster.
        if len(views) > 1:
            votes = torch.zeros(len(clusters), self.num_clusters, device=self.device)
            for view in views:
                alone = batch.present & (torch.arange(len(self.widths), device=self.device) == view)
                nearest = (self.represent({view: views[view]}, alone).float() @ centres.T).argmax(1)
                votes += nn.functional.one_hot(nearest, self.num_clusters) * alone[:, view, None]
            if pairs := int((votes.sum(1) * (votes.sum(1) - 1)).sum()):
                self.log("agreement", (votes * (votes - 1)).sum() / pairs, batch_size=pairs)
