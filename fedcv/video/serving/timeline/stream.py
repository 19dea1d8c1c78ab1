"""One pass over a recording, which holds only the frames that a window may still need."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from fedcv.errors import FedCVError, require
from fedcv.video.encoders.base import Encoder, JoinedEncoder
from fedcv.video.io.decode import Size, each_frame, is_features, pick_frames
from fedcv.video.io.manifest import Clip
from fedcv.video.io.motion import TICK, Watcher, crop_to_motion, resized
from fedcv.video.models.client import ClipClient
from fedcv.video.serving.footage import crop_of
from fedcv.video.serving.timeline.search import Event, Search

_SLACK = 1e-3  # seconds, for the rounding of time stamps


@dataclass
class Recording:
    """What was found in one recording, from ``start`` to ``end``. After a ``fault``, that is as far as it was read."""

    clip: Clip
    start: float = 0.0
    end: float = 0.0
    events: list[Event] = field(default_factory=list)
    fault: str | None = None


def scan(
    model: ClipClient,
    clip: Clip,
    windows: Sequence[float],
    threshold: float,
    frame_rate: float | None,
    on_second: Callable[[], None],
) -> Recording:
    held = _Held(model, min(windows))
    search, watcher, found = Search(windows, threshold, held.classify), Watcher(), Recording(clip)
    watched, period = -math.inf, 0.0
    try:
        require(not is_features(clip), "it holds features, and a timeline needs footage, to see when something moves")
        for number, (time, picture) in enumerate(each_frame(clip, frame_rate)):
            if not number:
                found.start = found.end = time
            for _ in range(int(time - found.start) - int(found.end - found.start)):
                on_second()
            period, found.end = time - found.end, time
            ticks = time - watched >= TICK - period / 2 - _SLACK
            if ticks or held.wants(time):
                held.add(time, [picture(*shape) for shape in held.shapes])
            if ticks:
                search.add(watched, watcher.moved_at_last(held.frames[0][-1]))
                held.forget_before(search.earliest(time))
                watched = time
        require(held.times, "it has no frames")
    except FedCVError as error:
        found.fault = str(error)
    found.end += period
    found.events = search.events()
    return found


class _Held:
    """The latest frames, in the shape that each of the model's encoders takes, and the model's answers for them."""

    def __init__(self, model: ClipClient, shortest: float) -> None:
        self._model, self._encoders = model, _leaves(model.encoder)
        self._crops = crop_of(model.description) == "motion"
        self._spacing = shortest / (2 * max(encoder.frames for encoder in self._encoders))
        self.shapes: list[tuple[Size | None, float | None]] = [(e.size, e.centre_crop()) for e in self._encoders]
        if self._crops:
            self.shapes = [(None, None)]
        self.times: deque[float] = deque()
        self.frames: list[deque[np.ndarray]] = [deque() for _ in self.shapes]

    def wants(self, time: float) -> bool:
        """Frames that come much faster than the shortest window samples them are passed over."""
        return time - self.times[-1] >= self._spacing - _SLACK

    def add(self, time: float, frames: list[np.ndarray]) -> None:
        self.times.append(time)
        for held, frame in zip(self.frames, frames, strict=True):
            held.append(frame)

    def forget_before(self, time: float) -> None:
        while self.times[0] < time:
            self.times.popleft()
            for held in self.frames:
                held.popleft()

    @torch.no_grad()
    def classify(self, windows: list[tuple[float, float]]) -> list[tuple[int, float]]:
        latents = [
            encoder.encode(torch.from_numpy(np.stack([self._sampled(number, *window) for window in windows])))
            for number, encoder in enumerate(self._encoders)
        ]
        joined = torch.cat([part.float().to(self._model.device) for part in latents], 2)
        confidence, labels = self._model(joined).float().softmax(1).max(1)
        return list(zip(labels.tolist(), confidence.tolist(), strict=True))

    def _sampled(self, number: int, start: float, end: float) -> np.ndarray:
        encoder, times = self._encoders[number], list(self.times)
        span = slice(bisect_left(times, start), bisect_right(times, end))
        frames = pick_frames(times[span], list(self.frames[0 if self._crops else number])[span], encoder.frames)
        if not self._crops:
            return np.stack(frames)
        moving = crop_to_motion(frames, encoder.size)
        return np.stack([resized(frame, encoder.size) for frame in frames]) if moving is None else moving


def _leaves(encoder: Encoder) -> list[Encoder]:
    if isinstance(encoder, JoinedEncoder):
        return [leaf for part in encoder.parts for leaf in _leaves(part)]
    return [encoder]
