"""Each sample's cluster at the end of a run. It is made at the sample's site, and is not a message."""

from typing import Any

import numpy as np

from fedclust.data.batches import select
from fedclust.data.holdings import present_in
from fedclust.data.readers.dataset import MultiView
from fedclust.data.scenarios import Share
from fedclust.models.client import ClusterClient
from fedclust.serving.prediction import assign_all, tabulate
from fedcv import Tensors


def assignments(
    model: ClusterClient, data: MultiView, shares: list[Share], told: dict[str, Tensors], site: str
) -> dict[str, list[Any]]:
    """The columns of assignments.csv. Clients with one view each were ``told`` the clusters, and share a ``site``."""
    sites, clusters, confidence = np.full(len(data), site, object), np.empty(len(data), int), np.empty(len(data))
    for share in shares:
        if model.is_vertical:
            clusters[share.rows], confidence[share.rows] = (
                told[share.name][n].cpu() for n in ("cluster", "confidence")
            )
        else:
            samples, sites[share.rows] = select(data, share.rows, share.present, model.takes_sparse), share.name
            clusters[share.rows], confidence[share.rows] = assign_all(model, samples)
    return tabulate(data, present_in(data, shares), clusters, confidence) | {"site": sites.tolist()}
