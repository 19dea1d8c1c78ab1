"""Clips that show nothing to label: blank ones, and those in which nothing moves.

A model answers for them as surely as for any other. That answer stands only if it is a class whose own training clips
were as empty, such as one for an idle scene.
"""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from fedcv.errors import FedCVError
from fedcv.video.io.decode import each_frame, is_features, read_whole_frames
from fedcv.video.io.manifest import Clip
from fedcv.video.io.motion import TICK, Watcher, is_flat, moves_as_a_whole, where_it_moves

BLANK, STILL = "blank", "still"
_FRAMES, _FRAME_RATE = 33, 10
_FIRST_ASKED, _ASKED = 3, 9  # clips of a class


def emptiness(clip: Clip, latent: np.ndarray) -> str:
    """``BLANK`` for one colour, or features of one value; ``STILL`` for a picture without motion; or else nothing."""
    if is_features(clip):
        return BLANK if latent.size > 1 and latent.min() == latent.max() else ""
    with suppress(FedCVError):  # it was read once, so this is a file that has changed since
        if not _moves_quickly(clip) and where_it_moves(frames := read_whole_frames(clip, _FRAMES)) is None:
            return BLANK if all(map(is_flat, frames)) else STILL
    return ""


def is_blank(clip: Clip, latent: np.ndarray) -> bool:
    """As ``emptiness`` says, but most clips are settled by their first frame."""
    with suppress(FedCVError):
        for _, picture in () if is_features(clip) else each_frame(clip, _FRAME_RATE):
            if not is_flat(picture(None, None)):
                return False
    return emptiness(clip, latent) == BLANK


def note_empty_classes(clips: Sequence[Clip], latents: Mapping[Clip, np.ndarray]) -> dict[str, str]:
    """The labels of which most clips are empty, as a few of each show, and in which way."""
    by_label: dict[str, list[Clip]] = {}
    for clip in filter(lambda clip: clip.label, clips):
        by_label.setdefault(clip.label, []).append(clip)
    noted = {}
    for label, members in by_label.items():
        asked = random.Random(0).sample(members, min(len(members), _ASKED))
        if any(kinds := [emptiness(clip, latents[clip]) for clip in asked[:_FIRST_ASKED]]):
            kinds += [emptiness(clip, latents[clip]) for clip in asked[_FIRST_ASKED:]]
            noted[label] = Counter(kinds).most_common(1)[0][0]
    return {label: kind for label, kind in noted.items() if kind}


def _moves_quickly(clip: Clip) -> bool:
    """It reads only as far as the first motion."""
    watcher, watched, first = Watcher(), -math.inf, None
    for time, picture in each_frame(clip, _FRAME_RATE):
        if time - watched >= 0.9 * TICK:
            frame, watched = picture(None, None), time
            first = frame if first is None else first
            if watcher.moved_at_last(frame) or moves_as_a_whole(first, frame):
                return True
    return False
