"""What a run notes of its clips, for whoever later applies its model."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv.video.encoders.latents import Latents
from fedcv.video.encoders.outliers import size_of
from fedcv.video.io.manifest import Clip, distinct
from fedcv.video.models.action import ActionClient
from fedcv.video.serving.empty import note_empty_classes
from fedcv.video.serving.timeline.settings import note_clips, note_threshold

Batches = Callable[[list[Clip]], Iterable[tuple[Tensor, Tensor]]]
"""From clips to their latents and labels."""


def notes_for_serving(
    model: LightningModule, train: list[Clip], val: list[Clip], latents: Latents, batches: Batches
) -> dict[str, Any]:
    """The size of features, the classes whose clips are empty, and a timeline's settings."""
    notes, footage = dict[str, Any](), latents.settings["encoder"]
    if not footage and (largest := max((size_of(latents.values[clip]) for clip in train), default=0)):
        notes["largest_feature"] = 2.0 ** math.ceil(math.log2(largest))  # rounded, so it is no clip's own value
    if isinstance(model, ActionClient) and train:
        notes["empty_classes"] = note_empty_classes(train, latents.values)
    if isinstance(model, ActionClient) and footage:
        notes["timeline"] = note_clips(train) | _threshold(model, val, batches)
    return notes


def _threshold(model: ActionClient, clips: list[Clip], batches: Batches) -> dict[str, float]:
    logits, labels = [], []
    for camera in distinct(clip.camera for clip in clips):
        with model.at_camera(camera, quiet=True), torch.no_grad():
            for latents, known in batches([clip for clip in clips if clip.camera == camera]):
                logits.append(model(latents))
                labels.append(known)
    return note_threshold(torch.cat(logits), torch.cat(labels)) if logits else {}
