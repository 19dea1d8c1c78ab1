"""What a video run records for its report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fedcv.data.details import count_pairs, heat_map, scatter
from fedcv.engine.message import Tensors
from fedcv.video.io.manifest import Clip, distinct
from fedcv.video.retrieval import Average, Items, rank

Observed = list[tuple[str, list[Clip], Tensors]]
"""For each site that was tested: seen, unseen or uncalibrated; its clips; and what the model made of them."""

_RANKS = 20


def make_up(clients: Mapping[str, Sequence[Clip]], classes: list[str]) -> dict[str, Any]:
    tallies = [Counter(clip.label for clip in clips) for clips in clients.values()]
    names = classes + [""] * any(tally[""] for tally in tallies)
    counts = torch.tensor([[tally[name] for name in names] for tally in tallies])
    note = "Training clips. A client's name gives its camera."
    return {
        "class_make_up": heat_map(("Client", list(clients)), ("Label", [n or "(none)" for n in names]), counts, note)
    }


def action_details(observed: Observed, classes: list[str]) -> dict[str, Any]:
    if not observed or "predicted" not in observed[0][2]:
        return {}
    units = {}
    for kind in {kind for kind, _, _ in observed}:
        clips, found = _joined(observed, kind)
        # Cameras that film one performance do not give independent clips. No performance spans two of these units.
        names = [repr((c.subject, c.label) if c.subject else (c.path.name, c.start, c.label)) for c in clips]
        right = Counter(name for name, hit in zip(names, found["predicted"] == found["labels"], strict=True) if hit)
        units[f"{kind}/top1"] = {name: [right[name], count] for name, count in Counter(names).items()}
    kind = "unseen" if "unseen/top1" in units else "seen"
    clips, found = _joined(observed, kind)
    counts = count_pairs(found["labels"], found["predicted"], (len(classes), len(classes)))
    where = f"Test clips of {kind} cameras."
    return {
        "units": dict(sorted(units.items())),
        "confusion": heat_map(("True", classes), ("Predicted", classes), counts, where),
        "embedding": scatter(found["embedding"], _colourings(clips), where),
    }


def reid_details(observed: Observed, rankings: Sequence[str], average: Average) -> dict[str, Any]:
    if not observed or "query" not in observed[0][2]:
        return {}
    clips, found = _joined(observed, *rankings)
    items = Items(found["embedding"], found["identities"], found["cameras"])
    curves, cameras = {}, {}
    for number, name in enumerate(rankings):
        gallery, firsts = Items(*(part[found["gallery"][:, number]] for part in items)), []
        for camera in distinct(clip.camera for clip in clips):
            asked = found["query"][:, number] & torch.tensor([clip.camera == camera for clip in clips])
            precisions, first = rank(Items(*(part[asked] for part in items)), gallery, average)
            firsts += first.tolist()
            if len(first) and name != "uncalibrated":
                cameras[camera] = {"mAP": float(precisions.mean()), "cmc1": float((first == 1).double().mean())}
        if firsts:
            curves[name] = [sum(first <= k for first in firsts) / len(firsts) for k in range(1, _RANKS + 1)]
    clips, found = _joined(observed, "seen", "unseen")
    return {
        "cmc": curves,
        "cameras": cameras,
        "embedding": scatter(found["embedding"], _colourings(clips), "Test clips of all cameras."),
    }


def _joined(observed: Observed, *kinds: str) -> tuple[list[Clip], Tensors]:
    parts = [(clips, found) for kind, clips, found in observed if kind in kinds]
    tensors = {name: torch.cat([found[name] for _, found in parts]) for name in parts[0][1]}
    return [clip for clips, _ in parts for clip in clips], tensors


def _colourings(clips: list[Clip]) -> dict[str, Sequence[str]]:
    return {"label": [clip.label for clip in clips], "camera": [clip.camera for clip in clips]}
