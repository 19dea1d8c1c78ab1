"""The timeline of all recordings under a path."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcv.errors import require_positive
from fedcv.system.console import progress
from fedcv.video.io.decode import frame_files, is_features, is_frames, stated_shape
from fedcv.video.io.layouts import read_and_say
from fedcv.video.io.manifest import Clip
from fedcv.video.models.client import ClipClient
from fedcv.video.serving.footage import crop_of, require_same_encoder
from fedcv.video.serving.timeline.picture import draw
from fedcv.video.serving.timeline.settings import choose
from fedcv.video.serving.timeline.stream import Recording, scan

_log = logging.getLogger("fedcv")
_OTHER_SHAPE = 1.3


@dataclass
class Timeline:
    recordings: list[Recording]
    classes: list[str]

    @property
    def faults(self) -> dict[str, str]:
        """By path, why a recording was not read to its end. The events before the fault are kept."""
        return {str(found.clip): found.fault for found in self.recordings if found.fault}

    def columns(self) -> dict[str, list[Any]]:
        """A row for each event, with times in seconds since its file's first frame."""
        rows = [
            (str(found.clip.path), round(e.start, 3), round(e.end, 3), self.classes[e.label], round(e.confidence, 4))
            for found in self.recordings
            for e in found.events
        ]
        return {
            name: [row[i] for row in rows] for i, name in enumerate(("path", "start", "end", "label", "confidence"))
        }

    def draw(self, path: str | Path) -> None:
        """Write a picture, as .png, .svg or .pdf."""
        draw(self.recordings, self.classes, Path(path))


def find_events(
    model: ClipClient,
    path: Path,
    windows: Sequence[float] | None,
    threshold: float | None,
    camera: str | None,
    frame_rate: float | None,
) -> Timeline:
    require_positive("predict", frame_rate=frame_rate)
    require_same_encoder(model.description, model.encoder)
    noted = model.run_notes.get("timeline", {})
    clips = read_and_say(path, labelled=False)[1]
    windows, threshold = choose(noted, model.num_classes, windows, threshold)
    if frame_rate and not any(map(is_frames, clips)):
        _log.warning("--frame_rate is for folders of frames. Videos have their own times.")
    shapes = [_shape(clip, frame_rate) for clip in clips]
    if "aspect" in noted and crop_of(model.description) == "none":
        for clip, (_, aspect) in zip(clips, shapes, strict=True):
            if aspect and not 1 / _OTHER_SHAPE < aspect / noted["aspect"] < _OTHER_SHAPE:
                advice = "If people are smaller or off centre in it, train with --data.crop motion"
                _log.warning("The frames of %s have another shape than the training clips'. %s.", clip, advice)
                break

    recordings: dict[int, Recording] = {}
    cameras = [clip.camera if camera is None else str(camera) for clip in clips]
    with progress("Seconds read", max(1, sum(int(seconds) for seconds, _ in shapes))) as advance:
        for name in dict.fromkeys(cameras):
            with model.at_camera(name):
                for row in (row for row, own in enumerate(cameras) if own == name):
                    recordings[row] = found = scan(model, clips[row], windows, threshold, frame_rate, advance)
                    if not found.fault and (seconds := found.end - found.start) < windows[0]:
                        text = (
                            "%s lasts %.2f s, which is shorter than the shortest window, %g s. It may show too little."
                        )
                        _log.warning(text, found.clip, seconds, windows[0])
    return Timeline([recordings[row] for row in range(len(clips))], model.classes)


def _shape(clip: Clip, frame_rate: float | None) -> tuple[float, float]:
    """Its seconds and aspect, as far as they are known before it is read."""
    if is_frames(clip) and frame_rate:
        return len(frame_files(clip)) / frame_rate, 0.0
    return (None if is_features(clip) else stated_shape(clip)) or (0.0, 0.0)
