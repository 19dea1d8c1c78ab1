"""Opening a video file: which of its streams is the footage, and how a player shows that."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.stream import Disposition

from fedcv.errors import require

_PICTURES = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_PACKETS_COUNTED = 400
_SPARSE = 4  # a stream with so many times fewer frames than another holds posters or thumbnails
_MOST_STRETCH = 8  # a header that says more of a pixel is wrong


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


def pixel_aspect(stream: Any) -> float:
    """A pixel's width over its height, before the frame is turned."""
    ratio = float(stream.sample_aspect_ratio or 1)
    return ratio if 1 / _MOST_STRETCH <= ratio <= _MOST_STRETCH else 1.0


def stated_seconds(stream: Any) -> float:
    """The length that the header promises, or 0 if it gives none for the video."""
    container = stream.container
    if container.format.name == "avi":  # FFmpeg scales an AVI's duration down to the bytes that are present
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if container.duration and len(container.streams) == 1:
        return (container.duration - max(container.start_time or 0, 0)) / av.time_base
    return 0.0


def rough_seconds(stream: Any) -> float:
    """The same, or else the length of the whole file, which may have a longer sound track."""
    return stated_seconds(stream) or (stream.container.duration or 0) / av.time_base


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's stream of footage."""
    with _container(path) as container:
        require(container.streams.video, "it has no video stream")
        moving = [stream for stream in container.streams.video if not stream.disposition & _PICTURES]
        require(moving, "it has a cover picture, but no video stream")
        known = tuple(stream.index for stream in moving if stream.codec_context)
        require(known, "there is no decoder for its video")
        yield container.streams[_main(path, path.stat().st_ctime_ns, known) if len(known) > 1 else known[0]]


@lru_cache(maxsize=64)
def _main(path: Path, changed: int, indices: tuple[int, ...]) -> int:
    """Of the streams that are not sparse, the largest; and among equals the one that a player would show."""
    with _container(path) as container:
        streams, counts = [container.streams[index] for index in indices], Counter[int]()
        with suppress(av.FFmpegError):
            counts.update(p.stream.index for p in islice(container.demux(streams), _PACKETS_COUNTED) if p.size)

        def merit(stream: Any) -> tuple[bool, int, bool]:
            dense = _SPARSE * counts[stream.index] >= max(counts.values(), default=0)
            area = stream.codec_context.width * stream.codec_context.height
            return dense, area, bool(stream.disposition & Disposition.default)

        return max(streams, key=merit).index


@contextmanager
def _container(path: Path) -> Iterator[Any]:
    """Opening the file here keeps FFmpeg from reading its name as a URL, and the whitelist a playlist's entries."""
    with path.open("rb") as file:
        read: Any = partial(av.open, file, "r", options={"protocol_whitelist": "file"})
        try:
            container = read()
        except UnicodeDecodeError:  # of a title, say. Only av 18 raises this, and only av 18 has the option
            file.seek(0)
            container = read(metadata_errors="replace")
        with container:
            yield container
