"""Scoring a stored model's clusters against labels."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from fedclust import metrics
from fedcv import limits
from fedcv.data.tables import natural_key
from fedcv.errors import require


def score_clusters(
    columns: dict[str, list[Any]], labels: list[str] | None, count: int, known: list[str]
) -> dict[str, Any]:
    """Clusters are matched to the labels once, for all samples. ``known`` has the labels of the training data."""
    require(labels and any(labels), "This data has no labels to score against. Name them with --labels.")
    assert labels is not None
    classes, rows = sorted(set(labels) - {""}, key=natural_key), [row for row, label in enumerate(labels) if label]
    limits.CLUSTERS.check("--labels", len(classes))
    places = {name: number for number, name in enumerate(classes)}
    targets, clusters = torch.tensor([places[labels[r]] for r in rows]), torch.tensor(columns["cluster"])[rows]
    found: dict[str, Any] = {}
    for name, kind in metrics.AGAINST_LABELS.items():
        metric = kind(count, len(classes))
        metric.update(clusters, targets)
        found[name] = float(metric.compute())
    matched = dict(zip(*(part.tolist() for part in linear_sum_assignment(metric.table.numpy(), True)), strict=True))
    right = np.array([matched.get(cluster, -1) for cluster in clusters.tolist()]) == targets.numpy()
    found["samples"] = len(rows)
    for key, column in (("by_class", labels), ("by_views", columns["views"])):
        names = np.array(column, object)[rows]
        parts = {name: right[names == name] for name in sorted(set(names), key=natural_key)}
        found[key] = {name: {"acc": float(part.mean()), "samples": len(part)} for name, part in parts.items()}
    found["clusters"] = {classes[target]: cluster for cluster, target in matched.items()}
    tally = Counter(labels)
    found["unknown_labels"] = {name: tally[name] for name in classes if known and name not in known}
    return found | ({"unlabelled": tally[""]} if tally[""] else {})
