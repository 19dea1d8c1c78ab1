"""What a clustering run records for its report."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment

from fedclust.data.readers.dataset import MultiView
from fedclust.data.scenarios import Share
from fedcv import Tensors
from fedcv.data.details import count_pairs, heat_map, scatter


def cluster_details(
    data: MultiView, shares: Sequence[Share], clusters: int, observed: Mapping[str, Tensors]
) -> dict[str, Any]:
    clients, views = ("Client", [share.name for share in shares]), [view.name for view in data.views]
    held = torch.stack([torch.from_numpy(share.present).sum(0) for share in shares])
    details = {"view_make_up": heat_map(clients, ("View", views), held, "Samples that have each view.")}
    if not observed:
        return details
    found = {name: torch.cat([part[name] for part in observed.values()]) for name in next(iter(observed.values()))}
    sites = torch.cat([torch.full_like(part["clusters"], number) for number, part in enumerate(observed.values())])
    numbers = [str(number) for number in range(clusters)]
    colourings = {
        "cluster": [numbers[number] for number in found["clusters"].tolist()],
        "views": ["+".join(v for v, has in zip(views, row, strict=True) if has) for row in found["present"].tolist()],
    }
    kind, names, of = ("Class", data.classes, "labels") if data.classes else ("Cluster", numbers, "clusters")
    counts = count_pairs(sites, found[of], (len(observed), len(names)))
    details["class_make_up"] = heat_map(("Client", list(observed)), (kind, names), counts, "Samples that were scored.")
    if data.classes:
        counts = count_pairs(found["labels"], found["clusters"], (len(names), clusters))
        matched = linear_sum_assignment(counts.numpy(), maximize=True)[1].tolist()
        order = matched + [number for number in range(clusters) if number not in matched]
        columns, note = ("Cluster", [numbers[n] for n in order]), "Clusters are in the order of their matched classes."
        details["confusion"] = heat_map(("Class", names), columns, counts[:, order], note)
        colourings["class"] = [names[label] if label >= 0 else "no label" for label in found["labels"].tolist()]
    if "experts" in found:
        usage = torch.stack([part["experts"].mean(0) for part in observed.values()])
        note = "The gate's mean weight, in per cent, for the expert that each client trained."
        details["experts"] = heat_map(("Client", list(observed)), ("Expert", clients[1]), 100 * usage, note)
    if "embedding" not in found:
        return details
    return details | {"embedding": scatter(found["embedding"], dict(colourings), "Samples of all clients.")}
