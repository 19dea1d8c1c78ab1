"""Reading evenly spaced frames from a video file, a folder of images, or an array of per-frame features."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import av
import numpy as np
from PIL import Image

from fedcv import limits
from fedcv.errors import FedCVError, require, require_choice
from fedcv.video.io.containers import Orientation, opened, pixel_aspect, rough_seconds
from fedcv.video.io.manifest import IMAGE_SUFFIXES, Clip
from fedcv.video.io.motion import crop_to_motion, working_size
from fedcv.video.io.stills import Stills, frames_in, is_deep
from fedcv.video.io.streams import first_frame, timed_frames

CROPS = ("none", "motion")
_MAX_HELD_FRAMES, _MAX_HELD_BYTES = 512, 1e8

_log = logging.getLogger("fedcv")

Size = tuple[int, int]
_Frame = TypeVar("_Frame")


class Picture(NamedTuple):
    """A decoded frame. It gives RGB bytes from a size and a centre; without a size, at the one for finding motion."""

    read: Callable[[Size | None, float | None], np.ndarray]
    full_size: Callable[[], Size]
    """The height and width that a player shows."""

    def __call__(self, size: Size | None, centre: float | None) -> np.ndarray:
        return self.read(size, centre)


def is_features(clip: Clip) -> bool:
    return clip.path.suffix.lower() == ".npy"


def sample_indices(length: int, count: int) -> np.ndarray:
    """``count`` indices spread evenly from the first of ``length`` to the last. A short clip repeats frames."""
    return np.linspace(0, length - 1, count).round().astype(int) if count > 1 else np.array([length // 2])


def is_frames(clip: Clip) -> bool:
    """True for a folder of frames, a tracklet or a still."""
    return clip.path.suffix.lower() in IMAGE_SUFFIXES or clip.path.is_dir()


def frame_files(clip: Clip) -> list[Path]:
    if not clip.path.is_dir():
        return [clip.path.with_name(name) for name in clip.frames] or [clip.path]
    return frames_in(clip.path)


def sample_frames(
    path: str | os.PathLike, frames: int, size: Size, centre: float | None = None, crop: str = "none"
) -> np.ndarray:
    """A video or a folder of frames as an encoder gets it, without PyTorch: bytes [frames, height, width, 3].

    Args:
        path: The video or the folder.
        frames: How many frames to take, at even times from the first to the last.
        size: The height and width that they are resized to.
        centre: The encoder's ``centre_crop()``. None stretches the whole frame.
        crop: none or motion, as the model was trained.
    """
    require_choice("sample_frames", "crop", crop, CROPS)
    try:
        return read_frames(Clip(Path(path).expanduser(), "", ""), frames, (size[0], size[1]), centre, crop)
    except FedCVError as error:
        raise FedCVError(f"{path}: {error}.") from error


def read_frames(clip: Clip, count: int, size: Size, centre: float | None = None, crop: str = "none") -> np.ndarray:
    """RGB bytes [count, height, width, 3] that span the clip, upright and resized to ``size`` (height, width).

    With ``centre`` a frame keeps its aspect ratio: it is cut to that share of the largest centred box of this shape.
    """
    if crop == "motion" and (moving := crop_to_motion(read_whole_frames(clip, count), size)) is not None:
        return moving
    return np.stack(_read(clip, count, size, centre))


def read_whole_frames(clip: Clip, count: int) -> list[np.ndarray]:
    """The same frames in their own shape, at the size for finding motion."""
    return _read(clip, count, None, None)


def _read(clip: Clip, count: int, size: Size | None, centre: float | None) -> list[np.ndarray]:
    with _decoding():
        return (_read_folder if is_frames(clip) else _read_video)(clip, count, size, centre)


def each_frame(clip: Clip, frame_rate: float | None) -> Iterator[tuple[float, Picture]]:
    """Every frame in turn, with its second. A fault in the file is raised after the frames before it."""
    with _decoding():
        if is_frames(clip):
            require(frame_rate, "it is a folder of frames, which have no times. Give --frame_rate")
            stills, own = Stills(frame_files(clip)), list[Size]()
            for index in range(len(stills.files))[_segment(clip, len(stills.files))]:
                picture = Picture(partial(_read_image, own, stills, index), lambda: stills.read(0).size[::-1])
                yield index / float(frame_rate or 1), picture
            stills.report(clip)
            return
        yield from _pictures(clip)


def stated_shape(clip: Clip) -> tuple[float, float] | None:
    """A video clip's seconds, or 0 if its header has none; and its width over its height. Not for other sources."""
    with suppress(FedCVError), _decoding(), opened(clip.path) as stream:
        if not is_frames(clip) and (frame := first_frame(stream)) is not None:
            height, width = Orientation.of(frame).size(*_with_square_pixels(frame, pixel_aspect(stream)))
            return max(0.0, (clip.end or rough_seconds(stream)) - (clip.start or 0)), width / height
    return None


def expected_shape(clip: Clip, frame_rate: float | None) -> tuple[float, float]:
    """The same of any recording, with 0 for what is not known before it is read."""
    if is_frames(clip) and frame_rate:
        return len(frame_files(clip)) / frame_rate, 0.0
    return (None if is_features(clip) else stated_shape(clip)) or (0.0, 0.0)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, Image.DecompressionBombError) as error:
        raise FedCVError(f"it cannot be decoded ({getattr(error, 'strerror', None) or error})") from error


def read_features(clip: Clip, count: int) -> np.ndarray:
    """FP32 rows [count, dimensions] that span the clip."""
    try:
        array = np.load(clip.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise FedCVError("it is not a whole .npy file of numbers") from error
    require(isinstance(array, np.ndarray) and array.dtype.kind in "fiub", "it does not hold an array of real numbers")
    require(array.ndim == 2 and array.size, f"its shape is {array.shape}, not (frames, dimensions)")
    limits.CLIP_VALUES.check("its width", count * array.shape[1])
    array = array[_segment(clip, len(array))]
    with np.errstate(over="ignore"):  # what FP32 cannot hold becomes infinite, and is named as such
        return np.asarray(array[sample_indices(len(array), count)], dtype=np.float32)


def _segment(clip: Clip, length: int) -> slice:
    start, end = clip.start or 0, length if clip.end is None else clip.end
    require(start % 1 == end % 1 == 0, "start and end must be whole frame indices, as it has no frame rate")
    if start < length < end <= length + max(2, (end - start) / 4):
        _log.warning("%s: its end, %d, is cut to its %d frames.", clip, end, length)
        end = length
    require(start < end <= length, f"it has {length} frames, so frames {start:.0f} to {end:.0f} are not in it")
    return slice(int(start), int(end))


def _read_folder(clip: Clip, count: int, size: Size | None, centre: float | None) -> list[np.ndarray]:
    files = frame_files(clip)
    require(files, "the folder holds no images")
    stills, own = Stills(files[_segment(clip, len(files))]), list[Size]()
    indices = sample_indices(len(stills.files), count).tolist()
    frames = {index: _read_image(own, stills, index, size, centre) for index in sorted(set(indices))}
    stills.report(clip)
    return [frames[index] for index in indices]


def _read_image(own: list[Size], stills: Stills, index: int, size: Size | None, centre: float | None) -> np.ndarray:
    """``own`` keeps the first frame's working size, which stands for all."""
    image = stills.read(index)
    own[:] = own or [working_size(image.height, image.width)]
    return _resized(image, size or own[0], centre)


def _resized(image: Image.Image, size: Size, centre: float | None) -> np.ndarray:
    if centre is None:
        return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
    zoom = max(size[0] / image.height, size[1] / image.width) / centre
    height, width = (max(side, int(own * zoom + 1e-6)) for side, own in zip(size, image.size[::-1], strict=True))
    top, left = (height - size[0]) // 2, (width - size[1]) // 2
    return _resized(image, (height, width), None)[top : top + size[0], left : left + size[1]]


def _read_video(clip: Clip, count: int, size: Size | None, centre: float | None) -> list[np.ndarray]:
    """Decode once, trusting no frame count, and pick frames by their times, which suits variable frame rates too.

    Whenever too many frames are held, every second one goes, so a long video takes no more memory than a short one.
    """
    times: list[float] = []
    frames: list[np.ndarray] = []
    stride = 1
    for index, (time, picture) in enumerate(_pictures(clip, threads=1)):  # clips are decoded side by side
        if index % stride == 0:
            times.append(time)
            frames.append(picture(size, centre))
        most = _MAX_HELD_FRAMES if size else min(_MAX_HELD_FRAMES, _MAX_HELD_BYTES // frames[0].nbytes)
        if len(frames) > max(most, 4 * count):
            times, frames, stride = times[::2], frames[::2], stride * 2
    require(frames, "it has no frames" + (" between start and end" if clip.start or clip.end else ""))
    if index % stride:
        times.append(time)
        frames.append(picture(size, centre))
    return pick_frames(times, frames, count)


def pick_frames(times: Sequence[float], frames: Sequence[_Frame], count: int) -> list[_Frame]:
    """Those that are nearest to ``count`` times, spread evenly from the first to the last."""
    wanted = np.linspace(times[0], times[-1], count) if count > 1 else [(times[0] + times[-1]) / 2]
    return [frames[i] for i in np.interp(wanted, times, range(len(times))).round(6).round().astype(int)]


def _pictures(clip: Clip, threads: int = 0) -> Iterator[tuple[float, Picture]]:
    """With 0 ``threads``, the decoder chooses how many it uses."""
    with opened(clip.path) as stream:
        stream.codec_context.thread_count = threads
        yield from as_pictures(timed_frames(stream, clip), pixel_aspect(stream))


def as_pictures(frames: Iterable[tuple[float, av.VideoFrame]], aspect: float) -> Iterator[tuple[float, Picture]]:
    """All are shown as the first is. ``aspect`` is a pixel's width over its height."""
    scalers: dict[Size, Any] = defaultdict(av.video.reformatter.VideoReformatter)
    way = None
    for time, frame in frames:
        if way is None:
            way = Orientation.of(frame)
            full_size = partial(way.size, *_with_square_pixels(frame, aspect))
        yield time, Picture(partial(_upright, scalers, frame, way, aspect, working_size(*full_size())), full_size)


def _with_square_pixels(frame: av.VideoFrame, aspect: float) -> Size:
    return frame.height, max(1, round(frame.width * aspect))


def _upright(
    scalers: dict[Size, Any],
    frame: av.VideoFrame,
    way: Orientation,
    aspect: float,
    own: Size,
    size: Size | None,
    centre: float | None,
) -> np.ndarray:
    size = size or own
    # Waking FFmpeg's own threads takes longer than scaling a frame.
    scale = partial(scalers[size[0], size[1]].reformat, frame, format="rgb24", threads=1)
    height, width = way.size(*size)
    if centre is None:
        return way.shown(scale(width, height, interpolation="AREA").to_ndarray())
    height, width = _with_square_pixels(frame, aspect)
    whole = scale(width, height).to_ndarray()
    return _resized(Image.fromarray(way.shown(whole)), size, centre)


def was_misread(clip: Clip, reader: int) -> bool:
    """Whether an earlier version of this reader may have decoded the clip to other pixels.

    Version 0 ignored mirroring, and cut deep images to 8 bits. Up to version 1, the first stream was taken, pixels
    counted as square, and a segment could lose the frames that are shown before their key frame.
    """
    with suppress(FedCVError), _decoding():
        if is_frames(clip):
            return reader < 1 and any(map(is_deep, frame_files(clip)[:1]))
        with opened(clip.path) as stream:
            return (
                stream.index != stream.container.streams.video[0].index
                or pixel_aspect(stream) != 1
                or bool(clip.start and stream.codec_context.has_b_frames)
                or (reader < 1 and (frame := first_frame(stream)) is not None and Orientation.of(frame).mirrors)
            )
    return True
