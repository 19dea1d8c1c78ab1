"""A manifest of clips as a federation, with clients split by camera."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedcv.console import say
from fedcv.engine.sites import FederatedDataModule, Site
from fedcv.errors import listing, require, require_positive, require_rate
from fedcv.video.cache import default_cache_dir, digest
from fedcv.video.encoders import Encoder, MotionEncoder
from fedcv.video.latents import Latents, load_latents
from fedcv.video.manifest import Clip, distinct, read_manifest
from fedcv.video.splits import Names, Split, deal_clients, refuse_copies, split_clips

_log = logging.getLogger("fedcv")
_SCORING_BATCH = 128


class ClipDataModule(FederatedDataModule):
    """Clips from several cameras, listed in a CSV manifest. A batch is (latents [B, tokens, dimensions], labels [B]).

    Args:
        path: The manifest, or its folder. It has path, camera and label, and may have subject, split, start and end.
        num_clients: How many clients share the training cameras. By default, one a camera.
        unseen_cameras: Cameras that never train, and are scored with the global model.
        test_subjects: People who never train. By default the split column decides, or else test_fraction of the
            subjects is held out. [] lets the same people be in both sets.
        val_subjects: People held out for validation, on all cameras.
        test_fraction: The share held out when nothing else says what is: of subjects, or, without them, of each
            training camera's clips.
        batch_size: Clips in a training batch.
        encoder: The frozen encoder for videos and frame folders. By default, MotionEncoder.
        feature_frames: How many frames are taken from a .npy of features.
        cache_dir: Where latents are kept. By default $FEDCV_CACHE, or ~/.cache/fedcv.
    """

    def __init__(
        self,
        path: str | os.PathLike | None = None,
        num_clients: int | None = None,
        unseen_cameras: Names = None,
        test_subjects: Names = None,
        val_subjects: Names = None,
        test_fraction: float = 0.2,
        batch_size: int = 16,
        encoder: Encoder | None = None,
        feature_frames: int = 16,
        cache_dir: str | os.PathLike | None = None,
    ) -> None:
        super().__init__()
        require_positive("data", num_clients=num_clients, batch_size=batch_size, feature_frames=feature_frames)
        require_rate("data", test_fraction=test_fraction)
        self.path = None if path is None else Path(path).expanduser()
        self.cache_dir = Path(cache_dir or default_cache_dir()).expanduser()
        self.num_clients, self.batch_size, self.feature_frames = num_clients, batch_size, feature_frames
        self.encoder = encoder or MotionEncoder()
        self._held_out = (unseen_cameras, test_subjects, val_subjects, test_fraction)
        self.classes: list[str] = []
        self.split: Split
        self._latents: Latents

    def setup(self, stage: str) -> None:
        if self.classes and stage != "fit":
            return
        require(self.path, "data.path is not set: give a manifest, or its folder, with --data.path.")
        assert self.path is not None
        clips = read_manifest(self.path)
        unlabelled = [clip.line for clip in clips if not clip.label]
        require(not unlabelled, f"{self.path}: the label is empty on line {listing(unlabelled)}.")
        self.split = split = split_clips(clips, *self._held_out)
        self._clients = deal_clients(split.train, self.num_clients)
        self._latents = load_latents(
            split.train + split.val + split.test, self.encoder, self.feature_frames, self.cache_dir
        )
        refuse_copies(split, self._latents)
        self.classes = distinct(clip.label for clip in clips)
        self._report()

    def describe(self) -> dict[str, Any]:
        return {"classes": self.classes, "latent_shape": list(self._latents.shape), "encoder": self._latents.settings}

    def sites(self) -> list[Site]:
        """The clients, and then a site for each camera that does not train.

        A camera's held-out clips are dealt among its clients, so each is scored once, by one of that camera's models.
        """
        split, sites = self.split, []
        others = [
            camera for camera in distinct(c.camera for c in split.val + split.test) if camera not in self._clients
        ]
        idle: dict[str, list[list[Clip]]] = {camera: [[]] for camera in others}
        for camera, shares in (self._clients | idle).items():
            val, test = ([clip for clip in clips if clip.camera == camera] for clips in (split.val, split.test))
            for number, train in enumerate(shares):
                sites.append(
                    Site(
                        name=f"camera {camera}" + (f", client {number + 1}" if len(shares) > 1 else ""),
                        train=self._loader(train, training=True),
                        samples=len(train),
                        validate=self._loader(val[number :: len(shares)]),
                        test=self._loader(test[number :: len(shares)]),
                        groups=("seen" if train else "unseen", f"camera/{camera}"),
                        fingerprint=digest([(clip.label, self._latents.checksums[clip]) for clip in train]),
                    )
                )
        return sites

    def train_dataloader(self) -> DataLoader | None:
        return self._loader(self.split.train, training=True)

    def _loader(self, clips: list[Clip], training: bool = False) -> DataLoader | None:
        if not clips:
            return None
        index = {name: number for number, name in enumerate(self.classes)}
        dataset = _LatentDataset([self._latents.values[c] for c in clips], [index[c.label] for c in clips])
        size = self.batch_size if training else max(self.batch_size, _SCORING_BATCH)
        return DataLoader(dataset, batch_size=size, shuffle=training, collate_fn=_collate)

    def _report(self) -> None:
        split = self.split
        trained, people = {c.label for c in split.train}, distinct(c.subject for c in split.test)
        unseen = sum(clip.camera not in self._clients for clip in split.test)
        say(
            f"Training: {len(split.train)} clips of {len(trained)} classes, from cameras {listing(self._clients)}. "
            f"Test: {len(split.test) - unseen} clips from those and {unseen} from unseen cameras"
            + (f", of subjects {listing(people)}." if people else ".")
            + (f" Validation: {len(split.val)} clips." if split.val else "")
        )
        if untrained := distinct(c.label for c in split.val + split.test if c.label not in trained):
            _log.warning("No training clip has the label %s, so it cannot be predicted.", listing(untrained))


class _LatentDataset(Dataset[tuple[np.ndarray, int]]):
    def __init__(self, latents: list[np.ndarray], labels: list[int]) -> None:
        self._latents, self._labels = latents, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self._latents[index], self._labels[index]


def _collate(samples: list[tuple[np.ndarray, int]]) -> tuple[Tensor, Tensor]:
    latents, labels = zip(*samples, strict=True)
    return torch.from_numpy(np.stack(latents)), torch.tensor(labels)
