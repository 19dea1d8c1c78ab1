"""Long recordings that are joined from clips, and the scores of a timeline on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

Event = tuple[float, float, str]


@dataclass(frozen=True)
class Scene:
    """How clips are joined.

    Attributes:
        size: The frame's height and width. Each clip stands off centre in it, enlarged by ``zoom``.
        noise: The deviation of the sensor's noise, in grey levels.
        still: The shortest and the longest stretch between clips, in seconds.
        moves: Whether each clip is at another place.
        empty: Whether the stretches show the empty background, and not the clip's last frame.
        key_frames: If it is given, every so many frames is a key frame, and there are no B-frames, as from a camera.
    """

    size: tuple[int, int] = (120, 160)
    zoom: float = 1.0
    noise: float = 4.0
    still: tuple[float, float] = (1.5, 4.0)
    moves: bool = False
    empty: bool = False
    rate: int = 25
    codec: str = "libx264"
    key_frames: int | None = None


def join(path: Path, clips: Sequence[tuple[Path, str]], scene: Scene, seed: int = 0) -> list[Event]:
    """Write the recording, and return its events."""
    rng, events = np.random.default_rng(seed), list[Event]()
    pictures = noisy(_pictures(clips, scene, rng, events), scene.noise, rng)
    write(path, pictures, scene.rate, scene.codec, key_frames=scene.key_frames)
    return events


def side_by_side(
    path: Path, actors: Sequence[Sequence[tuple[Path, str]]], scene: Scene, seed: int = 0
) -> list[list[Event]]:
    """Write a recording with a strip for each actor's clips, and return each one's events. The scene is one strip's."""
    rng = np.random.default_rng(seed)
    events = [list[Event]() for _ in actors]
    strips = [list(_pictures(clips, scene, rng, own)) for clips, own in zip(actors, events, strict=True)]
    frames = (np.hstack([strip[min(n, len(strip) - 1)] for strip in strips]) for n in range(max(map(len, strips))))
    write(path, noisy(frames, scene.noise, rng), scene.rate, scene.codec)
    return events


def _pictures(
    clips: Sequence[tuple[Path, str]], scene: Scene, rng: np.random.Generator, events: list[Event]
) -> Iterator[np.ndarray]:
    """It adds to ``events`` as it goes."""
    ground = np.asarray(Image.fromarray(rng.integers(70, 150, (6, 8), np.uint8)).resize(scene.size[::-1]))
    count, place = 0, (0.8, 0.15)
    for source, label in clips:
        place = tuple(rng.random(2)) if scene.moves else place
        shown = [_pasted(ground, frame, place, scene.zoom) for frame in _frames(source)]
        before, after = (round(rng.uniform(*scene.still) * scene.rate / 2) for _ in range(2))
        events.append(((count + before) / scene.rate, (count + before + len(shown)) / scene.rate, label))
        first, last = (ground, ground) if scene.empty else (shown[0], shown[-1])
        yield from [*[first] * before, *shown, *[last] * after]
        count += before + len(shown) + after


def noisy(pictures: Iterable[np.ndarray], deviation: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for picture in pictures:
        yield (picture + deviation * rng.standard_normal(picture.shape, np.float32)).round().clip(0, 255).astype("u1")


def write(
    path: Path,
    pictures: Iterable[np.ndarray],
    rate: int,
    codec: str = "libx264",
    times: Sequence[float] = (),
    key_frames: int | None = None,
) -> None:
    """Grey pictures as a video: at a steady rate, or at these seconds."""
    options = {"libx264": {"crf": "20", "preset": "veryfast"}, "mpeg4": {"qmin": "2", "qmax": "4"}}.get(codec, {})
    options |= {"g": str(key_frames), "bf": "0"} if key_frames else {}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options | {"threads": "1"})
        for number, picture in enumerate(pictures):
            if not number:
                stream.codec_context.height, stream.codec_context.width = picture.shape
                stream.codec_context.time_base = Fraction(1, 1000 if len(times) else rate)
            frame = av.VideoFrame.from_ndarray(picture, format="gray").reformat(format="yuv420p")
            frame.pts = round(1000 * times[number]) if len(times) else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def matches(found: Sequence[Event], true: Sequence[Event], least_iou: float = 0.3) -> int:
    """How many events have the label of a true one, and overlap it that much. Each true one counts once."""
    left = list(true)
    for start, end, label in found:
        for other in left:
            overlap = (min(end, other[1]) - max(start, other[0])) / (max(end, other[1]) - min(start, other[0]))
            if other[2] == label and overlap >= least_iou:
                left.remove(other)
                break
    return len(true) - len(left)


def _frames(path: Path) -> list[Image.Image]:
    with av.open(str(path)) as container:
        return [frame.to_image().convert("L") for frame in container.decode(video=0)]


def _pasted(ground: np.ndarray, frame: Image.Image, place: Sequence[float], zoom: float) -> np.ndarray:
    figure, picture = np.asarray(frame.resize([round(side * zoom) for side in frame.size])), ground.copy()
    top, left = (
        round(share * (whole - own)) for share, whole, own in zip(place, ground.shape, figure.shape, strict=True)
    )
    picture[top : top + figure.shape[0], left : left + figure.shape[1]] = figure
    return picture
