"""Scoring a stored model on labelled clips."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.data.tables import spelling_key
from fedcv.engine.seeds import derive_seed
from fedcv.errors import listing, require, require_choice
from fedcv.serving.loading import as_scored
from fedcv.storage.finished import FinishedRun
from fedcv.system.console import say
from fedcv.video.io.layouts import JUNK, read_and_say
from fedcv.video.io.manifest import Clip, distinct
from fedcv.video.io.names import Names, resolve
from fedcv.video.models.client import ClipClient
from fedcv.video.retrieval import Average, Items, rank

_RANKS = (1, 5, 10)

Scores = Callable[[Tensor, Tensor], dict[str, float]]
"""From all clips' outputs, and which of them count [N]."""


class Scoring:
    """Labelled clips, and the model's outputs for them.

    Args:
        run_dir: The model's run. With it, clips are scored as that run scored its own: see ``as_scored``.
        camera: The camera of all the clips.
        split: train, val, test or all. By default test, if the data marks any clip so.
        subjects: Only these people's clips.
        calibrate: Fit a norm to the clips of each camera that has none. By default, if the run did so.

    Attributes:
        outputs: [clips, answers or embedding].
        uncalibrated: The same without the norms that were fitted to these clips, if any were.
        seen: The cameras that trained, if the run is at hand.
        facts: What was left out, and which models were used.
    """

    def __init__(
        self,
        model: ClipClient,
        path: str | os.PathLike,
        run_dir: str | os.PathLike | None = None,
        camera: str | None = None,
        skip_unreadable: bool | None = None,
        split: str | None = None,
        subjects: Names = None,
        calibrate: bool | None = None,
    ) -> None:
        self._run = run = None if run_dir is None else FinishedRun.of(run_dir)
        self.model, self.facts, self.as_in_run = model, dict[str, Any](), run is not None
        layout, clips = read_and_say(path := Path(path).expanduser(), labelled=False)
        if layout == "loose clips" and all(clip.path.parents[1] == path.absolute() for clip in clips):
            clips = [replace(clip, label=clip.path.parent.name) for clip in clips]
        chosen = self._choose(clips, path, split, subjects)
        self.footage = footage = model.read(chosen, camera, skip_unreadable)
        self.clips = footage.clips
        if len(self.clips) < len(chosen):
            self.facts["unreadable"] = len(chosen) - len(self.clips)
        self.seen = [name for name in footage.by_camera if self._clients_of(name)]
        if run and run.keeps_at_sites and self.seen:
            say("The clients' own layers are at their sites, so their cameras are scored with the global model.")

        require(
            model.calibrates or not calibrate, "--calibrate needs a model that trained with --config method/calibrate."
        )
        if calibrate is None:
            remarks = run.summary.get("remarks", {}) if run else {}
            calibrate = "on their test clips" in remarks.get("calibration", "")
        new = {n: rows for n, rows in footage.by_camera.items() if not self._has_norm(n) and len(rows) > 1}
        fitted = {name: model.measure_norm(footage, rows) for name, rows in new.items()} if calibrate else {}
        self.uncalibrated = self._apply(quiet=True) if fitted else None
        known, model.cameras = model.cameras, model.cameras | fitted
        try:
            self.outputs = self._apply(quiet=False)
        finally:
            model.cameras = known
        if fitted:
            self.facts["calibrated"] = distinct(fitted)

    def _choose(self, clips: list[Clip], path: object, split: str | None, subjects: Names) -> list[Clip]:
        require_choice("evaluate", "split", split or "all", ("train", "val", "test", "all"))
        whole = len(clips)
        split = split or ("test" if any(clip.split == "test" for clip in clips) and not subjects else "all")
        clips = [clip for clip in clips if split in ("all", clip.split)]
        require(clips, f"{path} has no clips that are marked {split}.")
        people_are_labels = "protocol" in self.model.description
        person = attrgetter("label" if people_are_labels else "subject")
        if people := resolve(subjects, distinct(map(person, clips)), "--subjects", "subject"):
            clips = [clip for clip in clips if person(clip) in people]
        if len(clips) < whole:
            which = f"of {listing(people)}" if people else f"marked {split}; see --split"
            say(f"Scoring {len(clips)} of the {whole} clips: those {which}.")
        labelled = [clip for clip in clips if clip.label]
        require(labelled, f"No clip in {path} has a label. Give a manifest with a label column, or label/clip folders.")
        if len(labelled) < len(clips):
            self.facts["unlabelled"] = len(clips) - len(labelled)
        return [clip for clip in labelled if clip.label != JUNK or not people_are_labels]

    def _clients_of(self, camera: str) -> list[str]:
        clients = self._run.clients if self._run else ()
        return [name for name in clients if name.partition(", client ")[0] == f"camera {camera}"]

    def _has_norm(self, camera: str) -> bool:
        """Under FedBN a backbone's statistics are among a client's own layers."""
        run, clients = self._run, self._clients_of(camera)
        if camera in self.model.cameras or not (run and clients and self.model.on_pixels):
            return camera in self.model.cameras
        return any(name.endswith(".running_mean") for name in run.own_tensors(clients[0]))

    @torch.no_grad()
    def _apply(self, quiet: bool) -> Tensor:
        """As in the run, a training camera's clips are dealt among its clients."""
        model, outputs, order = self.model, [], []
        function = getattr(model, "answer", model)
        for camera, rows in self.footage.by_camera.items():
            clients: list[str | None] = [*self._clients_of(camera)] or [None]
            with model.at_camera(camera, quiet or self._has_norm(camera)):
                for number, client in enumerate(clients):
                    with as_scored(model, self._run, client) as personal:
                        batches = self.footage.batches(share := rows[number :: len(clients)])
                        outputs += [function(batch.to(model.device)).float().cpu() for batch in batches]
                    order += share
                    if personal and camera not in self.facts.setdefault("own_models", []):
                        self.facts["own_models"].append(camera)
        return torch.cat(outputs)[torch.tensor(order).argsort()]

    def groups(self, scores: Scores, as_in_the_run: Scores) -> dict[str, Any]:
        """The scores overall, by class and by camera; and ``as_in_the_run`` for seen and unseen cameras."""
        cameras, labels = (np.array([getattr(clip, name) for clip in self.clips]) for name in ("camera", "label"))
        found: dict[str, Any] = scores(self.outputs, torch.ones(len(labels), dtype=torch.bool))
        kinds, seen = [], np.isin(cameras, self.seen)
        if self._run and self._run.clients and "pool" not in self._run.clients and any(cameras):
            kinds = [("seen", self.outputs, seen), ("unseen", self.outputs, ~seen)]
        if self.uncalibrated is not None:
            kinds.append(("uncalibrated", self.uncalibrated, np.isin(cameras, self.facts["calibrated"])))
        for kind, outputs, chosen in kinds:
            part = as_in_the_run(outputs, torch.from_numpy(chosen)) if chosen.any() else {}
            found |= {f"{kind}/{name}": value for name, value in part.items()}
        for key, column in (("by_class", labels), ("by_camera", cameras)):
            parts = {name: scores(self.outputs, torch.from_numpy(column == name)) for name in distinct(column.tolist())}
            found[key] = {name: part for name, part in parts.items() if part}
        return found | self.facts


def action_scores(scoring: Scoring) -> dict[str, Any]:
    """A clip whose label the model does not know counts as wrong, and so does one that is too empty for an answer.

    A run scores each clip's likeliest class. Without a run, the answer unknown counts as wrong too.
    """
    classes, labels = scoring.model.classes, [clip.label for clip in scoring.clips]
    places = {spelling_key(name): row for row, name in enumerate(classes)} | {n: row for row, n in enumerate(classes)}
    targets = torch.tensor([places.get(label, places.get(spelling_key(label), -1)) for label in labels])
    for label, target in dict(zip(labels, targets.tolist(), strict=True)).items():
        if target >= 0 and classes[target] != label:
            say(f"The label {label!r} is taken as the model's {classes[target]!r}.")
    unknown = Counter(label for label, target in zip(labels, targets.tolist(), strict=True) if target < 0)
    require(
        (targets >= 0).any(),
        f"The model knows none of the labels {listing(distinct(unknown))}. Its classes are {listing(classes)}.",
    )

    likeliest = scoring.outputs[:, : len(classes)].argmax(1).tolist()
    empty = sorted(scoring.footage.unanswered([classes[number] for number in likeliest]))
    answered = targets.index_fill(0, torch.tensor(empty, dtype=torch.long), -1)

    def scores(logits: Tensor, chosen: Tensor, targets: Tensor = answered) -> dict[str, float]:
        logits, targets, doubts = logits[chosen], targets[chosen], {}
        if logits.shape[1] > len(classes):
            doubts["called_unknown"] = float((logits.argmax(1) == len(classes)).double().mean())
            logits = logits[:, : len(classes)] if scoring.as_in_run else logits
        first = logits.argmax(1) == targets  # BF16 logits often tie, and topk may then put another one first
        among = (logits.topk(min(5, len(classes))).indices == targets[:, None]).any(1)
        right = {"top1": float(first.double().mean()), "top5": float(among.double().mean())}
        return right | doubts | {"clips": len(targets)}

    known = {f"known/{name}": value for name, value in scores(scoring.outputs, targets >= 0).items()} if unknown else {}
    found = scoring.groups(scores, partial(scores, targets=targets)) | known
    found |= {"empty": [str(scoring.clips[row]) for row in empty]} if empty else {}
    return found | {"unknown_labels": {name: unknown[name] for name in distinct(unknown)}}


def reid_scores(scoring: Scoring, average: Average) -> dict[str, Any]:
    """Where the data marks no queries, every clip is one.

    The gallery is then every clip too; but for ``seen/`` and ``unseen/`` it is, as in a run, the training cameras'.
    """
    clips, official = scoring.clips, average == "trapezoid"
    require(all(clip.camera for clip in clips), "Re-identification is scored across cameras, and some clips name none.")
    marked = any(clip.role for clip in clips)
    identities, cameras = (torch.tensor([derive_seed(getattr(c, name)) for c in clips]) for name in ("label", "camera"))
    queries = torch.tensor([clip.role != "gallery" for clip in clips])
    gallery = torch.tensor([not marked or c.role == "gallery" or (c.role == "both" and official) for c in clips])

    def scores(embeddings: Tensor, chosen: Tensor, gallery: Tensor = gallery) -> dict[str, float]:
        # As junk, a clip outside the gallery is skipped, and the embeddings need no copy for each of many people.
        held, rows = Items(embeddings, identities.where(gallery, -1), cameras), chosen & queries
        precisions, firsts = rank(asked := Items(embeddings[rows], identities[rows], cameras[rows]), held, average)
        if not len(firsts):
            return {}
        found = {"mAP": float(precisions.mean()), **{f"cmc{k}": float((firsts <= k).double().mean()) for k in _RANKS}}
        return found | {"queries": len(firsts), "skipped": len(asked.identities) - len(firsts)}

    trained = torch.tensor([clip.camera in scoring.seen for clip in clips])
    of_the_run = gallery if marked or not trained.any() else trained
    found = scoring.groups(scores, partial(scores, gallery=of_the_run))
    require("mAP" in found, "No query can be scored: none has its identity in the gallery on another camera.")
    return found
