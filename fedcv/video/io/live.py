"""Frames from a camera as they come: over RTSP or HTTP, or from a device.

A thread reads and decodes, so that the network is served while the model works. It holds a bounded number of frames.
"""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import av

from fedcv.errors import require
from fedcv.video.io.addresses import DEVICE, SCHEMES, is_device, without_secrets
from fedcv.video.io.containers import pixel_aspect
from fedcv.video.io.decode import Picture, as_pictures

_DEVICES = {"linux": "v4l2", "darwin": "avfoundation", "win32": "dshow"}
_OPTIONS = {
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,srtp,udp,crypto",  # so a playlist cannot name a file
    "rtsp_flags": "prefer_tcp",
    "tls_verify": "1",
    "analyzeduration": "500000",
}
_UNSTAMPED = ("mpjpeg", "mjpeg")  # FFmpeg makes their times up
_TIMEOUTS = (10.0, 5.0)  # seconds to connect, and to wait for a packet
_RETRIES = (0.25, 2.0)  # the first and the longest wait between attempts, in seconds
_HELD = 48  # frames
_BEHIND = 1.0  # seconds: a frame that has waited longer is dropped
_JUMP = 5.0  # seconds by which time stamps may leap
_IDLE, _WAITED, _DRIFT = 0.2, 0.01, 0.25


class Frame(NamedTuple):
    """``time`` is in seconds since the stream was first opened. Without a picture, only time has passed."""

    time: float
    picture: Picture | None


class Break(NamedTuple):
    reason: str


class Camera:
    """Iterating gives the frames, and a ``Break`` wherever the connection is lost. It then connects again.

    A file that is served over HTTP is read once, and none of its frames is dropped.

    Attributes:
        name: The address, without anything that may be secret.
        dropped: How many frames have come too fast to be taken.
    """

    def __init__(self, address: str) -> None:
        self._address, self.name, self.dropped = address, without_secrets(address), 0
        known = is_device(address) or address.partition("://")[0].lower() in SCHEMES
        require(known, f"{self.name}: a stream's address starts with {', '.join(SCHEMES)}, /dev/video or {DEVICE}.")
        self._held: deque[tuple[float, Frame | Break | Exception | None]] = deque()
        """Each with the moment at which it was due, by the monotonic clock. ``None`` is the end."""
        self._changed, self._stop = threading.Condition(), threading.Event()
        self._zero, self._last = time.monotonic(), -math.inf
        """The moment of the stream's second 0, and the latest frame's second."""
        self._finite = self._steady = False

    def now(self) -> float:
        return max(self._last, time.monotonic() - self._zero)

    def clock(self, second: float) -> float:
        """The Unix time of a second of the stream."""
        return time.time() - time.monotonic() + self._zero + second

    def __iter__(self) -> Iterator[Frame | Break]:
        threading.Thread(target=self._read, daemon=True).start()
        try:
            while (item := self._take()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self._stop.set()

    def _take(self) -> Frame | Break | Exception | None:
        with self._changed:
            while True:
                if not self._changed.wait_for(lambda: self._held, _IDLE):
                    return Frame(self.now() if self._steady else self._last, None)
                due, item = self._held.popleft()
                self._changed.notify_all()
                if time.monotonic() - due <= _BEHIND:
                    return item
                self.dropped += 1

    def _put(self, item: Frame | Break | Exception | None, due: float = math.inf) -> None:
        """A source that is ahead of its time waits for room. One that is not pushes the oldest frame out."""
        with self._changed:
            while len(self._held) >= _HELD and time.monotonic() < due and not self._stop.is_set():
                self._changed.wait(min(_IDLE, due - time.monotonic()))
            frames = (place for place, (_, held) in enumerate(self._held) if isinstance(held, Frame))
            if len(self._held) >= _HELD and (oldest := next(frames, None)) is not None:
                del self._held[oldest]
                self.dropped += 1
            self._held.append((due, item))
            self._changed.notify_all()

    def _read(self) -> None:
        try:
            wait = _RETRIES[0]
            while not self._stop.is_set():
                before, fault = self._last, self._connect()
                require(self._last > -math.inf, f"{self.name} cannot be watched: {fault or 'it sent no frames'}.")
                if self._finite:  # to connect again would be to start again
                    require(not fault, f"{self.name} was not read to its end: {fault}.")
                    break
                if self._last > before:
                    self._put(Break(fault or "the stream ended"))
                    wait = _RETRIES[0]
                self._stop.wait(wait)
                wait = min(2 * wait, _RETRIES[1])
            self._put(None)
        except Exception as error:  # the thread that iterates raises it
            self._put(error)

    def _connect(self) -> str | None:
        """Read until the connection ends, and give the fault. FFmpeg's errors hold the address, so none is kept."""
        opened, address, kind = time.monotonic(), self._address, None
        if is_device(address):
            address, kind = address.removeprefix(DEVICE), _DEVICES.get(sys.platform)
        try:
            with av.open(address, format=kind, options={} if kind else _OPTIONS, timeout=_TIMEOUTS) as container:
                if (stream := container.streams.best("video")) is None or not stream.codec_context:
                    return "it has no video that can be decoded"
                formats = container.format.name.split(",")
                self._finite, self._steady = bool(container.duration) and not kind, "hls" not in formats
                self._steady &= not self._finite
                if self._last == -math.inf:
                    self._zero = opened
                frames = self._timed(stream, max(opened - self._zero, self._last + 1e-3), formats[0] in _UNSTAMPED)
                for second, picture in as_pictures(frames, pixel_aspect(stream)):
                    self._put(Frame(second, picture), math.inf if self._finite else self._due(second))
        except av.ExitError:
            return "it did not answer in time"
        except (av.FFmpegError, OSError) as error:
            return error.strerror or type(error).__name__
        except ValueError:
            return "its address or its description cannot be read"
        return None

    def _due(self, second: float) -> float:
        return max(time.monotonic(), self._zero + second)

    def _timed(self, stream: Any, start: float, unstamped: bool) -> Iterator[tuple[float, av.VideoFrame]]:
        """Seconds follow the frames' own stamps, and their arrival where those are missing or leap."""
        stamp: float | None = None
        arrived: float | None = None
        for frame, waited in self._decoded(stream):
            before, stamp, now = stamp, None if unstamped else frame.time, time.monotonic()
            if arrived is None:
                self._last = start
            elif stamp is not None and before is not None and 0 < stamp - before < now - arrived + _JUMP:
                self._last += stamp - before
            else:
                self._last += max(now - arrived, 1e-3)
            arrived = now
            if waited and not self._finite and abs(now - self._zero - self._last) > _DRIFT:
                self._zero = now - self._last  # this frame is fresh, so it says how the camera's clock stands
            yield self._last, frame

    def _decoded(self, stream: Any) -> Iterator[tuple[av.VideoFrame, bool]]:
        """Each frame, and whether it was waited for. If even decoding is too slow, it skips to the next key frame."""
        asked, skipping, decoded = time.monotonic(), False, False
        for packet in stream.container.demux(stream):
            if self._stop.is_set():
                return
            waited = time.monotonic() - asked > _WAITED
            late = decoded and self._steady and not waited and time.monotonic() - self._zero - self._last > _JUMP
            if skipping := (skipping or late) and not packet.is_keyframe:
                with self._changed:
                    self.dropped += 1
            else:
                with suppress(av.FFmpegError):  # a damaged packet costs its own frame
                    for frame in packet.decode():
                        decoded = True
                        yield frame, waited
            asked = time.monotonic()
