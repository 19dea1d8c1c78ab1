"""From clips to latents: take them from the cache, have the others encoded, and name the clips that are bad."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from fedcv import limits
from fedcv.errors import listing, require
from fedcv.video.encoders.base import Encoder, JoinedEncoder, encoder_settings
from fedcv.video.encoders.filling import fill_cache
from fedcv.video.encoders.outliers import find_outliers
from fedcv.video.encoders.pixels import Pixels
from fedcv.video.io.cache import LatentCache, clip_key
from fedcv.video.io.decode import is_features, read_features, read_frames, was_misread
from fedcv.video.io.manifest import Clip, require_sources

_FAULTS_SHOWN = 20
FEW = 0.1
"""More than this share of bad clips is no accident, but a wrong folder, unit or format."""
CROP = "data.crop"  # among the settings, where an encoder of the user's own may have a crop too

_log = logging.getLogger("fedcv")


@dataclass(frozen=True)
class Latents:
    """Each clip's latent [tokens, dimensions], as a view of the cache, and its checksum."""

    values: dict[Clip, np.ndarray]
    checksums: dict[Clip, str]
    settings: dict[str, Any]
    widths: tuple[int, ...] = ()
    """If encoders were joined, how many of the dimensions each gave."""
    faults: dict[Clip, str] = field(default_factory=dict)
    """Why the other clips have none."""

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.values.values())).shape


def load_latents(
    clips: Sequence[Clip],
    encoder: Encoder,
    feature_frames: int,
    cache_dir: Path,
    skip_unreadable: bool | None = None,
    crop: str = "none",
    *,
    outliers: Callable[[dict[Clip, np.ndarray]], dict[Clip, str]] | None = find_outliers,
    tolerated: float = FEW,
) -> Latents:
    """The clips' latents, from the cache where possible. Bad clips are named together, and left out or refused.

    Args:
        skip_unreadable: By default one bad clip, or the ``tolerated`` share, is left out; but no missing one is.
        outliers: Finds the corrupt ones among clips of features. Footage has none, as pixels are bounded.
    """
    found = _load(clips, encoder, feature_frames, cache_dir, skip_unreadable, crop)
    faults = found.faults | (outliers(found.values) if outliers and not found.settings["encoder"] else {})
    values = {clip: value for clip, value in found.values.items() if clip not in faults}
    if skip_unreadable is None:
        skip_unreadable = len(faults) <= max(1, tolerated * len(clips)) and all(clip.path.exists() for clip in faults)
    _report([f"{clip}: {faults[clip]}" for clip in clips if clip in faults], skip_unreadable, bool(values))
    return replace(found, values=values, faults=faults)


def _load(
    clips: Sequence[Clip], encoder: Encoder, feature_frames: int, cache_dir: Path, skip: bool | None, crop: str
) -> Latents:
    kinds = {is_features(clip): clip for clip in clips}
    require(len(kinds) == 1, f"A manifest cannot mix features and footage: {kinds.get(True)} and {kinds.get(False)}.")
    if False in kinds and isinstance(encoder, JoinedEncoder):
        return _joined(clips, encoder, cache_dir, skip, crop)
    if True in kinds:
        require(crop == "none", f"data.crop is for footage, and {kinds[True]} holds features.")
        limits.FRAMES.check("data.feature_frames", feature_frames)
    else:
        limits.FRAMES.check("data.encoder", encoder.frames)
        limits.CLIP_PIXELS.check("data.encoder", encoder.frames * math.prod(encoder.size))
    settings = {"encoder": None, "frames": feature_frames} if True in kinds else latent_settings(encoder, crop)
    keys: dict[Clip, str] = {}
    faults: dict[Clip, str] = {}
    for clip in clips:
        try:
            keys[clip] = clip_key(clip)
        except OSError as error:
            where = "it" if error.filename == str(clip.path) else error.filename
            faults[clip] = f"{where} does not exist" if isinstance(error, FileNotFoundError) else f"{error}"
    if len(faults) > len(clips) // 2 and not skip:  # a wrong folder, not some bad clips
        require_sources(clips)
    cache = LatentCache(cache_dir, settings) if True in kinds else _cache_for([encoder], cache_dir, settings, keys)
    cache.open(keys.values())
    if todo := {key: clip for clip, key in keys.items() if key not in cache}:
        if True in kinds:
            faults |= fill_cache(cache, todo, lambda clip: read_features(clip, feature_frames), None)
        else:
            shape = encoder.frames, encoder.size, encoder.centre_crop(), crop
            faults |= fill_cache(cache, todo, lambda clip: read_frames(clip, *shape), encoder)

    failed = {keys[clip]: fault for clip, fault in faults.items() if clip in keys}
    faults |= {clip: failed[key] for clip, key in keys.items() if key in failed}
    values = {clip: cache[key] for clip, key in keys.items() if key in cache}
    for usual, _ in Counter(value.shape for value in values.values()).most_common(1):
        faults |= {c: f"it has {v.shape[1]} dimensions, not {usual[1]}" for c, v in values.items() if v.shape != usual}
    values = {clip: value for clip, value in values.items() if clip not in faults}
    return Latents(values, {clip: cache.checksums[keys[clip]] for clip in values}, settings, faults=faults)


def latent_settings(encoder: Encoder, crop: str) -> dict[str, Any]:
    """All that the latents of footage depend on, besides the clip."""
    return encoder_settings(encoder) | ({} if crop == "none" else {CROP: crop})


def _cache_for(encoders: list[Encoder], root: Path, settings: dict[str, Any], keys: dict[Clip, str]) -> LatentCache:
    """Versions of av decode to other colours, and versions of an encoder's library may give other layers."""
    libraries = sorted({"av", *(name for encoder in encoders for name in encoder.libraries)})
    made_with, clips = {}, {key: clip for clip, key in keys.items()}
    for name in libraries:
        with suppress(metadata.PackageNotFoundError):  # the encoder will name the extra
            made_with[name] = metadata.version(name).partition(".")[0]
    changed = functools.cache(lambda: any(encoder.differs_from_first_release() for encoder in encoders))
    outdated = functools.cache(lambda key, reader: (reader == 0 and changed()) or was_misread(clips[key], reader))
    return LatentCache(root, settings, made_with, outdated)


def _joined(clips: Sequence[Clip], encoder: JoinedEncoder, cache_dir: Path, skip: bool | None, crop: str) -> Latents:
    require(not any(isinstance(part, Pixels) for part in encoder.parts), "data.encoder: Pixels cannot be joined.")
    parts, faults, settings = list[Latents](), dict[Clip, str](), latent_settings(encoder, crop)
    for part in encoder.parts:
        parts.append(_load(clips, part, part.frames, cache_dir, skip, crop))
        clips, faults = list(parts[-1].values), faults | parts[-1].faults
        if not clips:
            return Latents({}, {}, settings, faults=faults)
        tokens = [found.shape[0] for found in parts]
        require(len(set(tokens)) == 1, f"data.encoder: the parts give {listing(tokens)} tokens, and must give as many.")
    keys = {clip: clip_key(clip) for clip in clips}
    cache = _cache_for(encoder.parts, cache_dir, settings, keys)
    cache.open(keys.values())
    if todo := {key: clip for clip, key in keys.items() if key not in cache}:
        fill_cache(cache, todo, lambda clip: np.concatenate([found.values[clip] for found in parts], 1), None)
    values, checksums = ({clip: held[key] for clip, key in keys.items()} for held in (cache, cache.checksums))
    return Latents(values, checksums, settings, tuple(found.shape[1] for found in parts), faults)  # type: ignore[arg-type]


def _report(faults: list[str], skip: bool, any_left: bool) -> None:
    shown = faults[:_FAULTS_SHOWN] + [f"and {len(faults) - _FAULTS_SHOWN} more"] * (len(faults) > _FAULTS_SHOWN)
    text = "\n  ".join([f"({len(faults)}):", *shown])
    require(any_left, f"No clip can be read. Mend or replace these {text}")
    require(skip or not faults, f"Mend these clips, remove them, or set skip_unreadable to true {text}")
    if faults:
        _log.warning("Left out the clips that cannot be read %s", text)
