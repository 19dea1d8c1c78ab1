"""The timeline of all recordings under a path."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcv.errors import FedCVError, require, require_positive
from fedcv.system.console import progress
from fedcv.video.io.decode import each_frame, expected_shape, is_features, is_frames
from fedcv.video.io.layouts import read_and_say
from fedcv.video.io.manifest import Clip
from fedcv.video.serving.footage import crop_of
from fedcv.video.serving.timeline.picture import draw
from fedcv.video.serving.timeline.search import Event
from fedcv.video.serving.timeline.stream import Labeller

_log = logging.getLogger("fedcv")
_OTHER_SHAPE = 1.3
_COLUMNS = ("path", "start", "end", "label", "confidence")
_OF_A_TRACK = ("track", "x", "y", "width", "height")


@dataclass
class Recording:
    """What was found in one recording, from ``start`` to ``end``. After a ``fault``, that is as far as it was read."""

    clip: Clip
    start: float = 0.0
    end: float = 0.0
    events: list[Event] = field(default_factory=list)
    fault: str | None = None


@dataclass
class Timeline:
    recordings: list[Recording]
    classes: list[str]
    by_track: bool = False

    @property
    def faults(self) -> dict[str, str]:
        """By path, why a recording was not read to its end. The events before the fault are kept."""
        return {str(found.clip): found.fault for found in self.recordings if found.fault}

    def columns(self) -> dict[str, list[Any]]:
        """A row for each event, with times in seconds since its file's first frame."""
        rows = [
            (
                str(found.clip.path),
                *(round(time, 3) for time in e[:2]),
                self.classes[e.label],
                round(e.confidence, 4),
                e.track,
                *e.box,
            )
            for found in self.recordings
            for e in found.events
        ]
        return {name: [row[i] for row in rows] for i, name in enumerate(_COLUMNS + _OF_A_TRACK * self.by_track)}

    def draw(self, path: str | Path) -> None:
        """Write a picture, as .png, .svg or .pdf."""
        draw(self.recordings, self.classes, Path(path))


def find_events(labeller: Labeller, path: Path, camera: str | None, frame_rate: float | None) -> Timeline:
    require_positive("predict", frame_rate=frame_rate)
    model, shortest = labeller.model, labeller.windows[0]
    noted = model.run_notes.get("timeline", {})
    clips = read_and_say(path, labelled=False)[1]
    if frame_rate and not any(map(is_frames, clips)):
        _log.warning("--frame_rate is for folders of frames. Videos have their own times.")
    shapes = [expected_shape(clip, frame_rate) for clip in clips]
    if "aspect" in noted and crop_of(model.description) == "none" and not labeller.detector:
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
                    recordings[row] = found = _scan(labeller, clips[row], frame_rate, advance)
                    if not found.fault and (seconds := found.end - found.start) < shortest:
                        text = (
                            "%s lasts %.2f s, which is shorter than the shortest window, %g s. It may show too little."
                        )
                        _log.warning(text, found.clip, seconds, shortest)
    return Timeline([recordings[row] for row in range(len(clips))], model.answers, bool(labeller.detector))


def _scan(labeller: Labeller, clip: Clip, frame_rate: float | None, on_second: Callable[[], None]) -> Recording:
    scanner, found, period, number = labeller.scanner(), Recording(clip), 0.0, -1
    try:
        require(not is_features(clip), "it holds features, and a timeline needs footage, to see when something moves")
        for number, (time, picture) in enumerate(each_frame(clip, frame_rate)):
            if not number:
                found.start = found.end = time
            for _ in range(int(time - found.start) - int(found.end - found.start)):
                on_second()
            period, found.end = time - found.end, time
            found.events += scanner.add(time, picture)
        require(number >= 0, "it has no frames")
    except FedCVError as error:
        found.fault = str(error)
    found.end += period
    found.events = sorted(found.events + scanner.finish(), key=lambda event: event.start)
    return found
