"""Tracklets as a federation: identity-balanced batches, and query and gallery sets."""

import hmac
import os
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedcv.engine.seeds import derive_seed
from fedcv.errors import listing, require, require_choice, require_positive
from fedcv.video.data.batches import IdentityBatches
from fedcv.video.data.clips import ClipDataModule
from fedcv.video.data.details import Observed, reid_details
from fedcv.video.data.splits import Split, split_clips
from fedcv.video.io.layouts import JUNK
from fedcv.video.io.manifest import Clip, distinct
from fedcv.video.matching import local_name
from fedcv.video.retrieval import RANKINGS, Average


class ReIDDataModule(ClipDataModule):
    """Tracklets or stills of people. A clip's label is the person, so test_subjects and val_subjects are identities.

    Where the data does not mark queries, every held-out clip is one, and the gallery is those of the training cameras.
    A client holds all of one camera's tracklets of some people, and may never see the others.

    Args:
        path: A manifest or a folder of clips, or a copy of MARS, WARD or Market-1501.
        protocol: "torchreid" scores plain AP, with queries taken out of the gallery. "official" is MARS's and
            Market-1501's own: trapezoid AP, and the gallery as the data set gives it.
        instances: How many draws of each identity a training batch has. It has batch_size / instances identities.
        sampled_tokens: How many of a tracklet's tokens a draw takes, one from each equal stretch. Scoring takes all.
        identities: With local, a training label means something only within its camera, and a number replaces it. Only
            people who are named as held out are scored, and their labels must be the same on all cameras.
    """

    _deals_by_label = True
    _pseudonymous = False

    def __init__(
        self,
        path: str | os.PathLike | None = None,
        *,
        protocol: Literal["torchreid", "official"] = "torchreid",
        instances: int = 4,
        sampled_tokens: int = 4,
        identities: Literal["shared", "local"] = "shared",
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        require_choice("data", "protocol", protocol, ("torchreid", "official"))
        require_choice("data", "identities", identities, ("shared", "local"))
        require_positive("data", instances=instances, sampled_tokens=sampled_tokens)
        require(
            self.batch_size % instances == 0 and self.batch_size > instances,
            f"data.batch_size ({self.batch_size}) must be 2 or more times data.instances ({instances}).",
        )
        self.protocol, self.instances, self.sampled_tokens = protocol, instances, sampled_tokens
        self.identities = identities
        self._average: Average = "trapezoid" if protocol == "official" else "plain"

    def describe(self) -> dict[str, Any]:
        local = {"identities": "local"} if self.identities == "local" else {}
        return {**super().describe(), "protocol": self.protocol, **local}

    def inherit(self, description: dict[str, Any]) -> None:
        """Identities serve only training, so those that are gone are not kept."""

    def remarks(self) -> dict[str, str]:
        return {**super().remarks(), "protocol": f"{self.protocol}, with {self._average} AP"}

    def _split(self, clips: list[Clip]) -> Split:
        """Junk is never ranked, so it is not even encoded."""
        unlabelled = [clip.line for clip in clips if not clip.label]
        advice = "Re-identification trains only on clips whose person is known"
        require(not unlabelled, f"{self.path}: the label is empty on line {listing(unlabelled)}. {advice}.")
        require(self._skip_unlabelled or not self._unlabelled_cameras, f"data.unlabelled_cameras: {advice}.")
        clips = [replace(clip, subject=clip.label) for clip in clips if clip.label != JUNK]
        return self._split_unlinked(clips) if self.identities == "local" else super()._split(clips)

    def _split_unlinked(self, clips: list[Clip]) -> Split:
        """No one is held out at random, since equal labels on two cameras would then be scored as one person."""
        unseen, tested, validated, _ = self._held_out
        named = tested not in (None, []) or any(clip.split for clip in clips)
        require(
            named or unseen in (None, []),
            "With data.identities local, an unseen camera can be scored only on people whose labels are the same on "
            "all cameras. Name them in data.test_subjects or a split column, or drop data.unseen_cameras.",
        )
        split = split_clips(clips, unseen, tested if named else [], validated, 0, self._whole)
        numbers: dict[str, dict[str, int]] = {}

        def unnamed(clip: Clip) -> Clip:
            known = numbers.setdefault(clip.camera, {})
            person = local_name(clip.camera, known.setdefault(clip.label, len(known) + 1))
            return replace(clip, label=person, subject=person)

        return replace(split, train=[unnamed(clip) for clip in split.train])

    def offer(self, site: str) -> dict[str, Any]:
        return super().offer(site) | ({"pseudonyms": self._pseudonym("")} if self._hides_names else {})

    def agree(self, offers: dict[str, dict[str, Any]]) -> dict[str, Any]:
        marks = {site: offer.get("pseudonyms") for site, offer in offers.items()}
        odd = [site for site, mark in marks.items() if mark != next(iter(marks.values()))]
        require(
            not odd,
            f"{listing(odd)} and {next(iter(marks))} would give one person different names. Give all sites' keys "
            "the same shared.secret.",
        )
        return super().agree(offers)

    @property
    def _hides_names(self) -> bool:
        """Local identities are mere numbers already, so they need no secret."""
        return self.identities == "shared" and (self.policy.fewest > 1 or bool(self.shared_secret))

    def _named_classes(self) -> list[str]:
        """People leave a site as pseudonyms, which all sites make alike, and the server cannot test a guess against."""
        return sorted(map(self._pseudonym, self.classes)) if self._hides_names else self.classes

    def _drop_unnamed(self, agreed: list[str]) -> None:
        self._pseudonymous = not set(agreed) >= {clip.label for clip in self.split.train}

    def _class_of(self, label: str) -> str:
        return self._pseudonym(label) if self._pseudonymous else label

    def _pseudonym(self, label: str) -> str:
        require(
            self.shared_secret is not None,
            "Re-identification would tell the server whom this site has seen. Put one long random text in a file "
            "shared.secret among every site's keys, and not the server's; or have all sites --allow samples.",
        )
        return hmac.new((self.shared_secret or "").encode(), label.encode(), "sha256").hexdigest()[:16]

    def _subject_of(self, clip: Clip) -> str:
        return clip.label

    def _deal(self) -> dict[str, list[list[Clip]]]:
        """Also checks that some query has a match, if all cameras are here."""
        split = self.split
        self.classes = distinct(clip.label for clip in split.train)
        self._marked = any(clip.role for clip in split.test)
        for clip in split.test if self._marked else ():
            require(clip.role, f"{clip} is a test clip, but is marked neither query nor gallery as others are.")
        for name, clips in (("test", split.test), ("validation", split.val)) if self._whole else ():
            cameras: dict[str, set[str]] = {}
            for clip in filter(self._in_gallery, clips):
                cameras.setdefault(clip.label, set()).add(clip.camera)
            asked = [
                c
                for c in clips
                if c.role != "gallery" and (c.camera in split.unseen_cameras or not split.unseen_cameras)
            ]
            require(
                not clips or any(cameras.get(clip.label, set()) - {clip.camera} for clip in asked),
                f"No {name} query can be scored: none has its identity in the gallery on another camera. "
                f"The queries' cameras are {listing(distinct(clip.camera for clip in asked)) or 'none'}.",
            )
        return super()._deal()

    def _in_gallery(self, clip: Clip) -> bool:
        if clip.role:
            return clip.role == "gallery" or (clip.role == "both" and self.protocol == "official")
        return clip.camera not in self.split.unseen_cameras

    def _groups(self, kind: str, camera: str) -> tuple[str, ...]:
        return ("",)  # a ranking needs all cameras at once, so the metric itself tells the queries apart

    def _scoring_columns(self, clips: list[Clip], kind: str) -> list[Tensor]:
        """Identities, cameras, and for each of ``RANKINGS`` whether a clip is a query, and whether in the gallery."""
        stands = {
            "seen": ("seen", "unseen", "uncalibrated"),
            "unseen": ("seen", "unseen"),
            "uncalibrated": ("uncalibrated",),
        }[kind]
        return [
            # Hashes, so that real sites number them alike without having to agree.
            *(torch.tensor([derive_seed(getattr(c, column)) for c in clips]) for column in ("label", "camera")),
            torch.tensor([[c.role != "gallery" and name == kind for name in RANKINGS] for c in clips]),
            torch.tensor([[self._in_gallery(c) and name in stands for name in RANKINGS] for c in clips]),
        ]

    def _test_details(self, observed: Observed) -> dict[str, Any]:
        return reid_details(observed, RANKINGS, self._average)

    def _training_loader(self, latents: list[np.ndarray], labels: Tensor) -> Any:
        return IdentityBatches(latents, labels, self.batch_size // self.instances, self.instances, self.sampled_tokens)
