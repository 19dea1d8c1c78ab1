"""All tracks of a recording."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from fedcv.errors import FedCVError, require
from fedcv.system.console import progress
from fedcv.video.io.decode import Picture, Size, each_frame, expected_shape, is_features
from fedcv.video.io.manifest import Clip
from fedcv.video.tracking.follower import Follower
from fedcv.video.tracking.people import Detector, centre, sides

COLUMNS = ("track", "frame", "time", "x", "y", "width", "height", "confidence")
_SHORTEST = 0.5  # seconds


@dataclass
class Track:
    """A box and a confidence [N, 5] for each frame from ``first`` on. Where the person was not seen, the box lies
    between those before and after, and has the lower of their confidences."""

    first: int
    boxes: np.ndarray


@dataclass
class Tracks:
    """Those of one recording, by their numbers from 1, in the pixels of a player's picture.

    Attributes:
        times: Each frame's second.
        fault: Why the recording was not read to its end.
    """

    clip: Clip
    frame_rate: float | None
    size: Size = (0, 0)
    times: list[float] = field(default_factory=list)
    by_number: dict[int, Track] = field(default_factory=dict)
    fault: str | None = None

    def at(self, frame: int) -> dict[int, np.ndarray]:
        tracks = self.by_number.items()
        return {
            n: track.boxes[frame - track.first] for n, track in tracks if 0 <= frame - track.first < len(track.boxes)
        }

    def rows(self) -> Iterator[tuple[float, ...]]:
        """As ``COLUMNS`` names them, in the order of frames."""
        for frame, time in enumerate(self.times):
            for number, box in self.at(frame).items():
                place = np.round([*box[:2], *sides(box)], 1).tolist()
                yield number, frame, round(time, 3), *place, round(float(box[4]), 3)

    def again(self, title: str) -> Iterator[tuple[float, Picture, dict[int, np.ndarray]]]:
        """The frames once more, each with its boxes."""
        with progress(title, len(self.times)) as advance:
            for frame, (time, picture) in zip(
                range(len(self.times)), each_frame(self.clip, self.frame_rate), strict=False
            ):
                yield time, picture, self.at(frame)
                advance()


def find_tracks(clip: Clip, detector: Detector, rate: float, frame_rate: float | None = None) -> Tracks:
    found, follower = Tracks(clip, frame_rate), Follower(detector, rate)
    seen: dict[int, list[np.ndarray]] = {}
    with progress("Seconds searched", max(1, int(expected_shape(clip, frame_rate)[0]))) as advance:
        steps = (step for time, picture in _frames(found, advance) for step in follower.add(time, picture))
        for frame, step in enumerate(chain(steps, follower.flush())):
            for number, box in (step.seen or {}).items():
                seen.setdefault(number, []).append(np.append(frame, box * [*found.size[::-1] * 2, 1]))
    times = np.array(found.times)
    for rows in map(np.array, seen.values()):
        frames = rows[:, 0].astype(int)
        if times[frames[-1]] - times[frames[0]] >= min(_SHORTEST, np.ptp(times) / 2):
            every = np.arange(frames[0], frames[-1] + 1)
            boxes = [np.interp(times[every], times[frames], column) for column in rows[:, 1:5].T]
            before, after = np.searchsorted(frames, every, "right") - 1, np.searchsorted(frames, every)
            confidences = np.minimum(rows[before, 5], rows[after, 5])
            found.by_number[len(found.by_number) + 1] = Track(int(frames[0]), np.stack([*boxes, confidences], 1))
    return found


def _frames(found: Tracks, on_second: Callable[[int], None]) -> Iterator[tuple[float, Picture]]:
    try:
        require(not is_features(found.clip), "it holds features, not footage")
        for time, picture in each_frame(found.clip, found.frame_rate):
            if not found.times:
                found.size = picture.full_size()
            elif seconds := int(time - found.times[0]) - int(found.times[-1] - found.times[0]):
                on_second(seconds)
            found.times.append(time)
            yield time, picture
        require(found.times, "it has no frames")
    except FedCVError as error:
        found.fault = str(error)


def steady_view(view: np.ndarray | None, box: np.ndarray, shape: float) -> np.ndarray:
    """A box of this width over height around a person. It stays as ``view`` was for as long as the person fits it.

    A view that followed every twitch of a box would look like motion.
    """
    least = max(sides(box)[1], sides(box)[0] / shape, 1)
    if view is None or not 0.5 < least / sides(view)[1] <= 1:
        half = 0.6 * least * np.array([shape, 1])
        return np.concatenate([centre(box) - half, centre(box) + half])
    return view + np.tile((box[:2] - view[:2]).clip(None, 0) + (box[2:4] - view[2:]).clip(0), 2)
