"""A server that stays up, and takes one run after another from its folder's queue."""

import gc
import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import yaml
from filelock import FileLock, Timeout

from fedcv.deploy.building import Builder
from fedcv.deploy.connection import Door
from fedcv.deploy.dispatcher import Channel, Dispatcher, Presence, Progress
from fedcv.deploy.queue import FAILED, FINISHED, PENDING, RUNNING, HubFolder, Job, sites_in, timestamp, write_json
from fedcv.deploy.server import Patience, briefing, conduct, finished, reason_for_sites
from fedcv.deploy.settings import shared_settings
from fedcv.deploy.status import UNSEEN, read_report, status_of, write_metrics
from fedcv.errors import FedCVError, listing, require
from fedcv.storage.run_folder import RunFolder
from fedcv.system.console import say

_log = logging.getLogger("fedcv")
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_WRITES = 0.5, 1.0, 10.0
_SECONDS_TO_DISMISS = 5.0  # a standing site that misses this learns of the end from the next run


class Switchboard(Channel, Protocol):
    """A channel whose sites come and go."""

    def admit(self, keys: Mapping[str, Any]) -> None: ...

    def presence(self) -> dict[str, Presence]: ...


class _Overtaken(Exception):
    """The run has been cancelled, or one of its sites removed."""


class Hub:
    """All that it knows is in its folder and its keys, so after a kill it goes on from its run's last checkpoint."""

    def __init__(self, folder: HubFolder, link: Switchboard, door: Door, patience: Patience) -> None:
        self._folder, self._link, self._door, self._patience = folder, link, door, patience
        self._known = {site: known | {"connected": False} for site, known in read_report(folder)["sites"].items()}
        self._about: dict[str, Any] = {}
        self._greeted: dict[str, str] = {}
        self._active: tuple[str, Progress] | None = None
        self._warned: set[str] = set()
        self._jobs: tuple[int | None, list[Job]] = None, []
        self._reporting, self._news = threading.Lock(), tuple[Any, ...]()

    def serve(self) -> NoReturn:
        """A thread reports, so that the status stays fresh while this one computes."""
        self.report()
        stop = threading.Event()

        def keep_reporting() -> None:
            while not stop.wait(_SECONDS_BETWEEN_REPORTS):
                self._report_safely()

        (reporter := threading.Thread(target=keep_reporting, daemon=True)).start()
        try:
            while True:
                if not self.step():
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            stop.set()
            reporter.join()
            self.report(up=False)

    def step(self) -> bool:
        """Take the next run to its end, and say whether there was one. Otherwise greet newly connected sites."""
        try:
            if any(job.state in PENDING for job in self._queued()) and (job := self._folder.next_job()):
                self._take(job)
                gc.collect()  # a run's modules refer to each other
                return True
        except (FedCVError, OSError) as error:  # a file of the queue, which someone may yet mend
            self._warn(error)
        online = {site: seen.since for site, seen in self._link.presence().items() if seen.online}
        self._dispatcher(None).greet([site for site, since in online.items() if self._greeted.get(site) != since])
        self._greeted = online
        return False

    def report(self, up: bool = True) -> None:
        """Admit the sites that have keys now. Write status.json and metrics.prom, if they are outdated or old."""
        with self._reporting:
            removed = self._folder.removed()
            self._link.admit({site: key for site, key in self._door.keys(self._warn).items() if site not in removed})
            presence, active, before = self._link.presence(), self._active, self._known
            self._known = {site: self._site(site, presence.get(site)) for site in self._link.sites}
            for site in before | self._known:
                was, now = (known.get(site, UNSEEN)["connected"] for known in (before, self._known))
                if was != now:
                    change = "is connected" if now else "has gone" if site in self._known else "is removed"
                    say(f"Site {site} {change}.")
            run = {"name": active[0], "awaited": active[1].awaited, **_reached(active[1])} if active else {}
            sites = {site: known | {"last_seen": None} for site, known in self._known.items()}
            news = up, sites, run, self._queued(), self._folder.current, time.time() // _SECONDS_BETWEEN_WRITES
            if news != self._news:
                report = {"up": up, "updated": timestamp(), "sites": self._known, "run": run}
                write_json(self._folder.status, report)
                write_metrics(self._folder, status_of(self._folder, report, self._queued()))
                self._news = news

    def _site(self, site: str, seen: Presence | None) -> dict[str, Any]:
        """What a site says of itself counts only if it has the right form."""
        known = UNSEEN | self._known.get(site, {}) | {"connected": bool(seen and seen.online)}
        if seen and seen.online:
            known["last_seen"] = timestamp(seen.last_seen)
        match self._about.get(site):
            case {"version": str(version), "samples": int() | None as samples, "budget_left": float(left)} if (
                0 <= left <= 1
            ):
                known |= {"version": "".join(filter(str.isprintable, version[:40])), "budget_left": left}
                known |= {} if samples is None else {"samples": min(max(samples, 0), 2**53)}
        return known

    def _take(self, job: Job) -> None:
        if (job := self._begin(job.name)).state != RUNNING:
            return
        dispatcher = self._dispatcher(job.members)
        self._active = job.name, dispatcher.progress
        try:
            summary, reason = self._conduct(job, dispatcher), ""
        except _Overtaken:
            summary, reason = None, "It was cancelled, or has lost a site."
        except Exception as error:
            _log.warning("Run %s has failed: %s", job.name, error, exc_info=not isinstance(error, FedCVError))
            summary, reason = None, reason_for_sites(error)
            self._end(job.name, dispatcher.progress, reason=str(error) or repr(error))
        if dispatcher.has_asked:
            dispatcher.dismiss(reason, _SECONDS_TO_DISMISS)
        self._report_safely()  # so that whoever waits for the run finds the sites' latest figures
        if summary is not None:
            self._end(job.name, Progress(summary["rounds"], summary["metrics"]), summary)
        self._active = None

    def _begin(self, name: str) -> Job:
        """Settle who takes part. A run that has a checkpoint keeps its sites."""
        self._report_safely()
        with self._folder.editing(name) as job:
            if job.state in PENDING:
                if not RunFolder(self._folder.run_dir(name)).holds_results():
                    everyone = [site for site in self._link.sites if site not in self._folder.removed()]
                    job.members = everyone if job.sites is None else job.sites
                job.state = RUNNING
        return job

    def _conduct(self, job: Job, dispatcher: Dispatcher) -> dict[str, Any]:
        folder = RunFolder(self._folder.run_dir(job.name))
        if not folder.summary.exists():
            gone = [site for site in job.members if site not in self._link.sites]
            require(not gone, f"It is for {listing(gone)}, of which the hub has no key, or has revoked it.")
            require(job.members, "It has no sites.")
        say(f"Run {job.name} {'continues' if folder.holds_results() else 'begins'}, with {listing(job.members)}.")
        dispatcher.briefing = briefing(job.name_at_sites, job.for_sites, job.send_embeddings, self._door)
        dispatcher.watch = lambda: self._watch(job)
        if not folder.holds_results():  # first, so that the hub imports nothing for a run that a site refuses
            dispatcher.ask({site: dispatcher.briefing | {"ask": "ping"} for site in job.members}, everyone=True)
        own = {"run_dir": str(folder.path), "init_from": job.init_from, "checkpoint_every": 1, "overwrite": False}
        parts = Builder().build(job.config, **own)
        record = job.config | {"trainer": job.config["trainer"] | own}
        parts.trainer.config_text = lambda **_: yaml.safe_dump(record, sort_keys=False, allow_unicode=True)
        settings = shared_settings(job.config, parts.data, job.send_embeddings)
        return finished(parts.trainer) or conduct(parts, settings, dispatcher)

    def _watch(self, job: Job) -> None:
        running = self._folder.job(job.name).state == RUNNING
        if not running or set(job.members) - set(self._link.sites):
            say(f"Run {job.name} {'has lost a site' if running else 'is cancelled'}.")
            raise _Overtaken

    def _end(self, name: str, progress: Progress, summary: dict[str, Any] | None = None, reason: str = "") -> None:
        with self._folder.editing(name) as job:
            if job.state not in PENDING:  # a cancellation stands, however late it came
                return
            job.round, job.scores = _reached(progress).values()
            if summary is None:
                job.state, job.reason = FAILED, reason
                return
            job.state, job.learnt_from = FINISHED, sites_in(summary["lineage"])
            if job.replaces in (None, self._folder.current):
                self._folder.make_current(name)
        say(f"Run {name} has finished. Its model is in {self._folder.run_dir(name)}.")

    def _dispatcher(self, sites: list[str] | None) -> Dispatcher:
        dispatcher = self._patience.dispatcher(self._link, sites)
        dispatcher.progress.about = self._about
        return dispatcher

    def _queued(self) -> list[Job]:
        """The folder's jobs. They are read again only if one has changed."""
        if (changes := self._folder.changes()) != self._jobs[0]:
            self._jobs = changes, self._folder.jobs()
        return self._jobs[1]

    def _report_safely(self) -> None:
        try:
            self.report()
        except (FedCVError, OSError) as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if str(error) not in self._warned:
            self._warned.add(str(error))
            _log.warning("%s", error)


def keep_hub(folder: HubFolder, door: Door, patience: Patience) -> NoReturn:
    try:
        lock = FileLock(folder.path / ".hub.lock").acquire(timeout=0)
    except Timeout:
        raise FedCVError(f"Another hub is using {folder.path}.") from None
    with lock, door.opened(barred=folder.removed()) as link:
        Hub(folder, link, door, patience).serve()


def _reached(progress: Progress) -> dict[str, Any]:
    scores = {name: value for name, value in progress.scores.items() if value is not None and math.isfinite(value)}
    return {"round": progress.round, "scores": scores}
