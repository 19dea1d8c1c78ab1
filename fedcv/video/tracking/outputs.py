"""Tracks in other forms: MOTChallenge's text, a video with the boxes drawn, and a clip for each track."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from fedcv.data.tables import write_table
from fedcv.storage.files import replacing, write_text
from fedcv.video.io.motion import cut_out
from fedcv.video.tracking.tracks import Tracks, steady_view

MANIFEST = "clips.csv"
_CLIP = (256, 192)
_TICKS = 1000  # a second


def write_mot(tracks: Tracks, path: Path) -> None:
    """Its frames and pixels count from 1."""
    lines = (
        f"{f + 1},{n},{x + 1:.1f},{y + 1:.1f},{w},{h},{sure},-1,-1,-1\n" for n, f, _, x, y, w, h, sure in tracks.rows()
    )
    write_text(path, "".join(lines))


def draw(tracks: Tracks, path: Path) -> None:
    size, colours = (tracks.size[0] + 1) // 2 * 2, colormaps["tab10"](range(10), bytes=True)[:, :3].tolist()
    shape, line = (size, (tracks.size[1] + 1) // 2 * 2), max(2, size // 300)
    with _video(path, shape) as add:
        for time, picture, boxes in tracks.again("Frames drawn"):
            pen = ImageDraw.Draw(image := Image.fromarray(picture(shape, None)))
            for number, box in boxes.items():
                colour, corner = tuple(colours[number % len(colours)]), (box[0], max(0, box[1] - 9 * line))
                pen.rectangle(box[:4].tolist(), outline=colour, width=line)
                pen.text(corner, str(number), "white", font_size=8 * line, stroke_width=line, stroke_fill=colour)
            add(time, np.asarray(image))


def write_clips(tracks: Tracks, folder: Path, camera: str) -> None:
    """With a manifest whose labels are empty. Its columns of notes say where each clip came from."""
    folder.mkdir(exist_ok=True)
    views: dict[int, np.ndarray] = {}
    writers: dict[int, tuple[ExitStack, Any]] = {}
    with ExitStack() as everything:
        for time, picture, boxes in tracks.again("Frames cut"):
            for number in writers.keys() - boxes.keys():
                writers.pop(number)[0].close()
            frame = picture(tracks.size, None) if boxes else None
            for number, box in boxes.items():
                if number not in writers:
                    own = everything.enter_context(ExitStack())
                    writers[number] = own, own.enter_context(_video(folder / _name(number), _CLIP))
                views[number] = steady_view(views.get(number), box, _CLIP[1] / _CLIP[0])
                assert frame is not None
                writers[number][1](time, cut_out(frame, views[number], _CLIP))
    rows = [
        (_name(number), camera, "", str(tracks.clip.path), number, round(tracks.times[track.first], 3))
        for number, track in tracks.by_number.items()
    ]
    write_table(folder / MANIFEST, ("path", "camera", "label", "note_recording", "note_track", "note_second"), rows)


def _name(number: int) -> str:
    return f"track{number:04}.mp4"


@contextmanager
def _video(path: Path, size: tuple[int, int]) -> Iterator[Any]:
    """Yield ``add(second, RGB bytes)``, for an MP4 whose frames keep their times."""
    with replacing(path) as partial, partial.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("h264", options={"crf": "20", "preset": "veryfast", "bf": "0"})
        stream.height, stream.width = size
        stream.codec_context.time_base = Fraction(1, _TICKS)
        first, last = None, -1

        def add(second: float, pixels: np.ndarray) -> None:
            nonlocal first, last
            first = second if first is None else first
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = last = max(last + 1, round((second - first) * _TICKS))
            container.mux(stream.encode(frame))

        yield add
        container.mux(stream.encode())
