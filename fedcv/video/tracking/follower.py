"""From frames to numbered boxes, with the ByteTrack (Zhang et al., ECCV 2022) of the package trackers."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedcv.video.io.decode import Picture
from fedcv.video.tracking.blobs import Blobs
from fedcv.video.tracking.people import (
    RESTING,
    SURE,
    Detector,
    Person,
    body_of,
    centre,
    colours_in,
    library,
    pixels_of,
)
from fedcv.video.tracking.pretrained import PretrainedDetector

DETECTOR, RATE = "facebook/detr-resnet-50", 10.0
_LOST = 2.0  # seconds for which a track waits for its person
_BUFFER = 0.2  # boxes are grown by this share, so that quick people still overlap with themselves
_UNLIKE, _LEAST_LIKENESS = 35.0, 0.25  # levels of colour that take 1/e off an overlap, and the least that is left of it
_STEADY = 0.5  # seconds over which velocities are averaged; colours take twice as long


def choose_detector(name: str | None, device: str | None = None) -> Detector:
    library("trackers")
    return Blobs() if name == "motion" else PretrainedDetector(name or DETECTOR, device)


class Step(NamedTuple):
    """A frame, and what was found in it.

    Attributes:
        seen: By track, a box with its confidence [5], in shares of the frame's width and height. It is ``None`` for a
            frame that was not searched.
        alive: The tracks that may yet continue.
    """

    time: float
    picture: Picture
    seen: dict[int, np.ndarray] | None
    alive: frozenset[int]


class Follower:
    """Takes the frames of one recording, and gives each back with its tracks. The first few come back late.

    Args:
        rate: How many frames a second are searched, at most.
    """

    def __init__(self, detector: Detector, rate: float = RATE) -> None:
        self._detector, self._period, trackers = detector, 1 / rate, library("trackers")
        self._overlap, self._detections = trackers.BIoU(_BUFFER), library("supervision").Detections
        self._tracker = trackers.ByteTrackTracker(
            lost_track_buffer=round(30 * max(_LOST, 2.5 / rate)),  # it counts in frames of a thirtieth of a second
            frame_rate=rate,
            track_activation_threshold=SURE,
            high_conf_det_threshold=SURE,
            minimum_iou_threshold=0.06,
            iou=self,
        )
        self._people: dict[int, Person] = {}
        self._waiting: list[tuple[float, Picture, np.ndarray | None]] = []
        self._started, self._due, self._last = False, -math.inf, -math.inf

    def add(self, time: float, picture: Picture) -> Iterator[Step]:
        frame, half = None, min(time - self._last, self._period) / 2
        if self._due == -math.inf:
            self._size = self._detector.frame_size(*picture.full_size())
        if time + half > self._due + 1e-3 and time > self._last:
            frame, self._due = picture(self._size, None), max(self._due, time - half) + self._period
        self._last = time
        self._waiting.append((time, picture, frame))
        if self._started or time - self._waiting[0][0] >= self._detector.preview:
            yield from self.flush()

    def flush(self) -> Iterator[Step]:
        waiting, self._waiting = self._waiting, []
        if waiting and not self._started:
            self._detector.start([frame for _, _, frame in waiting if frame is not None])
            self._started = True
        for time, picture, frame in waiting:
            seen = None if frame is None else self._follow(frame, time)
            yield Step(time, picture, seen, frozenset(self._people))

    def _follow(self, frame: np.ndarray, time: float) -> dict[int, np.ndarray]:
        found = self._detector.detect(frame, time, list(self._people.values()))
        self._colours = {box.tobytes(): colours_in(frame, box) for box in found[:, :4]}
        followed = self._tracker.update(self._detections(found[:, :4], confidence=found[:, 4]), timestamp=time)
        seen = {}
        for row, number in enumerate(followed.tracker_id.tolist()):
            if number >= 0:
                self._update(number, frame, time, box := followed.xyxy[row], confidence := followed.confidence[row])
                if confidence > RESTING:
                    seen[number] = np.append((box / np.tile(self._size[::-1], 2)).clip(0, 1), confidence)
        alive = {track.tracker_id for track in self._tracker.tracks}
        self._people = {number: person for number, person in self._people.items() if number in alive}
        return seen

    def _update(self, number: int, frame: np.ndarray, time: float, box: np.ndarray, confidence: float) -> None:
        colours, body = self._colours[box.tobytes()], frame[pixels_of(body_of(box), frame.shape)].copy()
        if (person := self._people.get(number)) is None:
            self._people[number] = Person(box, time, time, np.zeros(2), colours, body)
            return
        elapsed = time - person.time
        moved = np.stack([box[:2] - person.box[:2], box[2:] - person.box[2:], np.zeros(2)])
        # Where a box only grows or shrinks, as when two blobs meet, one of its edges stays.
        velocity = (
            np.median(moved - (centre(person.expected(time)) - centre(person.box)) * [[1], [1], [0]], 0) / elapsed
        )
        person.velocity = person.velocity + velocity * min(1, elapsed / _STEADY) * (1 if confidence >= SURE else 0.4)
        person.box, person.time = box, time
        if confidence > RESTING:
            person.seen = time
        else:
            person.velocity = np.zeros(2)
        if confidence >= SURE:
            person.colours, person.body = (
                person.colours + (colours - person.colours) * min(1, elapsed / _STEADY / 2),
                body,
            )

    def compute(self, predicted: np.ndarray, found: np.ndarray) -> np.ndarray:
        """For the tracker: how well each track fits each box, by their overlap and their colours."""
        fits = self._overlap.compute(predicted, found)
        numbers = {track.get_state_bbox().tobytes(): track.tracker_id for track in self._tracker.tracks}
        for row, box in enumerate(predicted if len(found) else ()):
            if person := self._people.get(numbers[box.tobytes()]):
                unlike = np.array([np.abs(self._colours[other.tobytes()] - person.colours).mean() for other in found])
                fits[row] *= np.exp(-np.square(unlike / _UNLIKE)).clip(_LEAST_LIKENESS)
        return fits
