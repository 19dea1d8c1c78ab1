"""Assigning samples to clusters with a trained model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from fedclust.data.batches import Batch, Batches, select
from fedclust.data.readers import read_multiview
from fedclust.data.readers.categories import UNKNOWN, encoded, places_of, sources_of
from fedclust.data.readers.dataset import Layout, MultiView, View
from fedcv.data.tables import text_encoding
from fedcv.errors import listing, require, suggestion
from fedcv.system.console import say

if TYPE_CHECKING:
    from fedclust.models.client import ClusterClient

_BATCH = 4096


@torch.no_grad()
def assign_all(model: ClusterClient, samples: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's cluster, and that cluster's share of the softmax."""
    training = model.training
    model.eval()
    confidence, clusters = torch.cat(
        [model(move_data_to_device(batch, model.device)).softmax(1).cpu() for batch in Batches(samples, _BATCH)]
    ).max(1)
    model.train(training)
    return clusters.numpy(), confidence.numpy()


def tabulate(
    data: MultiView, present: np.ndarray, clusters: np.ndarray, confidence: np.ndarray
) -> dict[str, list[Any]]:
    views = ["+".join(view.name for view, has in zip(data.views, row, strict=True) if has) for row in present]
    return {
        "id": data.ids,
        "cluster": clusters.tolist(),
        "confidence": confidence.astype(float).round(4).tolist(),
        "views": views,
    }


def predict(model: ClusterClient, path: Path, layout: Layout) -> tuple[dict[str, list[Any]], list[str] | None]:
    """The table of assignments, and the data's labels."""
    trained, reading = model.description, model.description.get("reading", {})
    pairs = [view.partition("=")[::2] for view in layout.views or ()]
    layout = replace(
        layout,
        views=[name for name, _ in pairs] or None,
        skip_columns=layout.skip_columns or tuple(trained.get("skipped_columns", ())),
        keep_columns=(*layout.keep_columns, *reading.get("keep_columns", ())),
        missing_values=(*layout.missing_values, *reading.get("missing_values", ())),
        trained=trained,
        renamed={name.removesuffix(".csv"): then for name, then in pairs if then},
    )
    with text_encoding(reading.get("encoding"), unless_utf8=True):
        data = read_multiview(path, layout)
    data = replace(data, views=arrange_views(data, trained["views"], layout.renamed, path))
    for notice in data.notices:
        if "is left out" in notice or "ids are joined" in notice:
            say(f"{notice[0].upper()}{notice[1:]}.")
    for view in data.views:
        unknown = (
            f"{n}={text}"
            for n, texts in view.texts.items()
            for text in sorted({*texts[places_of(texts, view.kinds[n]) == UNKNOWN]})
        )
        if named := listing(unknown):
            say(f"In {view.name}, the model does not know {named}, which counts for nothing.")
    samples = select(data, np.arange(len(data)), data.present, model.takes_sparse)
    columns = tabulate(data, data.present, *assign_all(model, samples))
    return columns | ({"supervised": ["new"] * len(data)} if model.supervised else {}), data.labels


def arrange_views(data: MultiView, trained: list[dict[str, Any]], told: dict[str, str], path: Path) -> list[View]:
    """The data's views in the model's order and columns: as told or by name, and the rest by their columns."""
    names = [view["name"] for view in trained]
    known = listing(f"{view['name']} (width {view['width']})" for view in trained)
    complete = [view.width for view in data.views] == [view["width"] for view in trained]
    places: dict[str, int] = {}
    for view in data.views:
        name = told.get(view.name, view.name)
        same = [n for n, other in enumerate(names) if other == name] or [
            n for n, other in enumerate(names) if other.casefold() == name.casefold()
        ]
        require(
            same or view.name not in told,
            f"views: the model has no view {name}.{suggestion(name, names)} It has {listing(names)}.",
        )
        # The elements of a cell are named by position, which says nothing once some are missing.
        if same and (view.name in told or complete or "{" not in name):
            require(
                same[0] not in places.values(),
                f"{path}: two views are taken as the model's {name}. Choose with --views.",
            )
            places[view.name] = same[0]
    # Tables come in the order of their names, which is the model's only if its views are numbered.
    in_order = complete and all(places.get(view.name, n) == n for n, view in enumerate(data.views))
    in_order &= data.reading is None or all(name.rstrip("}")[-1].isdigit() for name in names)

    arranged = [View(name, np.zeros((0, 0)), np.zeros(len(data), bool)) for name in names]
    for position, view in enumerate(data.views):
        if view.name not in places:
            free = [number for number in range(len(names)) if number not in places.values()]
            fitting = [number for number in free if _fits(view, trained[number])]
            fitting = [position] if in_order and position in fitting else fitting
            require(
                fitting,
                f"{path}: {view.name} has width {view.width} and columns that fit no view of the model. "
                f"Its views are {known}. Choose views with --views, and say which is which as in 'new=trained'.",
            )
            require(
                len(fitting) == 1,
                f"{path}: it is unclear which of the model's views {view.name} is: {known}. "
                f"Say which, as in --views '{view.name}={names[fitting[0]]}'.",
            )
            places[view.name] = fitting[0]
        target = trained[places[view.name]]
        if view.columns is not None and target["columns"]:
            kinds = target.get("kinds", {})
            view = encoded(view, sources_of(target["columns"], kinds), kinds)
        require(
            view.width == target["width"],
            f"{path}: {view.name} has width {view.width}, which does not fit the model. Its views are {known}.",
        )
        arranged[places[view.name]] = view
    return arranged


def _fits(view: View, target: dict[str, Any]) -> bool:
    """Whether it has the trained view's columns, apart from text that the model left out; or its width, if unnamed."""
    if view.columns is None or not target["columns"]:
        return view.width == target["width"]
    ours, theirs = (
        set(map(str.casefold, sources_of(columns, kinds)))
        for columns, kinds in ((view.columns, view.kinds), (target["columns"], target.get("kinds", {})))
    )
    return theirs <= ours <= theirs | set(map(str.casefold, view.texts))
