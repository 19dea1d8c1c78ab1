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
from fedclust.data.readers.columns import sources_of
from fedclust.data.readers.dataset import Layout, MultiView, View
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
    layout = replace(layout, skip_columns=layout.skip_columns or tuple(model.description.get("skipped_columns", ())))
    pairs = [view.partition("=")[::2] for view in layout.views or ()]
    kinds = {
        name.casefold(): kind for view in model.description["views"] for name, kind in view.get("kinds", {}).items()
    }
    layout = replace(layout, views=[n for n, _ in pairs] or None, known_widths=tuple(model.widths), known_kinds=kinds)
    data = read_multiview(path, layout)
    told = {name.removesuffix(".csv"): trained for name, trained in pairs if trained}
    data = replace(data, views=arrange_views(data, model.description["views"], told, path))
    samples = select(data, np.arange(len(data)), data.present, model.takes_sparse)
    columns = tabulate(data, data.present, *assign_all(model, samples))
    return columns | ({"supervised": ["new"] * len(data)} if model.supervised else {}), data.labels


def arrange_views(data: MultiView, trained: list[dict[str, Any]], told: dict[str, str], path: Path) -> list[View]:
    """The data's views in the model's order: as told, by name, by position if all are there, or else by width."""
    names, widths = [view["name"] for view in trained], [view["width"] for view in trained]
    data = replace(data, views=[_with_categories(view, trained, told.get(view.name, view.name)) for view in data.views])
    complete = [view.width for view in data.views] == widths
    # The elements of a cell are named by position, which says nothing once some are missing.
    by_name = all(view.name in names and (complete or "{" not in view.name) for view in data.views)
    arranged = [View(name, np.zeros((0, 0)), np.zeros(len(data), bool)) for name in names]
    for position, view in enumerate(data.views):
        if (name := told.get(view.name, view.name if by_name else None)) is not None:
            require(
                name in names, f"views: the model has no view {name}.{suggestion(name, names)} It has {listing(names)}."
            )
            fitting = [names.index(name)]
        else:
            fitting = [position] if complete else [number for number, width in enumerate(widths) if width == view.width]
        known = listing(f"{name} (width {width})" for name, width in zip(names, widths, strict=True))
        require(
            fitting and widths[fitting[0]] == view.width,
            f"{path}: {view.name} has width {view.width}, which does not fit the model. Its views are {known}.",
        )
        require(
            len(fitting) == 1 and not arranged[fitting[0]].present.any(),
            f"{path}: it is unclear which of the model's views {view.name} is: {known}. "
            f"Say which, as in --views '{view.name}={names[fitting[0]]}'.",
        )
        columns = trained[fitting[0]]["columns"]
        if columns and view.columns and columns != view.columns:
            ours, theirs = ([column.casefold() for column in side] for side in (columns, view.columns))
            missing = [column for column in columns if column.casefold() not in theirs]
            require(not missing, f"{path}: {view.name} lacks the column {listing(missing)}, which the model has.")
            view = replace(view, values=view.values[:, [theirs.index(column) for column in ours]])
        arranged[fitting[0]] = view
    return arranged


def _with_categories(view: View, trained: list[dict[str, Any]], name: str) -> View:
    """The view in the columns of a trained one that has its table's columns, whichever categories occur here."""
    columns = [column.casefold() for column in view.columns or ()]
    sources = [source.casefold() for source in sources_of(view.columns or [], view.kinds)]
    held = {*sources, *(source.casefold() for source in view.kinds)}
    for target in sorted(trained, key=lambda target: target["name"] != name):
        wanted = [source.casefold() for source in sources_of(target["columns"] or [], target.get("kinds", {}))]
        if not wanted or not set(wanted) <= held or (target["name"] != name and set(wanted) != held):
            continue
        if target["columns"] == view.columns or (len(wanted) == len(columns) and "kinds" not in target):
            break
        values = np.full((len(view.values), len(wanted)), np.nan, np.float32)
        for place, (column, source) in enumerate(zip(target["columns"], wanted, strict=True)):
            if column.casefold() in columns:
                values[:, place] = view.values[:, columns.index(column.casefold())]
            elif source in sources:
                as_numbers = source in columns and not np.isnan(view.values[view.present, columns.index(source)]).all()
                require(
                    not as_numbers and column.casefold() != source,
                    f"In {view.name}, {source} holds numbers for some samples and categories for others. "
                    "Write it alike everywhere.",
                )
                values[:, place] = 0 * view.values[:, sources.index(source)]
        if unknown := sorted(set(columns) - {column.casefold() for column in target["columns"]}):
            say(f"In {view.name}, the model does not know {listing(unknown)}, which counts for nothing.")
        return replace(view, values=values, columns=target["columns"], kinds=target.get("kinds", {}))
    return view
