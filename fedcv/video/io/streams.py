"""A video's frames with their times: seeking to a segment, and reading past damage."""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av

from fedcv.errors import require
from fedcv.video.io.containers import opened, stated_seconds
from fedcv.video.io.manifest import Clip

_log = logging.getLogger("fedcv")
_OVERRUN_SECONDS, _OVERRUN_SHARE, _WORTH_SEEKING = 2.0, 0.25, 1.0
_KEYS_BACK, _SECONDS_BACK = (1, 4, 32), (0, 1, 8)
_MOST_READ_FAULTS = 100


@dataclass
class _Damage:
    """How many packets could not be read or decoded, and have not been placed in time."""

    packets: int = 0


def timed_frames(stream: Any, clip: Clip) -> Iterator[tuple[float, av.VideoFrame]]:
    """The frames from ``start`` up to ``end``, with their seconds since the video's first frame.

    A damaged packet costs its own frame, with a warning. A clip that has lost most of its frames is at fault.
    """
    period = 1 / float(stream.codec_context.framerate or stream.guessed_rate or stream.average_rate or 25)
    start, end = clip.start or 0.0, math.inf if clip.end is None else clip.end
    time, shown, damage, given, lost = -period, period, _Damage(), 0, list[float]()
    stamped = chain(_stamped(stream, clip.path, start, damage), [(-math.inf, None)])
    for (stamp, frame), (following, _) in pairwise(stamped):
        assert frame is not None
        stray = time < following < stamp - _OVERRUN_SECONDS  # a damaged stamp, which the next one does not bear out
        before, time = time, stamp if stamp > time and not stray else time + period
        shown = max(period, float((frame.duration or 0) * stream.time_base))
        if damage.packets:  # decoders lag, so it is the gaps in time that say which frames those packets held
            missing = [
                before + period * (i + 1) for i in range(min(damage.packets, round((time - before) / period) - 1))
            ]
            damage.packets -= len(missing)
            lost += [second for second in missing if start - 1e-6 <= second < end - 1e-6]
        if time >= end - 1e-6:
            break
        if time >= start - 1e-6:
            given += 1
            yield time, frame
    else:
        require(time >= 0 or not damage.packets, "it cannot be decoded (every frame is damaged)")
        _check_length(stream, clip, time + shown, period)
        lost += [time] * damage.packets
    if lost:
        text = f"{len(lost)} damaged frames, from {lost[0]:.1f} to {lost[-1]:.1f} s"
        require(len(lost) <= max(given, 1), f"it has {text}, and only {given} sound ones")
        _log.warning("%s: left out %s.", clip, text if len(lost) > 1 else f"a damaged frame, at {lost[0]:.1f} s")


def _check_length(stream: Any, clip: Clip, length: float, period: float) -> None:
    """Hold the seconds that could be decoded against those that the header and the manifest promise."""
    start, end = clip.start or 0.0, math.inf if clip.end is None else clip.end
    stated, slack = stated_seconds(stream), max(4 * period, 0.02 * length)
    if length + slack < min(stated, end):  # the header may give the length of a longer sound track
        whole = len(stream.container.streams) > 1 and _last_second(clip.path) + max(slack, 0.5) >= stated
        require(whole, f"it is cut short: {length:.2f} s of {stated:.2f} s can be decoded")
    if clip.end is not None and end > length + period:
        slight = end <= length + max(slack, _OVERRUN_SECONDS, _OVERRUN_SHARE * (end - start)) and start < length
        require(slight, f"end is {end:g} s, but it lasts only {length:.2f} s")
        _log.warning("%s: its end, %g s, is cut to the video's length, %.2f s.", clip, end, length)


def first_frame(stream: Any) -> av.VideoFrame | None:
    return next(_decoded(_packets(stream, damage := _Damage()), damage), None)


def _stamped(stream: Any, path: Path, second: float, damage: _Damage) -> Iterator[tuple[float, av.VideoFrame]]:
    """Frames from that second or before it, with the seconds that their stamps say, or −∞.

    The frames around a key frame may need the one before, as in an open group of pictures, and the decoder drops them.
    So a seek counts only if its first frame is early enough, and is otherwise tried again from further back.
    """
    indexed = {"mp4", "matroska"} & set(stream.container.format.name.split(","))
    seeks = second and stream.start_time is not None and (indexed or second >= _WORTH_SEEKING)
    # An AVI does not say when a frame is shown. But frames leave the decoder in that order, each with a later packet.
    by_packet, origin = stream.container.format.name == "avi", stream.start_time or 0
    if by_packet:
        origin = _index(path, path.stat().st_ctime_ns).delay if seeks else None

    def stamp(packets: Iterable[av.Packet], origin: int | None) -> Iterator[tuple[float, av.VideoFrame]]:
        for frame in _decoded(packets, damage):
            ticks = frame.dts if by_packet else frame.pts
            origin = ticks or 0 if origin is None else origin
            yield -math.inf if ticks is None else float((ticks - origin) * stream.time_base), frame

    if not seeks:
        yield from stamp(_packets(stream, damage), origin)
        return
    target = stream.start_time + int(second / stream.time_base + 1e-6)
    with suppress(av.error.PermissionError):  # FFmpeg's answer to a seek that fails
        for packets in _landings(stream, target, damage) if indexed else _key_landings(stream, path, target, damage):
            frames, damage.packets = stamp(packets, origin), 0
            if (first := next(frames, None)) and -math.inf < first[0] <= second + 1e-6:
                yield from chain([first], frames)
                return
    damage.packets = 0
    with opened(path) as again:
        yield from stamp(_packets(again, damage), origin)


def _landings(stream: Any, target: int, damage: _Damage) -> Iterator[Iterator[av.Packet]]:
    """The packets from ever earlier key frames, in a container that has an index."""
    for seconds in _SECONDS_BACK:
        stream.container.seek(max(stream.start_time, target - int(seconds / stream.time_base)), stream=stream)
        yield _packets(stream, damage)


def _key_landings(stream: Any, path: Path, target: int, damage: _Damage) -> Iterator[Iterator[av.Packet]]:
    """Other containers land only near the time that is asked for, so a key frame is sought from an earlier one."""
    keys = _index(path, path.stat().st_ctime_ns).keys
    last = bisect_right(keys, target, key=lambda key: key[0]) - 1
    for place in range(last, max(last - 2, 0), -1):
        for back in _KEYS_BACK:
            stream.container.seek(keys[max(place - back, 0)][1], stream=stream)
            packets = _packets(stream, damage)
            key = next((p for p in packets if p.is_keyframe and (p.dts or 0) >= keys[place][1]), None)
            if key is not None and (key.dts, key.size) == keys[place][1:]:
                yield chain([key], packets)
                break


def _packets(stream: Any, damage: _Damage) -> Iterator[av.Packet]:
    """The last one is empty, and makes the decoder give up the frames that it holds."""
    for _ in range(_MOST_READ_FAULTS):
        try:
            yield from stream.container.demux(stream)
        except av.InvalidDataError:
            damage.packets += 1
        else:
            return


def _decoded(packets: Iterable[av.Packet], damage: _Damage) -> Iterator[av.VideoFrame]:
    for packet in packets:
        try:
            yield from packet.decode()
        except av.FFmpegError:
            damage.packets += 1


class _Index(NamedTuple):
    """The key frames' times for showing and for decoding, and their sizes; and the first frame's time of decoding."""

    keys: list[tuple[int, int, int]]
    delay: int


@lru_cache(maxsize=64)
def _index(path: Path, changed: int) -> _Index:
    """It has no keys if times are missing or start again, as where recordings were joined."""
    keys, last, delay = [], -math.inf, None
    with opened(path) as stream:
        for packet in _packets(stream, damage := _Damage()):
            for frame in _decoded([packet], damage) if delay is None else ():
                delay = frame.dts or 0 if delay is None else delay
            if packet.dts is not None and packet.dts < last:
                return _Index([], delay or 0)
            last = last if packet.dts is None else packet.dts
            if packet.is_keyframe and packet.dts is not None:
                keys.append((packet.dts if packet.pts is None else packet.pts, packet.dts, packet.size))
    return _Index(keys, delay or 0)


def _last_second(path: Path) -> float:
    """When the last packet of any stream ends."""
    with opened(path) as stream:
        container = stream.container
        ends = (float((p.pts + (p.duration or 0)) * p.time_base) for p in container.demux() if p.pts is not None)
        return max(ends, default=0.0) - max(container.start_time or 0, 0) / av.time_base
