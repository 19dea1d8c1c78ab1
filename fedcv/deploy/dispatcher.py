"""Asking sites that may be slow or gone: the time-out, the quorum, and the return of late sites."""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from fedcv.data.policy import Refusal
from fedcv.deploy.envelope import Envelope, seal, unseal
from fedcv.errors import FedCVError, listing
from fedcv.system.console import format_duration, say

_log = logging.getLogger("fedcv")
_SECONDS_UNTIL_NOTICE, _SECONDS_BETWEEN_REMINDERS = 10.0, 60.0
SECONDS_TO_TELL = 60.0
"""How long a party waits for the others, to tell them why a run cannot go on."""


class Channel(Protocol):
    """Carries one request at a time to each site. A request that is lost with its site is delivered again."""

    sites: list[str]

    def post(self, site: str, request: bytes) -> None:
        """It replaces any request that the site has yet to answer."""

    def collect(self) -> dict[str, bytes]:
        """The answers that have come since the last call."""


class Presence(NamedTuple):
    """A site's connection. ``since`` changes whenever it connects anew, and ``last_seen`` is a Unix time."""

    online: bool
    since: str
    last_seen: float


@dataclass
class Progress:
    """What others may see of a run while it goes on.

    Attributes:
        about: By site, what a standing one has last said of itself.
    """

    round: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    awaited: list[str] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)


class Dispatcher:
    """A site that misses a time-out is late. It is asked nothing but whether it is there, until it is readmitted.

    Args:
        sites: Those of the run. By default all of the channel's.

    Attributes:
        briefing: What a site is told along with the run's settings: its name, its config, and the sites' certificates.
        watch: Called again and again while sites are awaited. It may raise, to end the run.
        trainers: The sites that count towards the quorum.
        fewest: How many of those it takes at least, as a secure sum has a threshold of its own.
        introduced: The sites that had only just started when they were last asked.
        working: The sites that have been started, and have yet to answer, with the time of that.
        finished: The answers of those that have, in order.
    """

    def __init__(self, channel: Channel, timeout: float, quorum: float, sites: list[str] | None = None) -> None:
        self.sites, self._channel, self._timeout, self._quorum = sites or channel.sites, channel, timeout, quorum
        self.briefing: Envelope = {}
        self.watch: Callable[[], None] = lambda: None
        self.progress = Progress()
        self.trainers: set[str] = set()
        self.fewest, self.has_asked = 1, False
        self.late: set[str] = set()
        self.introduced: set[str] = set()
        self.working: dict[str, float] = {}
        self.finished: dict[str, Envelope] = {}
        self._back: set[str] = set()

    def readmit(self, only_for_quorum: bool) -> None:
        self._take({})
        if not only_for_quorum or not self.quorate(self.late):
            for site in sorted(self._back):
                say(f"Site {site} is back.")
            self.late, self._back = self.late - self._back, set()

    def ask(
        self,
        requests: dict[str, Envelope],
        introduce: Callable[[str, Envelope], Envelope] | None = None,
        everyone: bool = False,
    ) -> dict[str, Envelope]:
        """The sites' answers. One that cannot be read is empty. A site's refusal is raised.

        Args:
            introduce: Gives what must be added to a request for a site that has only just started, from its answer.
                The site may then ask once for what it lacks.
            everyone: Wait for all, however long it takes.
        """
        for site, request in requests.items():
            self._channel.post(site, seal(request))
        self.has_asked |= bool(requests)
        waiting, answers, introduced = dict(requests), {}, set[str]()
        self.introduced, supplied = introduced, set[str]()
        started = time.monotonic()
        reminder = started + (_SECONDS_UNTIL_NOTICE if everyone else self._timeout)
        while True:
            self.watch()
            for site, answer in sorted(self._take(waiting).items()):
                if "refused" in answer:
                    raise Refusal(f"Site {site} refuses the run: {str(answer['refused'])[:2000]}")
                if "failed" in answer:
                    raise FedCVError(f"Site {site} cannot go on with the run: {str(answer['failed'])[:2000]}")
                told = supplied if "lacks" in answer else introduced
                if "stopped" in answer:  # the request waits for the site's restart
                    _log.warning("Site %s has stopped: %s", site, str(answer["stopped"])[:500])
                    self._channel.post(site, seal(waiting[site]))
                    introduced.discard(site)
                    supplied.discard(site)
                elif "unprepared" in answer and introduce and site not in told:
                    self._channel.post(site, seal(waiting[site] | introduce(site, answer)))
                    told.add(site)
                    started = time.monotonic()
                else:
                    answers[site] = answer
                    del waiting[site]
            self.progress.awaited = sorted(waiting.keys() | self.late - self._back)
            if not waiting:
                return answers
            waited = time.monotonic() - started
            if not everyone and waited > self._timeout and self.quorate(waiting.keys() | self.late - self._back):
                self._continue_without(waiting)
                return answers
            if time.monotonic() > reminder and waited > 1:
                reason = "" if everyone else ": too few sites are answering to continue"
                say(f"Waiting for {listing(self.progress.awaited)}{reason}.")
                reminder = time.monotonic() + _SECONDS_BETWEEN_REMINDERS
            time.sleep(min(0.005 + waited / 20, 0.5))

    def start(self, requests: dict[str, Envelope]) -> None:
        """Post requests, and do not wait."""
        for site, request in requests.items():
            self._channel.post(site, seal(request))
            self.working[site] = time.monotonic()

    def next_finished(self) -> tuple[str, Envelope | None]:
        """Wait for one of the started sites. It has no answer if it has missed the time-out, and is now late."""
        started, reminder = time.monotonic(), 0.0
        while True:
            self.watch()
            self._take({})
            self.progress.awaited, now = sorted(self.working), time.monotonic()
            overdue = {site for site, since in self.working.items() if now - since > self._timeout}
            if not self.quorate(overdue | self.late - self._back) and overdue:
                if now > reminder:
                    say(f"Waiting for {listing(sorted(overdue))}: too few sites are answering to continue.")
                    reminder = now + _SECONDS_BETWEEN_REMINDERS
            elif self.finished:
                return (site := next(iter(self.finished))), self.finished.pop(site)
            elif overdue:
                del self.working[site := min(overdue)]
                self._continue_without([site])
                return site, None
            time.sleep(min(0.005 + (now - started) / 20, 0.5))

    def dismiss(self, reason: str = "", patience: float = 15.0) -> None:
        """Tell all sites that the run is over, or why it cannot go on, and give them a moment to hear it."""
        self._take({})
        for site in self.sites:
            self._channel.post(site, seal({"ask": "leave", "reason": reason}))
        waiting = set(self.sites) - (self.late - self._back)
        deadline = time.monotonic() + min(self._timeout, patience)
        while waiting and time.monotonic() < deadline:
            waiting -= self._take(waiting).keys()
            time.sleep(0.02)

    def quorate(self, missing: Collection[str]) -> bool:
        needed = max(self.fewest, math.ceil(self._quorum * len(self.trainers) - 1e-9))
        return len(self.trainers - set(missing)) >= needed

    def _continue_without(self, sites: Collection[str]) -> None:
        for site in sorted(sites):
            _log.warning("Site %s has not answered in %s. Continuing without it.", site, format_duration(self._timeout))
            self.late.add(site)
            self._channel.post(site, seal({"ask": "ping"}))

    def greet(self, sites: Collection[str]) -> None:
        """Between runs: ask these sites how they are, and take what any have answered so far."""
        for site in sites:
            self._channel.post(site, seal({"ask": "ping"}))
        self._take({})

    def _take(self, waiting: Collection[str]) -> dict[str, Envelope]:
        """The answers of the sites that are waited for. Any other site has answered its ping."""
        answers = {}
        for site, sealed in self._channel.collect().items():
            try:
                answer = unseal(sealed)
            except ValueError:
                answer = {}
            if "about" in answer:
                self.progress.about[site] = answer["about"]
            if site in waiting:
                answers[site] = answer
            elif self.working.pop(site, None) is not None:
                self.finished[site] = answer
            elif site in self.late:
                self._back.add(site)
        return answers
