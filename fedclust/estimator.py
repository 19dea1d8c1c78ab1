"""The default clustering recipe as a scikit-learn estimator."""

import logging
import math
import pkgutil
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from fedclust.cca import CCAClient
from fedclust.data.batches import Batches, select
from fedclust.data.module import MultiViewDataModule
from fedclust.data.profiles import describe_clusters
from fedclust.data.readers.dataset import MultiView
from fedclust.data.readers.memory import as_views, read_views
from fedclust.serving.prediction import arrange_views
from fedcv import FedCVError, Phase, Trainer
from fedcv.errors import require
from fedcv.run.configs import read_config, shipped_configs
from fedcv.system import console

_ROWS_AT_ONCE = 4096
_ONE_AT_A_TIME = threading.Lock()  # a run seeds the global generators


class MultiViewClustering(ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin, BaseEstimator):
    """Clusters samples that are described in several views, with the recipe that ``fedcv fit --config multiview`` runs.

    X is a list of views: arrays, sparse matrices or data frames, whose row i is sample i. A row of NaN says that the
    sample lacks that view, and a single NaN in a dense view is an empty cell. Columns need no scaling, and a frame's
    may hold categories or dates. One matrix in place of the list is a single view. New samples may have ``None`` for
    a view. It warns if the clusters are doubtful, or if a column of text is left out.

    Args:
        n_clusters: How many clusters, or "auto" to choose from 2 to 50.
        components: How many principal components are kept of each view. By default as in ``method/cca``.
        random_features: How many Fourier features stand for the kernel, likewise. With 0 it is linear, and faster.
        random_state: The run's seed, or a generator to draw that from.

    Attributes:
        labels_: Each sample's cluster [N].
        n_clusters_: How many clusters there are.
        profiles_: For each cluster its ``size``, and the ``columns`` that set it apart, as view, name and distance from
            the mean in standard deviations.
        findings_: What a run's summary has under ``clustering``, such as ``stability`` and ``count_evidence``.
        remarks_: The same in words, by topic.
        model_: The ``CCAClient``, which ``fedcv.save_model`` stores.
        n_features_in_: The columns of all views together.
    """

    def __init__(
        self,
        n_clusters: int | Literal["auto"] = "auto",
        *,
        components: int | None = None,
        random_features: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.components = components
        self.random_features = random_features
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None, sites: Any = None) -> Self:
        """Find the clusters. ``y`` is never read. With each row's site [N], it simulates a federation of those."""
        count, views = self.n_clusters, as_views(X)
        valid = count == "auto" or (isinstance(count, Integral) and count > 0)
        require(valid, f"n_clusters must be 'auto' or a whole number above 0, not {count!r}.")
        data = read_views(views)
        require(len(data) > 2, f"n_samples={len(data)} is too few to cluster.")
        module = _Given(replace(data, sites=_site_names(sites, len(data))))
        try:
            with _ONE_AT_A_TIME, _silenced():
                self.model_, summary = self._run(module)
        except FedCVError as error:
            raise FedCVError(_in_own_words(str(error))) from None
        self.n_clusters_ = self._n_features_out = 1 if count == 1 else self.model_.found_clusters
        self.n_features_in_ = sum(view.shape[1] for view in views)
        self.findings_, self.remarks_ = summary.get("clustering", {}), summary["remarks"]
        self.labels_ = self._scores(module.data).argmax(1)
        self.profiles_ = describe_clusters(module.data, module.data.present, self.labels_, self.n_clusters_)
        left_out = [notice for notice in module.data.notices if "is left out" in notice]
        for doubt in filter(None, [self.remarks_.get("warning"), *left_out]):
            warnings.warn(f"{doubt[0].upper()}{doubt[1:]}.", stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each sample's cluster [N], from whichever views it has."""
        return self._scores(self._arranged(X)).argmax(1)

    def transform(self, X: Any) -> np.ndarray:
        """Each sample's score for each cluster [N, K], at unit length. The highest is that of its cluster."""
        return self._scores(self._arranged(X))

    def _run(self, data: MultiViewDataModule) -> tuple[CCAClient, dict[str, Any]]:
        recipe = read_config(shipped_configs()["method/cca"])
        sizes = {name: size for name in ("components", "random_features") if (size := getattr(self, name)) is not None}
        count = "auto" if self.n_clusters == "auto" else max(2, int(self.n_clusters))
        model = CCAClient(count, **recipe["model"].get("init_args", {}) | sizes)  # type: ignore[arg-type]
        if self.n_clusters == 1:  # there is nothing to find, and the model only reads new samples
            data.setup("fit")
            model.build_once(data.describe())
            return model.eval(), {"remarks": {}}
        options, state = recipe["trainer"], self.random_state
        callbacks = [pkgutil.resolve_name(c["class_path"])(**c.get("init_args", {})) for c in options["callbacks"]]
        trainer = Trainer(
            **options | {"phases": [Phase(**phase) for phase in options["phases"]], "callbacks": callbacks},
            seed=int(state if isinstance(state, Integral) else check_random_state(state).randint(2**31)),
            accelerator="cpu",
            enable_progress_bar=False,
            state_memory_mb=math.inf,
        )
        summary = trainer.fit(model, data)
        return model.eval(), summary

    def _arranged(self, X: Any) -> MultiView:
        check_is_fitted(self)
        views, trained = as_views(X), self.model_.description["views"]
        require(
            len(views) == len(trained),
            f"X has {len(views)} views, and had {len(trained)} in fit. Give None for a view that no sample has.",
        )
        for view, then in zip(views, trained, strict=True):
            by_name = isinstance(view, pd.DataFrame) and then["columns"]
            if view is not None and not by_name and view.shape[1] != then["width"]:
                raise FedCVError(
                    f"{then['name'] if len(views) > 1 else 'X'} has {view.shape[1]} features, but "
                    f"{type(self).__name__} is expecting {then['width']} features as input."
                )
        data = read_views(views, trained)
        return replace(data, views=arrange_views(data, trained, {}, Path("X")))

    @torch.no_grad()
    def _scores(self, data: MultiView) -> np.ndarray:
        samples = select(data, np.arange(len(data)), data.present, sparse=True)
        scores = torch.cat([self.model_(batch) for batch in Batches(samples, _ROWS_AT_ONCE)])
        return torch.nn.functional.normalize(scores[:, : self.n_clusters_], dim=1).numpy()


class _Given(MultiViewDataModule):
    def __init__(self, data: MultiView) -> None:
        super().__init__()
        self._given = data

    def read(self) -> MultiView:
        return self._given


def _site_names(sites: Any, samples: int) -> list[str]:
    if sites is None:
        return ["X"] * samples
    sites = np.asarray(sites, object)
    require(sites.shape == (samples,), f"sites needs one name for each of {samples} rows, and has shape {sites.shape}.")
    require(not pd.isna(sites).any(), f"sites has no name for row {pd.isna(sites).argmax()}.")
    return list(map(str, sites))


def _in_own_words(message: str) -> str:
    """An error of the run, without the names of the command's options."""
    message = message.replace("model.num_clusters", "n_clusters").replace("model.", "").removeprefix("model: ")
    return message.partition(" Give a client both")[0].replace(" with data.views", " of X")


@contextmanager
def _silenced() -> Iterator[None]:
    """What a run would say is in its summary too."""
    log = logging.getLogger("fedcv")
    before, console.quiet, log.disabled = (console.quiet, log.disabled), True, True
    try:
        yield
    finally:
        console.quiet, log.disabled = before
