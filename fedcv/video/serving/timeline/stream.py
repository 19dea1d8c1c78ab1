"""From frames to events in one pass, which holds only the frames that a window may still need."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from fedcv.errors import require
from fedcv.video.encoders.base import Encoder, leaves_of
from fedcv.video.io.decode import Picture, Size, pick_frames
from fedcv.video.io.motion import TICK, Watcher, crop_to_motion, cut_out, resized
from fedcv.video.serving.footage import crop_of, require_same_encoder
from fedcv.video.serving.timeline.search import Event, Search
from fedcv.video.serving.timeline.settings import choose
from fedcv.video.tracking.follower import Follower, Step, choose_detector
from fedcv.video.tracking.people import around, grown, pixels_of, shared_area, sides
from fedcv.video.tracking.tracks import steady_view

_SLACK = 1e-3  # seconds, for the rounding of time stamps
# Logits off unknown, since a window is cut less well than the clips that set its threshold. A logit is the
# threshold's step, so this scales inversely with the softness in models/unknown.py.
_LENIENCE = 1.0
_MARGIN = 0.25  # around a person's boxes, over their longer side
_COVERED = 0.5  # the share of a track's box in another's, from which the motion there is the other's


class Labeller:
    """An action model, and how its timeline is made.

    Args:
        windows: The windows' lengths in seconds. By default, the usual lengths of the training clips.
        threshold: The least confidence of a window. By default it comes from the validation clips.
        unknown: Whether motion that is far from all classes gets the label unknown, if the model can tell.
        by_track: Follow each person, and label each apart.
        detector: For that: an object detector of transformers, or motion.
    """

    def __init__(
        self,
        model: Any,
        windows: Sequence[float] | None = None,
        threshold: float | None = None,
        unknown: bool = True,
        by_track: bool = False,
        detector: str | None = None,
    ) -> None:
        require_same_encoder(model.description, model.encoder)
        require(by_track or not detector, "--detector needs --by_track.")
        self.model, self.unknown = model, unknown
        self.windows, self.threshold = choose(
            model.run_notes.get("timeline", {}), model.num_classes, windows, threshold
        )
        self.detector = choose_detector(detector, str(model.device)) if by_track else None

    def scanner(self) -> "Scanner":
        return TrackScanner(self) if self.detector else Scanner(self)

    def search(self, sampled: Callable[[int, float, float], np.ndarray]) -> Search:
        """``sampled`` gives the frames of a window for the encoder of that number."""
        return Search(self.windows, self.threshold, partial(self._classify, sampled), self.model.num_classes)

    @torch.no_grad()
    def _classify(self, sampled: Any, windows: list[tuple[float, float]]) -> list[tuple[int, float]]:
        latents = [
            encoder.encode(torch.from_numpy(np.stack([sampled(number, *window) for window in windows])))
            for number, encoder in enumerate(leaves_of(self.model.encoder))
        ]
        joined = torch.cat([part.float().to(self.model.device) for part in latents], 2)
        logits = (self.model.answer if self.unknown else self.model)(joined).float()
        logits[:, self.model.num_classes :] -= _LENIENCE
        confidence, labels = logits.softmax(1).max(1)
        return list(zip(labels.tolist(), confidence.tolist(), strict=True))


class Scanner:
    """Takes the frames of one unbroken recording, and gives each event once it is settled."""

    def __init__(self, labeller: Labeller) -> None:
        self._labeller, self._encoders = labeller, leaves_of(labeller.model.encoder)
        self._crops = crop_of(labeller.model.description) == "motion"
        self._spacing = min(labeller.windows) / (2 * max(encoder.frames for encoder in self._encoders))
        self._shapes: list[tuple[Size | None, float | None]] = [(e.size, e.centre_crop()) for e in self._encoders]
        if self._crops or labeller.detector:
            self._shapes = [(None, None)]
        self._times: deque[float] = deque()
        self._frames: deque[list[np.ndarray]] = deque()
        self._watcher, self._search = Watcher(), labeller.search(self._sampled)
        self._watched = self._last = -math.inf

    def add(self, time: float, picture: Picture) -> list[Event]:
        if (watched := self._hold(time, picture)) is None:
            return []
        self._search.add(watched, self._watcher.moved_at_last(self._frames[-1][0]))
        self._forget_before(self._search.earliest(time))
        return self.settled(time)

    def settled(self, now: float) -> list[Event]:
        return self._search.settled(now)

    def finish(self) -> list[Event]:
        return self._search.events()

    def _hold(self, time: float, picture: Picture) -> float | None:
        """If this frame is one to look for motion in, the second of the last such.

        Frames that come much faster than the shortest window samples them are passed over.
        """
        period, self._last = time - self._last, time
        ticks = time - self._watched >= TICK - min(period, TICK) / 2 - _SLACK
        if ticks or time - self._times[-1] >= self._spacing - _SLACK:
            self._times.append(time)
            self._frames.append([picture(*shape) for shape in self._shapes])
        if not ticks:
            return None
        watched, self._watched = self._watched, time
        return watched

    def _forget_before(self, time: float) -> None:
        while self._times[0] < time:
            self._times.popleft()
            self._frames.popleft()

    def _picked(self, encoder: Encoder, start: float, end: float) -> list[int]:
        times = list(self._times)
        span = slice(bisect_left(times, start), bisect_right(times, end))
        return pick_frames(times[span], range(len(times))[span], encoder.frames)

    def _sampled(self, number: int, start: float, end: float) -> np.ndarray:
        encoder = self._encoders[number]
        frames = [self._frames[row][0 if self._crops else number] for row in self._picked(encoder, start, end)]
        return _cropped(frames, encoder.size) if self._crops else np.stack(frames)


@dataclass
class _Lane:
    """One track's search; and its latest seconds and boxes, in the pixels of the frames that are held."""

    search: Search
    times: deque[float] = field(default_factory=deque)
    boxes: deque[np.ndarray] = field(default_factory=deque)

    def between(self, start: float, end: float) -> list[np.ndarray]:
        """At least one box."""
        first = max(0, bisect_right(self.times, start) - 1)
        return list(islice(self.boxes, first, max(first + 1, bisect_right(self.times, end))))


class TrackScanner(Scanner):
    """A search for each track, which sees only what moves around that person."""

    def __init__(self, labeller: Labeller) -> None:
        super().__init__(labeller)
        assert labeller.detector is not None
        self._follower, self._lanes = Follower(labeller.detector), dict[int, _Lane]()
        self._memory = 4 * max(labeller.windows) + 10  # seconds of a track's boxes

    def add(self, time: float, picture: Picture) -> list[Event]:
        return [event for step in self._follower.add(time, picture) for event in self._step(step)]

    def settled(self, now: float) -> list[Event]:
        return [self._placed(n, event) for n, lane in self._lanes.items() for event in lane.search.settled(now)]

    def finish(self) -> list[Event]:
        found = [event for step in self._follower.flush() for event in self._step(step)]
        return found + [self._placed(n, event) for n, lane in self._lanes.items() for event in lane.search.events()]

    def _step(self, step: Step) -> Iterator[Event]:
        watched = self._hold(step.time, step.picture)
        frame = self._frames[-1][0]
        if step.seen and not self._lanes:
            self._zoom = np.divide(step.picture.full_size(), frame.shape[:2])[::-1]
        for number, box in (step.seen or {}).items():
            if number not in self._lanes:
                self._lanes[number] = _Lane(self._labeller.search(partial(self._sampled_of, number)))
            lane = self._lanes[number]
            lane.times.append(step.time)
            lane.boxes.append(box[:4] * np.tile(frame.shape[1::-1], 2))
            while lane.times[0] < step.time - self._memory:
                lane.times.popleft()
                lane.boxes.popleft()
        if watched is None:
            return
        self._watcher.moved_at_last(frame)
        regions = self._regions(step.time - 3 * TICK, step.time)
        for number, lane in list(self._lanes.items()):
            moving = number in regions and self._watcher.moved_in(pixels_of(regions[number], frame.shape))
            lane.search.add(watched, moving)
            events = lane.search.settled(step.time) if number in step.alive else lane.search.events()
            yield from (self._placed(number, event) for event in events)
            if number not in step.alive:
                del self._lanes[number]
        self._forget_before(min([step.time, *(lane.search.earliest(step.time) for lane in self._lanes.values())]))

    def _regions(self, start: float, end: float) -> dict[int, np.ndarray]:
        """By track, the box around it in that time; but none for one that lies in a larger or more recent track's.

        Such a track is a limb that was taken for a person, or someone who is hidden or gone.
        """
        boxes = {number: around(lane.between(start, end)) for number, lane in self._lanes.items()}
        regions: dict[int, np.ndarray] = {}
        for number in sorted(boxes, key=lambda n: (self._lanes[n].times[-1] < start, -sides(boxes[n]).prod())):
            box = boxes[number]
            if all(shared_area(box, other) <= _COVERED * sides(box).prod() for other in regions.values()):
                regions[number] = box
        return regions

    def _placed(self, number: int, event: Event) -> Event:
        box = around(self._lanes[number].between(event.start, event.end)) * np.tile(self._zoom, 2)
        return event._replace(track=number + 1, box=tuple(np.round([*box[:2], *sides(box)], 1).tolist()))

    def _sampled_of(self, track: int, number: int, start: float, end: float) -> np.ndarray:
        encoder, lane = self._encoders[number], self._lanes[track]
        rows = self._picked(encoder, start, end)
        if not self._crops:  # as in the clips that fedcv track cuts
            view, views = None, []
            for row in rows:
                box = lane.between(self._times[row], self._times[row])[0]
                views.append(view := steady_view(view, box, encoder.size[1] / encoder.size[0]))
            return np.stack([cut_out(self._frames[r][0], v, encoder.size) for r, v in zip(rows, views, strict=True)])
        first, own = self._frames[rows[0]][0], around(lane.between(start, end))
        # Of someone who has stood still since the start, a detector of motion may have found only a limb.
        margin, live = _MARGIN * max(*sides(own), *encoder.size), np.zeros(first.shape[:2], bool)
        live[pixels_of(grown(own, margin, margin), first.shape)] = True
        for other in self._regions(start, end).values():
            live[pixels_of(other, first.shape)] = False
        live[pixels_of(own, first.shape)] = True
        reach = 4 * margin + min(encoder.size) / 2
        part = pixels_of(grown(own, reach, reach), first.shape)
        return _cropped([self._frames[row][0][part] for row in rows], encoder.size, live[part])


def _cropped(frames: list[np.ndarray], size: Size, within: np.ndarray | None = None) -> np.ndarray:
    moving = crop_to_motion(frames, size, within)
    return np.stack([resized(frame, size) for frame in frames]) if moving is None else moving
