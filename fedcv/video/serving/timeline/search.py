"""From a stream of frames to events: sliding windows over its motion, and choosing among them."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_STEPS = 3  # windows end at so many places within the shortest one's length
_STRETCH = 2.0  # a burst of motion is tried as a whole up to this many times the longest window
_BREAK = 0.35  # seconds of stillness that end a burst
_PAUSE = 1.0  # the longest stillness inside a window, over the middle window's length
_TOLL = 0.15  # what an event costs, over the middle window's length
_LEAST = 0.4  # the least motion in an event, over the shortest window's length
_LAG = 2.3  # seconds after its end at which an event is settled, unless the shortest window needs more
_DOUBT = 0.25  # what an unknown window is worth, over a known one

Classify = Callable[[list[tuple[float, float]]], list[tuple[int, float]]]
"""From windows, as their first and last second, to each one's likeliest class and its probability."""


class Event(NamedTuple):
    start: float
    end: float
    label: int
    confidence: float
    track: int | None = None
    box: tuple[float, ...] = ()
    """Around the track during the event: x, y, width and height."""


class _Chain(NamedTuple):
    """The best choice of windows up to some time: the events that are not settled, and its worth up to each."""

    worth: float
    events: tuple[Event, ...] = ()
    worths: tuple[float, ...] = ()


class _Mark(NamedTuple):
    """A time at which a window may start, the seconds of motion before it, and whether a burst starts there."""

    time: float
    moved: float
    opens: bool
    best: _Chain


class Search:
    """Chooses windows that do not overlap, by dynamic programming as the frames come.

    A window is worth its seconds of motion times its confidence, less a toll, so that one action is not told in pieces.
    Windows start and end in motion, and span no long pause. Those below ``threshold`` are never chosen. One
    with the label ``unknown`` is worth little, since a window that cuts a known action badly often has that label too.
    """

    def __init__(self, windows: Sequence[float], threshold: float, classify: Classify, unknown: int = -1) -> None:
        self._windows, self._threshold, self._classify = sorted(windows), threshold, classify
        middle = self._windows[len(windows) // 2]
        self._step, self._pause, self._toll = min(windows) / _STEPS, max(_BREAK, _PAUSE * middle), _TOLL * middle
        self._longest, self._lag = _STRETCH * max(windows), max(_LAG, min(windows) + self._step)
        self._unknown, self._settled_worth = unknown, 0.0
        self._marks: deque[_Mark] = deque()
        self._best, self._moved, self._last, self._in_burst = _Chain(0.0), 0.0, -math.inf, False

    def add(self, time: float, moving: bool) -> None:
        quiet = time - self._last
        if quiet > (self._pause if moving else _BREAK):  # a recorder may leave out the frames in which nothing moves
            self.end_burst()
        if not moving:
            return
        opens, self._in_burst, self._last = not self._in_burst, True, time
        if not opens:
            self._moved += quiet
        elif quiet > self._pause:
            self._marks.clear()
        if opens or not self._marks or time - self._marks[-1].time >= self._step:
            if not opens:
                self._try_windows(closes=False)
            self._marks.append(_Mark(time, self._moved, opens, self._best))

    def earliest(self, now: float) -> float:
        """No window that is yet to be tried starts before this."""
        if not self._in_burst and now - self._last > self._pause:
            self._marks.clear()
        return self._marks[0].time if self._marks else now

    def end_burst(self) -> None:
        if self._in_burst:
            self._try_windows(closes=True)
        self._in_burst = False

    def settled(self, now: float) -> list[Event]:
        """The events that ended a moment ago, and have not been given yet. No later window can replace them."""
        events = self._best.events
        done = [event for event in events if event.end <= now - self._lag]
        if done:
            self._settle(done)
        self._marks = deque(mark._replace(best=self._without_late(mark.best, now)) for mark in self._marks)
        return done

    def _without_late(self, chain: _Chain, now: float) -> _Chain:
        """An event that was not the best choice in time is given up, or a long window after it could bring it back."""
        late = sum(event.end <= now - self._lag for event in chain.events)
        if not late:
            return chain
        lost = chain.worths[late - 1] - self._settled_worth
        return _Chain(chain.worth - lost, chain.events[late:], tuple(worth - lost for worth in chain.worths[late:]))

    def _settle(self, done: list[Event]) -> None:
        events, marks = self._best.events, self._marks
        self._settled_worth = worth = self._best.worths[len(done) - 1]

        def after(chain: _Chain) -> _Chain:
            if chain.events[: len(done)] != events[: len(done)]:
                return _Chain(worth)
            return _Chain(chain.worth, chain.events[len(done) :], chain.worths[len(done) :])

        self._marks = deque(mark._replace(best=after(mark.best)) for mark in marks if mark.time >= done[-1].end)
        self._best = after(self._best)

    def events(self) -> list[Event]:
        """At the end: all that have not been given yet."""
        self.end_burst()
        return self.settled(math.inf)

    def _try_windows(self, closes: bool) -> None:
        """Those that end at the last moving frame."""
        end, marks = self._last, self._marks
        while marks and end - marks[0].time > self._longest:
            marks.popleft()
        usable = [mark for mark in marks if self._moved - mark.moved >= _LEAST * self._windows[0]]
        starts = {mark.time: mark for mark in usable if mark.opens and closes}
        for length in self._windows if usable else ():
            mark = min(usable, key=lambda mark: abs(end - mark.time - length))
            if closes or end - mark.time >= self._windows[0] - self._step:
                starts[mark.time] = mark
        answers = self._classify([(start, end) for start in starts]) if starts else []
        for mark, (label, confidence) in zip(starts.values(), answers, strict=True):
            value = (seconds := self._moved - mark.moved) * confidence
            if label == self._unknown:  # a mere twitch is no action of any kind
                value *= _DOUBT * (seconds >= 2 * _LEAST * self._windows[0])
            worth = mark.best.worth + value - min(self._toll, value / 2)
            if confidence >= self._threshold and worth > self._best.worth:
                self._best = self._extended(mark.best, Event(mark.time, end, label, confidence), worth)

    def _extended(self, chain: _Chain, event: Event, worth: float) -> _Chain:
        """Neighbours with one label are joined, with their mean confidence over time."""
        events, worths = chain.events, chain.worths
        if events and (last := events[-1]).label == event.label and event.start - last.end <= 1.5 * self._step:
            lengths = [last.end - last.start, event.end - event.start]
            confidence = float(np.average([last.confidence, event.confidence], weights=lengths))
            event, events, worths = Event(last.start, event.end, event.label, confidence), events[:-1], worths[:-1]
        return _Chain(worth, (*events, event), (*worths, worth))
