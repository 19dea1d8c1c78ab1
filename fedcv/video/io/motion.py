"""Telling what moves in front of a fixed camera from the sensor's noise, and cropping to it."""

from itertools import compress, pairwise

import numpy as np
from PIL import Image

TICK = 0.1
"""Seconds between the frames that are compared to notice motion."""

_FEWEST_PIXELS = 6  # less than so many changed ones are no motion
_LONGEST_SIDE = 640
_LEAST_CHANGE = 10.0  # grey levels, after blurring
_DEVIATIONS = 4.5  # of the noise, which a change must exceed
_MEDIAN_TO_DEVIATION = 1.4826
_NOISE_SAMPLES = 4096
_BLACK, _WHITE = 8, 247
_NEAR = 2  # pixels
_REACH = 2.1  # the box, in deviations of the moving pixels from their centre
_MOST_ZOOM = 3
_CELLS, _LEAST_SHIFT = (8, 8), 2.0  # a coarse picture, and the grey levels that count in it


def working_size(height: int, width: int) -> tuple[int, int]:
    """The size at which such frames are searched for motion, and cropped."""
    scale = min(1.0, _LONGEST_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def blurred(frame: np.ndarray) -> np.ndarray:
    """From RGB bytes [H, W, 3] to grey levels [H, W], each the sum of 3 × 3 pixels."""
    grey = np.pad(np.asarray(Image.fromarray(frame).convert("L"), np.int16), 1, "edge")
    rows = grey[:-2] + grey[1:-1] + grey[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]


def changed(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Where two ``blurred`` frames differ by more than noise, and by more than a change of the light [H, W].

    Both are measured by medians over the picture. Black bars and burnt-out areas have neither, and are left out.
    """
    change, step = after - before, max(1, round((after.size / _NOISE_SAMPLES) ** 0.5))
    sample, level = change[::step, ::step], after[::step, ::step]
    noisy = (level > 9 * _BLACK) & (level < 9 * _WHITE)
    sample = sample[noisy] if noisy.mean() > 0.02 else sample.ravel()
    light = _median(sample)
    noise = _MEDIAN_TO_DEVIATION * _median(np.abs(sample - light))
    return np.minimum(np.abs(change), np.abs(change - light)) > int(max(_DEVIATIONS * noise, 9 * _LEAST_CHANGE))


def near(mask: np.ndarray) -> np.ndarray:
    """A mask [H, W], grown by a few pixels on every side."""
    for _ in range(_NEAR):
        rows = mask.copy()
        rows[1:] |= mask[:-1]
        rows[:-1] |= mask[1:]
        mask = rows.copy()
        mask[:, 1:] |= rows[:, :-1]
        mask[:, :-1] |= rows[:, 1:]
    return mask


class Watcher:
    """Says whether something moves at a frame: the picture changes at one place both before and after it."""

    def __init__(self) -> None:
        self._grey: np.ndarray | None = None
        self._near: np.ndarray | None = None
        self._moving: np.ndarray | None = None

    def moved_at_last(self, frame: np.ndarray) -> bool:
        """Take the next frame, and answer for the one before."""
        before, self._grey = self._grey, blurred(frame)
        if before is None:
            return False
        mask, earlier = changed(before, self._grey), self._near
        self._near = near(mask) if np.count_nonzero(mask) >= _FEWEST_PIXELS else None
        self._moving = None if earlier is None else mask & earlier
        return self.moved_in(np.s_[:, :])

    def moved_in(self, part: tuple[slice, slice]) -> bool:
        """The last answer, for these rows and columns alone."""
        return self._moving is not None and int(np.count_nonzero(self._moving[part])) >= _FEWEST_PIXELS


def is_flat(frame: np.ndarray) -> bool:
    """Whether RGB bytes [H, W, 3] are of one colour, but for noise."""
    return bool(np.ptp(resized(frame, _CELLS), axis=(0, 1)).max() <= 2 * _LEAST_SHIFT)


def moves_as_a_whole(before: np.ndarray, after: np.ndarray) -> bool:
    """As when the camera pans, which ``changed`` takes for noise. But noise cancels in a coarse picture."""
    change = (blurred(after) - blurred(before)).astype(np.float32) / 9
    coarse = np.asarray(Image.fromarray(change).resize(_CELLS, Image.Resampling.BOX))
    noise = 3 * change.std() * (coarse.size / change.size) ** 0.5  # the blur has left a third of a pixel's own
    return bool(np.median(np.abs(coarse - np.median(coarse))) > max(_LEAST_SHIFT, 1.2 * noise))


def where_it_moves(
    frames: list[np.ndarray], within: np.ndarray | None = None
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """How often each pixel moves [H, W], and for each step the pixels near a change; or ``None`` if nothing moves.

    A change counts only near one in the step before or after, so cuts and a ticking clock do not. Repeated frames make
    no step. Only changes ``within`` a mask [H, W] count.
    """
    masks = [changed(*pair) for pair in pairwise(map(blurred, compress(frames, _are_new(frames))))]
    masks = masks if within is None else [mask & within for mask in masks]
    grown, counts = list(map(near, masks)), np.zeros(frames[0].shape[:2], np.uint16)
    for step, mask in enumerate(masks if len(masks) > 1 else ()):
        before, after = (
            grown[other if 0 <= other < len(masks) else 2 * step - other] for other in (step - 1, step + 1)
        )
        counts += mask & (before | after)
    return (counts, grown) if np.count_nonzero(counts) >= _FEWEST_PIXELS else None


def crop_to_motion(
    frames: list[np.ndarray], size: tuple[int, int], within: np.ndarray | None = None
) -> np.ndarray | None:
    """RGB bytes [frames, height, width, 3] of one box around what moves, or ``None`` if nothing does.

    The box has the shape of ``size``, and may reach beyond the picture, whose edge then stands still. Inside it, a
    pixel keeps its value until it moves. That takes out the noise, which an encoder of motion would see everywhere.
    """
    if (found := where_it_moves(frames, within)) is None:
        return None
    (counts, grown), new = found, _are_new(frames)
    frames = list(compress(frames, new))
    rows, columns = _box(np.sqrt(counts, dtype=np.float32), size)
    height, width = frames[0].shape[:2]
    inside = np.s_[max(rows[0], 0) : rows[1], max(columns[0], 0) : columns[1]]
    margins = [(max(-low, 0), max(high - side, 0)) for (low, high), side in ((rows, height), (columns, width))]
    shown = np.pad(frames[0][inside], [*margins, (0, 0)], "edge")
    live = shown[margins[0][0] : len(shown) - margins[0][1], margins[1][0] : shown.shape[1] - margins[1][1]]
    crops = [resized(shown, size)]
    for frame, moving in zip(frames[1:], grown, strict=True):
        np.copyto(live, frame[inside], where=moving[inside][..., None])
        crops.append(resized(shown, size))
    return np.stack(crops)[new.cumsum() - 1]


def resized(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))


def cut_out(frame: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The box (left, top, right, bottom) at that size. Beyond the picture, its edge is drawn out."""
    left, top, right, bottom = box[:4].round().astype(int).tolist()
    rows = np.arange(top, max(bottom, top + 1)).clip(0, frame.shape[0] - 1)
    return resized(frame[rows][:, np.arange(left, max(right, left + 1)).clip(0, frame.shape[1] - 1)], size)


def _are_new(frames: list[np.ndarray]) -> np.ndarray:
    return np.array([True, *(not np.array_equal(*pair) for pair in pairwise(frames))])


def _box(weights: np.ndarray, size: tuple[int, int]) -> list[tuple[int, int]]:
    """The first and the end row, and the same of the columns."""
    centres, scale = [], 1 / _MOST_ZOOM
    for profile, side in zip((weights.sum(1), weights.sum(0)), size, strict=True):
        places = np.arange(len(profile)) + 0.5
        centres.append(centre := np.average(places, weights=profile))
        scale = max(scale, 2 * _REACH * np.average((places - centre) ** 2, weights=profile) ** 0.5 / side)
    halves = [max(1.0, scale * side / 2) for side in size]
    return [(round(centre - half), round(centre + half)) for centre, half in zip(centres, halves, strict=True)]


def _median(values: np.ndarray) -> int:
    return int(np.partition(values, len(values) // 2)[len(values) // 2])
