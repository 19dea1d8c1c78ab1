"""New clips for a trained model: finding them, and encoding them as its training clips were."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcv.console import say
from fedcv.errors import listing, require
from fedcv.video.encoders import Encoder, FlowEncoder, JoinedEncoder, MotionEncoder, encoder_settings
from fedcv.video.io.cache import default_cache_dir
from fedcv.video.io.decode import is_features
from fedcv.video.io.layouts import read_clips
from fedcv.video.latents import load_latents
from fedcv.video.pretrained import ImageEncoder, VideoEncoder, VideoVAE

_BATCH = 128


def restore_encoder(settings: dict[str, Any]) -> Encoder:
    """One of our encoders, from its stored settings. A file is never trusted to name other code."""
    require(settings["encoder"], "This model trained on features, so it needs .npy files, not footage.")
    classes = (FlowEncoder, MotionEncoder, JoinedEncoder, ImageEncoder, VideoEncoder, VideoVAE)
    ours = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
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
    if settings["encoder"] == f"{JoinedEncoder.__module__}.{JoinedEncoder.__name__}":
        return settings | {"parts": [_placeless(part) for part in settings["parts"]]}
    return settings | {"name": None} if "contents" in settings else settings


class Footage:
    """Clips and their latents. ``camera`` replaces whatever the data says of their cameras."""

    def __init__(
        self, path: Path, camera: str | None, trained: dict[str, Any], encoder: Callable[[], Encoder], skip: bool
    ) -> None:
        clips = read_clips(path, labelled=False)[1]
        settings, features = trained["encoder"], is_features(clips[0])
        require(not (features and settings["encoder"]), f"This model reads footage, and {clips[0]} holds features.")
        chosen = Encoder() if features else encoder()
        if not features:
            then, now = _placeless(settings), _placeless(encoder_settings(chosen))
            changed = [name for name in then | now if then.get(name) != now.get(name)]
            require(not changed, f"The encoder is not the one that the model trained on: see its {listing(changed)}.")
        latents = load_latents(clips, chosen, settings["frames"], default_cache_dir(), skip)
        require(
            list(latents.shape) == trained["latent_shape"],
            f"{path}: the model takes {trained['latent_shape'][1]} dimensions, and these have {latents.shape[1]}.",
        )
        clips = [clip for clip in clips if clip in latents.values]
        self._latents = [latents.values[clip] for clip in clips]
        self.clips = clips if camera is None else [replace(clip, camera=str(camera)) for clip in clips]
        self.by_camera: dict[str, list[int]] = {}
        for row, clip in enumerate(self.clips):
            self.by_camera.setdefault(clip.camera, []).append(row)

    def batches(self, rows: list[int]) -> Iterator[Tensor]:
        for start in range(0, len(rows), _BATCH):
            yield torch.from_numpy(np.stack([self._latents[row] for row in rows[start : start + _BATCH]]))

    def columns(self, rows: list[int], prefix: str = "") -> dict[str, list[Any]]:
        """What tells these clips apart in a table."""
        columns: dict[str, list[Any]] = {f"{prefix}path": [str(self.clips[row].path) for row in rows]}
        for name in ("start", "end", "camera"):
            if any(getattr(clip, name) not in (None, "") for clip in self.clips):
                columns[prefix + name] = [getattr(self.clips[row], name) for row in rows]
        return columns

    def note_uncalibrated(self, camera: str, known: Collection[str]) -> None:
        say(
            f"{f'Camera {camera} is not calibrated' if camera else 'These clips name no camera'}, so the training "
            f"cameras' joint norm is used. See fedcv calibrate, and --camera. Calibrated: {listing(known) or 'none'}."
        )
