"""A manifest of clips as a federation, with clients split by camera."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from fedcv.data.sites import FederatedDataModule, Site
from fedcv.data.tables import text_encoding
from fedcv.engine.message import Tensors
from fedcv.errors import listing, require, require_choice, require_positive, require_rate, warn_unused
from fedcv.storage.digests import digest
from fedcv.video.camera_norm import measure, moved_to_joint
from fedcv.video.data.agreement import agree_on_clips
from fedcv.video.data.batches import RowBatches, Rows, as_is
from fedcv.video.data.details import Observed, action_details, make_up
from fedcv.video.data.holdings import Holding, holdings
from fedcv.video.data.notices import say_split, say_unused
from fedcv.video.data.splits import Split, deal_clients, gather_lots, hide_labels, refuse_copies, split_clips
from fedcv.video.encoders.base import Encoder, groups_of, mirror_order_of
from fedcv.video.encoders.latents import Latents, load_latents
from fedcv.video.encoders.motion import FlowEncoder
from fedcv.video.encoders.outliers import find_outliers
from fedcv.video.encoders.pixels import are_pixels
from fedcv.video.io.cache import default_cache_dir, record_of
from fedcv.video.io.decode import CROPS
from fedcv.video.io.layouts import read_and_say
from fedcv.video.io.manifest import Clip, distinct
from fedcv.video.io.names import Names, match, resolve
from fedcv.video.serving.notes import notes_for_serving

_log = logging.getLogger("fedcv")
_SCORING_BATCH = 128
_CALIBRATIONS = {
    "test": "unseen cameras were calibrated on their test clips, without labels; uncalibrated/ has the scores without",
    "others": "unseen cameras were calibrated on clips of other people than the test's, without labels",
    "none": "unseen cameras were not calibrated",
}


class ClipDataModule(FederatedDataModule):
    """Clips split among clients by camera. A batch is (latents [B, tokens, dimensions], labels [B]).

    A clip with an empty label trains with the label −1, and is never scored. At most 512 frames of a video are held at
    once, so in a longer one the sampled times can be off by 1/256 of its length.

    Args:
        path: A CSV manifest with path, camera and label, or its folder; a camera/label/clip tree; or a published data
            set such as MCAD, MARS or Market-1501, in its own layout.
        num_clients: How many clients share the training cameras. By default, one a camera.
        unseen_cameras: Cameras that never train, and are scored with the global model.
        test_subjects: People who never train. By default the split column decides, or else test_fraction of the
            subjects is held out. [] lets the same people be in both sets.
        val_subjects: People held out for validation, on all cameras.
        test_fraction: The share held out when nothing else says what is: of subjects, or, without them, of each
            training camera's clips.
        batch_size: Clips in a training batch.
        encoder: The frozen encoder for videos and frame folders. By default, FlowEncoder. Pixels is for a backbone.
        feature_frames: How many frames are taken from a .npy of features.
        cache_dir: Where latents are kept. By default $FEDCV_CACHE, or ~/.cache/fedcv.
        skip_unreadable: By default a few damaged clips are named and left out. true leaves out any number, and
            missing ones too; false stops at any.
        calibration: Standardise latents for each camera, with the Calibrate callback. This says what an unseen camera
            fits its own statistics to, always without labels: its held-out clips (test), its clips of the training
            subjects (others), or nothing (none).
        unlabelled_cameras: For experiments: cameras that train as if their labels were empty.
        skip_unlabelled: Leave out the clips without a label, instead of training on them.
        only_cameras: Read only these cameras' clips. With it, one manifest can stand in for several real sites.
        skip_absent_subjects: Warn, instead of stopping, if a list of test_subjects names some who are not in the data.
        crop: With motion, each clip is cropped to what moves in it, and cleared of noise. It needs a fixed camera,
            and looks at frames of up to 640 pixels.
        encoding: That of the manifest, such as windows-1251. By default UTF-8, or else Windows-1252.
        deal_by_label: For experiments: a camera's clips of one label all go to one client, so that clients differ in
            their classes too. Re-identification always deals so.
        drop_last: For actions: leave out an epoch's last batch if it is short. Unequal clients then train faster.
    """

    local_options = ("encoder", "skip_unreadable", "only_cameras", "encoding")  # the description has the encoder
    _deals_by_label = False

    def __init__(
        self,
        path: str | os.PathLike | None = None,
        *,
        num_clients: int | None = None,
        unseen_cameras: Names = None,
        test_subjects: Names = None,
        val_subjects: Names = None,
        test_fraction: float = 0.2,
        batch_size: int = 16,
        encoder: Encoder | None = None,
        feature_frames: int = 16,
        cache_dir: str | os.PathLike | None = None,
        skip_unreadable: bool | None = None,
        calibration: Literal["test", "others", "none"] | None = None,
        unlabelled_cameras: Names = None,
        skip_unlabelled: bool = False,
        only_cameras: Names = None,
        skip_absent_subjects: bool = False,
        crop: Literal["none", "motion"] | None = None,
        encoding: str | None = None,
        deal_by_label: bool = False,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        self._deals_by_label |= deal_by_label
        self._drop_last = drop_last
        require_positive("data", num_clients=num_clients, batch_size=batch_size, feature_frames=feature_frames)
        require_rate("data", test_fraction=test_fraction)
        self.path = None if path is None else Path(path).expanduser()
        self.cache_dir = Path(cache_dir or default_cache_dir()).expanduser()
        self.num_clients, self.batch_size, self.feature_frames = num_clients, batch_size, feature_frames
        self.encoder, self.encoding = encoder or FlowEncoder(), encoding
        self._held_out = (unseen_cameras, test_subjects, val_subjects, test_fraction)
        require_choice("data", "calibration", calibration or "none", _CALIBRATIONS)
        require_choice("data", "crop", crop or "none", CROPS)
        self.skip_unreadable, self.calibration, self.crop = skip_unreadable, calibration, crop or "none"
        self._unlabelled_cameras, self._skip_unlabelled = unlabelled_cameras, skip_unlabelled
        self._only_cameras, self._skip_absent = only_cameras, skip_absent_subjects
        self._whole = True
        """False at a real site, which has only its part of the clips."""
        self._terms: dict[str, Any] = {}
        self.classes: list[str] = []
        self._known_classes: list[str] | None = None
        self.split: Split
        self._latents: Latents
        self._holdings: dict[str, Holding] = {}

    def setup(self, stage: str) -> None:
        if self.classes and stage != "fit":
            return
        require(self.path, "data.path is not set: give a manifest or a folder of clips with --data.path.")
        assert self.path is not None
        with text_encoding(self.encoding):
            clips = found = self._found = read_and_say(self.path)[1]
        if only := resolve(self._only_cameras, distinct(clip.camera for clip in clips), "only_cameras", "camera"):
            clips = [clip for clip in clips if clip.camera in only]
        if self._skip_absent:
            self._drop_absent_subjects(distinct(self._subject_of(clip) for clip in clips))
        split = self._split(clips)
        self.split = split = hide_labels(split, self._unlabelled_cameras, self._skip_unlabelled, self._whole)
        self._named = distinct(c.camera for c in clips), distinct(self._subject_of(c) for c in clips)
        self.classes = distinct([*(clip.label for clip in clips), *(self._known_classes or ())])
        self._clients = self._deal()  # before encoding, so that a mistake in the options shows at once
        spare = split.spare if self.calibration == "others" else []
        for camera in split.unseen_cameras if self.calibration == "others" else ():
            require(
                any(clip.camera == camera for clip in spare),
                f"data.calibration is others, but camera {camera} has no clips besides the held-out ones.",
            )
        wanted = split.train + split.val + split.test + spare
        how = self.encoder, self.feature_frames, self.cache_dir, self.skip_unreadable, self.crop
        # Under differential privacy no clip may decide whether another trains. Clipping bounds a corrupt one there.
        self._latents = load_latents(wanted, *how, outliers=None if self.private else find_outliers)
        if any(clip not in self._latents.values for clip in wanted):
            self.split = split.only(self._latents.values)
            self._clients = self._deal()
        refuse_copies(self.split, self._latents)
        say_split(self.split, set(self.classes), set(self._known_classes or ()), self._whole)
        say_unused(found, wanted, only, self.split, type(self)._deals_by_label)
        _, tested, _, fraction = self._held_out
        if fraction != 0.2 and (tested not in (None, []) or any(clip.split for clip in found)):
            warn_unused("data.test_fraction", "data.test_subjects or the data's own split says what is tested")
        if self._latents.settings["encoder"] and self.feature_frames != 16:
            warn_unused("data.feature_frames", "the clips are footage; see data.encoder")

    def describe(self) -> dict[str, Any]:
        if self._terms:
            return self._terms["description"]
        found: dict[str, Any] = {
            "classes": self.classes,
            "latent_shape": list(self._latents.shape),
            "encoder": self._latents.settings,
        }
        if widths := self._latents.widths:
            found["parts"] = list(widths)
        if self._latents.settings["encoder"] and (order := mirror_order_of(self.encoder, widths)):
            found["mirror_order"] = order
        if any(not clip.label for clip in self.split.train):
            found["unlabelled"] = True
        if self._latents.settings["encoder"] and (groups := groups_of(self.encoder, widths)):
            found["groups"] = groups
        if self.calibration:
            found["camera_norm"] = True
        if self.calibration or "groups" in found:
            cameras = [camera for camera, shares in self._clients.items() for _ in shares]
            found["client_cameras"] = [] if getattr(self.trainer, "pooled", False) else cameras
        return found

    def inherit(self, description: dict[str, Any]) -> None:
        self._known_classes = description.get("classes", [])

    def run_notes(self, model: LightningModule) -> dict[str, Any]:
        train, val = self.split.train, self.split.val
        return notes_for_serving(model, train, val, self._latents, lambda clips: self._scoring_loader(clips, "") or ())

    def remarks(self) -> dict[str, str]:
        remarks = (
            {"data": f"{lost} of the clips could not be read, and were left out"}
            if (lost := len(self._latents.faults))
            else {}
        )
        if self.calibration and self.split.unseen_cameras:
            remarks["calibration"] = _CALIBRATIONS[self.calibration]
        return remarks

    def offer(self, site: str) -> dict[str, Any]:
        self._whole = False
        self.setup("fit")
        (cameras, subjects), (unseen, tested, validated, _) = self._named, self._held_out
        options = {
            "unseen_cameras": match(unseen, cameras),
            "unlabelled_cameras": match(self._unlabelled_cameras, cameras),
            "test_subjects": {} if self._skip_absent else match(tested, subjects),
            "val_subjects": match(validated, subjects),
        }
        for option in ("test_subjects", "val_subjects"):
            if self.policy.fewest > 1 and any(options[option].values()):  # which people it has stays at the site
                options[option] = {}
        return {
            "description": self.describe() | {"classes": self._named_classes()},
            "cameras": cameras,
            "lots": {camera: len(lots) for camera, lots in gather_lots(self.split.train, self._deals_by_label).items()},
            "labelled": any(clip.label for clip in self.split.train),
            "absent": {option: [name for name in found if not found[name]] for option, found in options.items()},
        }

    def records(self) -> list[str]:
        return list(map(record_of, self._found))

    def agree(self, offers: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return agree_on_clips(offers, self.num_clients, self._deals_by_label, self._known_classes)

    def adopt(self, terms: dict[str, Any]) -> None:
        self._terms = terms
        self._drop_unnamed(terms["description"]["classes"])
        self._clients, self.classes = self._deal(), terms["description"]["classes"]

    def sites(self) -> list[Site]:
        self._holdings = {}
        sites = []
        for held in holdings(self.split, self._clients, self.calibration, are_pixels(self._latents.settings)):
            records = {} if self._whole else {clip: record_of(clip) for clip in held.train}
            train = [clip for clip in held.train if records.get(clip) not in self.spent]
            calibrates = held.calibrating and self.calibration
            site = Site(
                name=held.name,
                train=self._training_loader(*self._examples(train)) if train else None,
                samples=len(train),
                validate=self._scoring_loader(held.val, held.kind),
                test=self._scoring_loader(held.test, held.kind),
                unlabelled=self._loader(self._values(held.calibrating), []) if calibrates else None,
                groups=self._groups(held.kind, held.camera),
                fingerprint=digest([(clip.label, self._latents.checksums[clip]) for clip in train]),
                records=tuple(records[clip] for clip in train if records),
            )
            sites.append(site)
            self._holdings[held.name] = held._replace(train=train)
        return sites

    def details(self, model: LightningModule, observed: dict[str, Tensors]) -> dict[str, Any]:
        clients = {name: held.train for name, held in self._holdings.items() if held.train}
        tested = [(self._holdings[name].kind, self._holdings[name].test, found) for name, found in observed.items()]
        return make_up(clients, self.classes) | self._test_details(tested)

    def train_dataloader(self) -> Any:
        """The pooled clips. Under calibration each camera's are moved to the joint statistics, so one norm fits all."""
        latents, labels = self._examples(self.split.train)
        if self.calibration and not are_pixels(self._latents.settings):
            cameras = [clip.camera for clip in self.split.train]
            by_camera = {name: [c for c in self.split.train if c.camera == name] for name in self._clients}
            norms = {name: measure(b[0] for b in self._loader(self._values(c), [])) for name, c in by_camera.items()}
            latents = moved_to_joint(latents, cameras, norms)
        return self._training_loader(latents, labels)

    # What re-identification does differently

    def _split(self, clips: list[Clip]) -> Split:
        return split_clips(clips, *self._held_out, self._whole)

    def _named_classes(self) -> list[str]:
        """What a real site says of its classes. It names none that fewer than its minimum of clips have."""
        counts = Counter(clip.label for clip in self.split.train + self.split.val + self.split.test)
        return [name for name in self.classes if self.policy.fewest == 1 or counts[name] >= self.policy.fewest]

    def _drop_unnamed(self, agreed: list[str]) -> None:
        if unnamed := set(self.classes) - set(agreed):
            _log.warning(
                "No site has %d clips of %s, so that name stays here, and its clips are left out. To use them, all "
                "sites must --allow samples.",
                self.policy.fewest,
                listing(distinct(unnamed)),
            )
            self.split = self.split.only({clip for clip in self._latents.values if clip.label not in unnamed})

    def _class_of(self, label: str) -> str:
        return label

    def _subject_of(self, clip: Clip) -> str:
        return clip.subject

    def _deal(self) -> dict[str, list[list[Clip]]]:
        clients = self.num_clients if self._whole else self._terms.get("clients")
        return deal_clients(self.split.train, clients, self._deals_by_label)

    def _groups(self, kind: str, camera: str) -> tuple[str, ...]:
        return (kind,) if kind == "uncalibrated" else (kind, f"camera/{camera}")

    def _scoring_columns(self, clips: list[Clip], kind: str) -> list[Tensor]:
        return [self._examples(clips)[1]]

    def _test_details(self, observed: Observed) -> dict[str, Any]:
        return action_details(observed, self.classes)

    def _training_loader(self, latents: list[np.ndarray], labels: Tensor) -> Any:
        batches: Any = RowBatches(Rows(latents, [labels]), self.batch_size)
        batches.batch_sampler.drop_last = self._drop_last and len(labels) >= self.batch_size
        return batches

    # And what it does not

    def _drop_absent_subjects(self, subjects: list[str]) -> None:
        unseen, tested, *others = self._held_out
        present = [name for name, found in match(tested, subjects).items() if found]
        if present and self._whole and (absent := [name for name in match(tested, subjects) if name not in present]):
            _log.warning("The data lacks the test subjects %s, so this is not the whole protocol.", listing(absent))
            self._held_out = (unseen, present, *others)  # type: ignore[assignment]

    def _values(self, clips: list[Clip]) -> list[np.ndarray]:
        return [self._latents.values[clip] for clip in clips]

    def _examples(self, clips: list[Clip]) -> tuple[list[np.ndarray], Tensor]:
        index = {name: number for number, name in enumerate(self.classes)} | {"": -1}
        return self._values(clips), torch.tensor([index[self._class_of(clip.label)] for clip in clips])

    def _scoring_loader(self, clips: list[Clip], kind: str) -> DataLoader | None:
        return self._loader(self._values(clips), self._scoring_columns(clips, kind)) if clips else None

    def _loader(self, latents: list[np.ndarray], columns: list[Tensor]) -> DataLoader:
        size = self.batch_size if are_pixels(self._latents.settings) else max(self.batch_size, _SCORING_BATCH)
        return DataLoader(Rows(latents, columns), size, collate_fn=as_is)
