"""A stand-in for a network camera: it serves a recording on 127.0.0.1, as it would be filmed."""

import base64
import re
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import av

LOGIN = "admin:s3cret-word"
_SDP = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=Camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"


class Camera:
    """It starts to film at the first connection, and films on while it is cut off.

    Args:
        recording: H.264 in MPEG-TS, without B-frames. A viewer starts at its next key frame.
        cut: From which second of it to which no viewer is served.
        speed: How many times as fast as it was filmed it plays.
        repeats: How often it plays.

    Attributes:
        started: The Unix time of its first frame.
    """

    def __init__(self, recording: Path, cut: tuple[float, float] = (0, 0), speed: float = 1, repeats: int = 1) -> None:
        self._recording, self._cut, self._speed, self._repeats = recording, cut, speed, repeats
        self.started, self._stop = 0.0, threading.Event()

    @contextmanager
    def serving(self, scheme: str) -> Iterator[str]:
        """Yield its address, for rtsp or http. That holds the password."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(0.05)
            thread = threading.Thread(target=self._serve, args=(listener, scheme), daemon=True)
            thread.start()
            try:
                yield f"{scheme}://{LOGIN}@127.0.0.1:{listener.getsockname()[1]}/door"
            finally:
                self._stop.set()
                thread.join()

    def _serve(self, listener: socket.socket, scheme: str) -> None:
        while not self._stop.is_set():
            with suppress(OSError, av.FFmpegError), listener.accept()[0] as viewer, viewer.makefile("rb") as requests:
                viewer.settimeout(30)
                if not (self.started and self._cut[0] <= self._second() < self._cut[1]):
                    (self._rtsp if scheme == "rtsp" else self._http)(viewer, requests)

    def _second(self) -> float:
        return (time.time() - self.started) * self._speed

    def _packets(self) -> Iterator[av.Packet]:
        first, offset, joined = self._second() if self.started else 0, 0, False
        self.started = self.started or time.time()
        for _ in range(self._repeats):
            with av.open(str(self._recording)) as container:
                stream = container.streams.video[0]
                for packet in filter(lambda packet: packet.size, container.demux(stream)):
                    packet.pts = packet.dts = end = packet.pts - stream.start_time + offset
                    second = float(packet.pts * packet.time_base)
                    if joined := joined or (second >= first and packet.is_keyframe):
                        if self._stop.wait((second - self._second()) / self._speed) or first < self._cut[0] <= second:
                            return
                        yield packet
                offset = end + round(1 / stream.average_rate / stream.time_base)

    def _http(self, viewer: socket.socket, requests: Iterator[bytes]) -> None:
        if not _logs_in(_request(requests)):
            viewer.sendall(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')
            return
        viewer.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: video/mp2t\r\n\r\n")
        sink = SimpleNamespace(write=lambda data: viewer.sendall(data) or len(data))
        with av.open(sink, "w", format="mpegts", options={"flush_packets": "1"}) as output:
            stream = None
            for packet in self._packets():
                packet.stream = stream = stream or output.add_stream_from_template(packet.stream)
                output.mux(packet)

    def _rtsp(self, viewer: socket.socket, requests: Iterator[bytes]) -> None:
        while request := _request(requests):
            status, headers = "200 OK", "Session: 1\r\n\r\n"
            if not _logs_in(request):
                status, headers = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n\r\n'
            elif request.startswith("DESCRIBE"):
                headers = f"Content-Type: application/sdp\r\nContent-Length: {len(_SDP)}\r\n\r\n{_SDP}"
            elif request.startswith("SETUP"):
                headers = "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n" + headers
            number = re.findall(r"CSeq: (\d+)", request)[0]
            viewer.sendall(f"RTSP/1.0 {status}\r\nCSeq: {number}\r\n{headers}".encode())
            if request.startswith("PLAY"):
                break
        numbers = count()
        for packet in self._packets() if request else ():
            *units, last = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            stamp = round(packet.pts * packet.time_base / Fraction(1, 90000)) % 2**32
            for unit in (*units, last):
                header = struct.pack(">BBHII", 128, 96 + 128 * (unit is last), next(numbers) % 2**16, stamp, 1)
                viewer.sendall(struct.pack(">cBH", b"$", 0, len(header + unit)) + header + unit)


def _request(lines: Iterator[bytes]) -> str:
    return b"".join(iter(lambda: next(lines, b"\r\n"), b"\r\n")).decode()


def _logs_in(request: str) -> bool:
    return base64.b64encode(LOGIN.encode()).decode() in request
