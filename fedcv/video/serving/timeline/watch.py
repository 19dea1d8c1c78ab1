"""The timeline of a camera, as it happens."""

import logging
import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from fedcv.errors import FedCVError
from fedcv.system.console import say
from fedcv.video.io.live import Break, Camera
from fedcv.video.serving.timeline.search import Event
from fedcv.video.serving.timeline.stream import Labeller

_log = logging.getLogger("fedcv")
_SECONDS_BETWEEN_DROPS = 5.0

Record = dict[str, Any]


def watch(labeller: Labeller, camera: Camera, seconds: float | None) -> Iterator[Record]:
    """A record for each event, each gap and each spell of dropped frames. An interrupt first gives what is pending."""
    watch = _Watch(labeller, camera)
    try:
        for item in camera:
            if isinstance(item, Break):
                yield from watch.lost(item.reason)
            elif seconds is not None and item.time >= seconds:
                break
            else:
                yield from watch.take(*item)
    except (KeyboardInterrupt, FedCVError):
        yield from watch.close()
        raise
    yield from watch.close()


class _Watch:
    def __init__(self, labeller: Labeller, camera: Camera) -> None:
        self._labeller, self._camera, self._scanner = labeller, camera, labeller.scanner()
        self._last: float | None = None
        self._reason: str | None = None
        """Why the connection is down."""
        self._tracks_before = self._tracks = self._drops_told = 0
        self._dropping_since = math.inf

    def take(self, time: float, picture: Any) -> Iterator[Record]:
        if picture is None:
            yield from self._events(self._scanner.settled(time))
            return
        if self._last is None:
            say(f"Watching {self._camera.name}. Stop with Ctrl-C.")
        elif self._reason:
            say(f"{self._camera.name} is back, after {time - self._last:.1f} s.")
            yield from self._gap(time)
        if self._camera.dropped > self._drops_told:
            self._dropping_since = min(self._dropping_since, self._last or 0.0)
        self._last = time
        if time - self._dropping_since >= _SECONDS_BETWEEN_DROPS:
            yield from self._drops()
        yield from self._events(self._scanner.add(time, picture))

    def lost(self, reason: str) -> Iterator[Record]:
        _log.warning("Lost %s: %s. Connecting again.", self._camera.name, reason)
        yield from self._events(self._scanner.finish())
        self._scanner, self._reason, self._tracks_before = (
            self._labeller.scanner(),
            self._reason or reason,
            self._tracks,
        )

    def close(self) -> Iterator[Record]:
        yield from self._events(self._scanner.finish())
        yield from self._drops()
        yield from self._gap(self._camera.now())

    def _gap(self, end: float) -> Iterator[Record]:
        reason, self._reason = self._reason, None
        if reason:
            yield self._record("gap", self._last or 0.0, end) | {"reason": reason}

    def _drops(self) -> Iterator[Record]:
        if count := self._camera.dropped - self._drops_told:
            end = self._last or 0.0
            start, self._dropping_since, self._drops_told = (
                min(self._dropping_since, end),
                math.inf,
                self._drops_told + count,
            )
            _log.warning("Fell behind %s, and dropped %d frames. Events may be missed.", self._camera.name, count)
            yield self._record("dropped", start, end) | {"frames": count}

    def _events(self, events: list[Event]) -> Iterator[Record]:
        for event in events:
            record = self._record("event", event.start, event.end)
            record |= {"label": self._labeller.model.answers[event.label], "confidence": round(event.confidence, 4)}
            if event.track is not None:  # no number is used again after a gap
                self._tracks = max(self._tracks, track := event.track + self._tracks_before)
                record |= {"track": track, **dict(zip(("x", "y", "width", "height"), event.box, strict=True))}
            yield record

    def _record(self, kind: str, start: float, end: float) -> Record:
        start_time, end_time = (
            datetime.fromtimestamp(self._camera.clock(second)).astimezone().isoformat(timespec="milliseconds")
            for second in (start, end)
        )
        times = {"start": round(start, 3), "end": round(end, 3), "start_time": start_time, "end_time": end_time}
        return {"type": kind, "source": self._camera.name, **times}
