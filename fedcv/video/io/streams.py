"""A video's frames with their times, and which way up a player shows them."""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from fedcv.errors import require
from fedcv.video.io.manifest import Clip

_log = logging.getLogger("fedcv")
_OVERRUN_SECONDS, _OVERRUN_SHARE, _WORTH_SEEKING = 2.0, 0.25, 1.0


class Orientation(NamedTuple):
    """Rows and columns are swapped first, and then either is reversed, with a step of −1."""

    swapped: bool = False
    rows: int = 1
    columns: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "Orientation":
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (a x + c y, b x + d y)
        rows, columns = (b, c) if abs(b) > abs(a) else (d, a)
        return cls(abs(b) > abs(a), -1 if rows < 0 else 1, -1 if columns < 0 else 1)

    @property
    def mirrors(self) -> bool:
        return (self.rows != self.columns) != self.swapped

    def size(self, height: int, width: int) -> tuple[int, int]:
        return (width, height) if self.swapped else (height, width)

    def shown(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.swapped else pixels)[:: self.rows, :: self.columns].copy()


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Opening the file here keeps FFmpeg from reading its name as a URL, and the whitelist a playlist's entries."""
    with path.open("rb") as file:
        read: Any = partial(av.open, file, "r", options={"protocol_whitelist": "file"})
        try:
            container = read()
        except UnicodeDecodeError:  # of a title, say. Only av 18 raises this, and only av 18 has the option
            file.seek(0)
            container = read(metadata_errors="replace")
        with container:
            require(container.streams.video, "it has no video stream")
            yield container


def timed_frames(container: Any, clip: Clip) -> Iterator[tuple[float, av.VideoFrame]]:
    """The frames from ``start`` up to ``end``, with their seconds since the video's first frame."""
    stream = container.streams.video[0]
    period = 1 / float(stream.codec_context.framerate or stream.guessed_rate or stream.average_rate or 25)
    start, end = clip.start or 0.0, math.inf if clip.end is None else clip.end
    # An AVI does not say when a frame is shown. But frames leave the decoder in that order, each with a later packet.
    by_packet, origin = container.format.name == "avi", stream.start_time or 0
    if by_packet:
        origin = _index(clip.path, clip.path.stat().st_ctime_ns).delay if start >= _WORTH_SEEKING else None
    time, shown = -period, period
    for frame in _frames_from(container, clip.path, start):
        ticks = frame.dts if by_packet else frame.pts
        origin = ticks or 0 if origin is None else origin
        stamp = -math.inf if ticks is None else float((ticks - origin) * stream.time_base)
        time = stamp if stamp > time else time + period
        shown = max(period, float((frame.duration or 0) * stream.time_base))
        if time >= end - 1e-6:
            return
        if time >= start - 1e-6:
            yield time, frame
    length, stated = time + shown, stated_seconds(container)
    slack = max(4 * period, 0.02 * length)
    if length + slack < min(stated, end):  # the header may give the length of a longer sound track
        whole = len(container.streams) > 1 and _last_second(clip.path) + max(slack, 0.5) >= stated
        require(whole, f"it is cut short: {length:.2f} s of {stated:.2f} s can be decoded")
    if clip.end is not None and end > length + period:
        slight = end <= length + max(slack, _OVERRUN_SECONDS, _OVERRUN_SHARE * (end - start)) and start < length
        require(slight, f"end is {end:g} s, but it lasts only {length:.2f} s")
        _log.warning("%s: its end, %g s, is cut to the video's length, %.2f s.", clip, end, length)


def stated_seconds(container: Any) -> float:
    """The length that the header promises, or 0 if it gives none for the video."""
    stream = container.streams.video[0]
    if container.format.name == "avi":  # FFmpeg scales an AVI's duration down to the bytes that are present
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if container.duration and len(container.streams) == 1:
        return (container.duration - max(container.start_time or 0, 0)) / av.time_base
    return 0.0


class _Index(NamedTuple):
    """The key frames' times for showing and for decoding, and their sizes; and the first frame's time of decoding."""

    keys: list[tuple[int, int, int]]
    delay: int


@lru_cache(maxsize=64)
def _index(path: Path, changed: int) -> _Index:
    """It has no keys if times are missing or start again, as where recordings were joined."""
    keys, last, delay = [], -math.inf, None
    with opened(path) as container:
        for packet in container.demux(video=0):
            for frame in packet.decode() if delay is None else ():
                delay = frame.dts or 0 if delay is None else delay
            if packet.dts is not None and packet.dts < last:
                return _Index([], delay or 0)
            last = last if packet.dts is None else packet.dts
            if packet.is_keyframe and packet.dts is not None:
                keys.append((packet.dts if packet.pts is None else packet.pts, packet.dts, packet.size))
    return _Index(keys, delay or 0)


def _frames_from(container: Any, path: Path, second: float) -> Iterator[av.VideoFrame]:
    """From a key frame at or before that second."""
    stream = container.streams.video[0]
    target = int((stream.start_time or 0) + second / stream.time_base)
    if second and stream.start_time is not None and {"mp4", "matroska"} & set(container.format.name.split(",")):
        container.seek(target, stream=stream)
    elif second >= _WORTH_SEEKING and stream.start_time is not None:
        # Other containers land only near the time that is asked for, so the key frame is sought from an earlier one.
        keys = _index(path, path.stat().st_ctime_ns).keys
        if (place := bisect_right(keys, target, key=lambda key: key[0]) - 1) > 0:
            for back in (1, 4, 32):
                container.seek(keys[max(place - back, 0)][1], stream=stream)
                packets = container.demux(stream)
                key = next((p for p in packets if p.is_keyframe and (p.dts or 0) >= keys[place][1]), None)
                if key is not None and (key.dts, key.size) == keys[place][1:]:
                    yield from (frame for packet in chain([key], packets) for frame in packet.decode())
                    return
            with opened(path) as again:
                yield from again.decode(video=0)
            return
    yield from container.decode(stream)


def _last_second(path: Path) -> float:
    """When the last packet of any stream ends."""
    with opened(path) as container:
        ends = (float((p.pts + (p.duration or 0)) * p.time_base) for p in container.demux() if p.pts is not None)
        return max(ends, default=0.0) - max(container.start_time or 0, 0) / av.time_base
