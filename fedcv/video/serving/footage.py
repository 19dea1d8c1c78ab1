"""New clips for a trained model: finding them, and encoding them as its training clips were."""

import inspect
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.errors import listing, require
from fedcv.storage.names import stored_name
from fedcv.system.console import progress
from fedcv.video.encoders.base import Encoder, JoinedEncoder
from fedcv.video.encoders.image_model import ImageEncoder
from fedcv.video.encoders.latents import CROP, latent_settings, load_latents
from fedcv.video.encoders.motion import FlowEncoder, FlowSummaryEncoder, MotionEncoder
from fedcv.video.encoders.outliers import find_outliers
from fedcv.video.encoders.pixels import Pixels
from fedcv.video.encoders.vae import VideoVAE
from fedcv.video.encoders.video_model import VideoEncoder, ZoomEncoder
from fedcv.video.io.cache import default_cache_dir
from fedcv.video.io.decode import is_features
from fedcv.video.io.manifest import Clip
from fedcv.video.serving.empty import BLANK, STILL, emptiness, is_blank

_OURS = (
    *(FlowEncoder, FlowSummaryEncoder, MotionEncoder, JoinedEncoder, Pixels),
    *(ImageEncoder, VideoEncoder, ZoomEncoder, VideoVAE),
)
_BATCH = 128
_log = logging.getLogger("fedcv")


def restore_encoder(settings: dict[str, Any]) -> Encoder:
    """One of our encoders, from its stored settings. A file is never trusted to name other code."""
    require(settings["encoder"], "This model trained on features, so it needs .npy files, not footage.")
    ours = {stored_name(cls): cls for cls in _OURS}
    require(
        settings["encoder"] in ours,
        f"This model was trained with the encoder {settings['encoder']}, which is not fedcv's. From Python, open it "
        "with fedcv.load_model, and assign that encoder to model.encoder.",
    )
    if (cls := ours[settings["encoder"]]) is JoinedEncoder:
        return JoinedEncoder([restore_encoder(part) for part in settings["parts"]])
    return cls(**{name: value for name, value in settings.items() if name in inspect.signature(cls).parameters})


def _placeless(settings: dict[str, Any]) -> dict[str, Any]:
    """A folder of weights may have moved since. What it holds is what counts."""
    if settings["encoder"] == stored_name(JoinedEncoder):
        return settings | {"parts": [_placeless(part) for part in settings["parts"]]}
    return settings | {"name": None} if "contents" in settings else settings


def differing_settings(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """How two sets of an encoder's settings differ, in words."""
    then, now = _placeless(then), _placeless(now)
    names = ["encoder"] if then["encoder"] != now["encoder"] else [n for n in then | now if then.get(n) != now.get(n)]
    return [f"{name} was {then.get(name) or 'none'}, and is {now.get(name) or 'none'}" for name in names]


def crop_of(trained: dict[str, Any]) -> str:
    return trained["encoder"].get(CROP, "none")


def require_same_encoder(trained: dict[str, Any], encoder: Encoder) -> None:
    changed = differing_settings(trained["encoder"], latent_settings(encoder, crop_of(trained)))
    require(not changed, f"The encoder is not the one that the model trained on: its {'; '.join(changed)}.")


class Footage:
    """Clips and their latents. ``camera`` replaces whatever the data says of their cameras.

    ``trained`` and ``notes`` are the model's description and run notes. The rest is as for ``load_latents``.
    """

    def __init__(
        self,
        clips: list[Clip],
        camera: str | None,
        trained: dict[str, Any],
        notes: dict[str, Any],
        encoder: Callable[[], Encoder],
        skip: bool | None,
        tolerated: float,
    ) -> None:
        settings, features = trained["encoder"], is_features(clips[0])
        require(not (features and settings["encoder"]), f"This model reads footage, and {clips[0]} holds features.")
        chosen = Encoder() if features else encoder()
        if not features:
            require_same_encoder(trained, chosen)
        how = chosen, settings["frames"], default_cache_dir(), skip, crop_of(trained)
        outliers = partial(find_outliers, largest=notes.get("largest_feature"))
        latents = load_latents(clips, *how, outliers=outliers, tolerated=tolerated)
        self._empty_classes, self._sees_only_motion = notes.get("empty_classes"), isinstance(chosen, MotionEncoder)
        require(
            list(latents.shape) == trained["latent_shape"],
            f"{clips[0]}: the model takes {trained['latent_shape'][1]} dimensions, and these have {latents.shape[1]}.",
        )
        clips = [clip for clip in clips if clip in latents.values]
        self._latents = [latents.values[clip] for clip in clips]
        self.clips = clips if camera is None else [replace(clip, camera=str(camera)) for clip in clips]
        self.by_camera: dict[str, list[int]] = {}
        for row, clip in enumerate(self.clips):
            self.by_camera.setdefault(clip.camera, []).append(row)

    def latents(self, rows: list[int]) -> list[np.ndarray]:
        return [self._latents[row] for row in rows]

    def batches(self, rows: list[int]) -> Iterator[Tensor]:
        for start in range(0, len(rows), _BATCH):
            yield torch.from_numpy(np.stack(self.latents(rows[start : start + _BATCH])))

    def unanswered(self, labels: list[str] | None = None) -> set[int]:
        """The clips that are too empty for the ``labels`` that a model gives them. Without labels, the blank ones.

        A model that has no note of its classes may have learnt from stills, unless its encoder sees only motion.
        """
        noted, found = self._empty_classes, {}
        needs_motion = labels is not None and (noted is not None or self._sees_only_motion)
        with progress("Looking for empty clips", len(self.clips), enabled=len(self.clips) > _BATCH) as advance:
            for row, (clip, latent) in enumerate(zip(self.clips, self._latents, strict=True)):
                kind = emptiness(clip, latent) if needs_motion else BLANK * is_blank(clip, latent)
                if kind and not (labels and noted and noted.get(labels[row]) == kind):
                    found[row] = kind
                advance()
        for kind, why in ((BLANK, "are blank"), (STILL, "show no motion")):
            if clips := [self.clips[row] for row in found if found[row] == kind]:
                _log.warning("No answer for the clips that %s (%d): %s.", why, len(clips), listing(clips, 5))
        return set(found)

    def columns(self, rows: list[int], prefix: str = "") -> dict[str, list[Any]]:
        """What tells these clips apart in a table."""
        columns: dict[str, list[Any]] = {f"{prefix}path": [str(self.clips[row].path) for row in rows]}
        for name in ("start", "end", "camera"):
            if any(getattr(clip, name) not in (None, "") for clip in self.clips):
                columns[prefix + name] = [getattr(self.clips[row], name) for row in rows]
        return columns
