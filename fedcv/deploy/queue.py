"""A hub's folder: its queue of runs, the sites that it has removed, and its current model.

The hub and the commands share nothing but these files, and change them under one lock. Nothing here imports PyTorch.
"""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.storage.files import flush, read_json, write_text

FORMAT_VERSION = 1
QUEUED, RUNNING, FINISHED, FAILED, CANCELLED = STATES = "queued", "running", "finished", "failed", "cancelled"
PENDING = QUEUED, RUNNING


def new_run_name() -> str:
    """What sites call a run. No other hub or server gives one the same."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC).isoformat(timespec="seconds")


def sites_in(lineage: list[dict[str, Any]]) -> list[str]:
    return sorted({site for run in lineage for site in run["sites"]})


@dataclass
class Job:
    """A submitted run.

    Attributes:
        number: Its place in the queue.
        config: All options, as the hub builds them. ``for_sites`` has those that the sites get.
        init_from: The model that it starts from, by its absolute path.
        sites: Those that it is for. By default all that the hub has when it starts, which become its ``members``.
        inherited, learnt_from: The sites in the lineage of the model that it starts from, and in that of its own.
        forgotten: The sites that it has learnt from, and that have been forgotten since.
        replaces, replaced_by: The finished run whose model it is to succeed, and the run that succeeds it.
    """

    config: dict[str, Any]
    for_sites: dict[str, Any]
    rounds: int
    name: str = ""
    number: int = 0
    send_embeddings: bool = False
    init_from: str | None = None
    sites: list[str] | None = None
    name_at_sites: str = field(default_factory=new_run_name)
    submitted: str = field(default_factory=timestamp)
    state: str = QUEUED
    reason: str | None = None
    members: list[str] = field(default_factory=list)
    round: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)
    learnt_from: list[str] = field(default_factory=list)
    forgotten: list[str] = field(default_factory=list)
    replaces: str | None = None
    replaced_by: str | None = None


class HubFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.status, self.metrics = self.path / "status.json", self.path / "metrics.prom"
        self._queue, self._removed, self._current = self.path / "queue", self.path / "removed", self.path / "current"
        self._lock = FileLock(self._queue / ".lock", mode=0o666)  # several users may submit

    def create(self) -> "HubFolder":
        taken = os.path.lexists(self._current) and not self._current.is_symlink()
        mine = [path for path in (self.status, self.metrics) if path.exists() and not self._queue.is_dir()]
        require(not taken and not mine, f"A hub would replace your {(*mine, self._current)[0]}. Choose another folder.")
        for folder in (self._queue, self._removed):
            folder.mkdir(parents=True, exist_ok=True)
        return self

    def existing(self) -> "HubFolder":
        require(self._queue.is_dir(), f"{self.path} is not a hub's folder. Give the one that fedcv hub was given.")
        return self

    def run_dir(self, name: str) -> Path:
        return self.path / "runs" / name

    def jobs(self) -> list[Job]:
        return sorted((self.job(path.stem) for path in self._queue.glob("[!.]*.json")), key=lambda job: job.number)

    def job(self, name: str) -> Job:
        if not (path := self._queue / f"{name}.json").is_file():
            names = [path.stem for path in self._queue.glob("*.json")]
            raise FedCVError(f"{self.path} has no run {name}.{suggestion(name, names)} fedcv status lists its runs.")
        stored: dict[str, Any] = read_json(path, FORMAT_VERSION) | {"name": name}
        try:
            return Job(**{key: value for key, value in stored.items() if key != "format_version"})
        except TypeError as error:
            raise FedCVError(f"{path} is damaged, or was not written by fedcv.") from error

    def changes(self) -> int:
        """A number that is new whenever a job has been added or changed."""
        files = [(path.name, path.stat()) for path in self._queue.glob("[!.]*.json")]
        return hash(frozenset((name, stamp.st_ino, stamp.st_mtime_ns) for name, stamp in files))

    @contextmanager
    def editing(self, name: str) -> Iterator[Job]:
        with self._lock:
            yield (job := self.job(name))
            self._save(job)

    def submit(self, job: Job) -> Job:
        """Queue it, under the next free number if it has no name."""
        with self._lock:
            jobs = self.jobs()
            taken = {other.name.casefold() for other in jobs} | {p.name.casefold() for p in self.run_dir("").glob("*")}
            job.number = 1 + max((other.number for other in jobs), default=0)
            job.name = job.name or next(str(number) for number in count(job.number) if str(number) not in taken)
            require(
                re.fullmatch(r"\w[\w.-]{0,63}", job.name), "--name takes up to 64 letters, digits, dots and dashes."
            )
            require(
                job.name.casefold() not in taken, f"{self.path} already has a run {job.name}. Choose another --name."
            )
            removed = self.removed()
            if gone := removed.keys() & set(job.sites or ()):
                raise FedCVError(f"--sites: the hub has removed {listing(sorted(gone))}.")
            parent = self.maker_of(job.init_from)
            if gone := {site for site in job.inherited if removed.get(site)} | set(parent.forgotten if parent else ()):
                raise FedCVError(f"trainer.init_from has learnt from {listing(sorted(gone))}, which is forgotten.")
            self._save(job)
        return job

    def next_job(self) -> Job | None:
        """The one that was running, or else the first that does not start from a model which is yet to be made."""
        pending = sorted((job for job in self.jobs() if job.state in PENDING), key=lambda job: job.state != RUNNING)
        ready = (job for job in pending if not (parent := self.maker_of(job.init_from)) or parent.state not in PENDING)
        return next(ready, None)

    def maker_of(self, model: str | None) -> Job | None:
        """The run of this hub in whose folder a model lies."""
        if model and Path(model).parent.is_relative_to(runs := self.run_dir("")):
            name = Path(model).relative_to(runs).parts[0]
            return self.job(name) if (self._queue / f"{name}.json").exists() else None
        return None

    def cancel(self, name: str) -> None:
        with self.editing(name) as job:
            require(job.state in PENDING, f"Run {name} is {job.state}, so there is nothing to cancel.")
            job.state = CANCELLED

    @property
    def current(self) -> str | None:
        return self._current.readlink().name if self._current.is_symlink() else None

    def make_current(self, name: str) -> None:
        (link := self.path / f".current.{secrets.token_hex(4)}").symlink_to(Path("runs", name), True)
        link.replace(self._current)
        flush(self.path)

    def roll_back(self, name: str | None) -> str:
        """Make a run's model the current one. By default that of the last run before the current one."""
        with self._lock:
            if name is None:
                require(self.current, f"{self.path} has no model yet.")
                before = self.job(str(self.current)).number
                earlier = (job for job in self.jobs() if job.state == FINISHED and job.number < before)
                sound = [job for job in earlier if not job.forgotten and self._has_model(job.name)]
                require(sound, f"No model before that of run {self.current} can take its place.")
                name = sound[-1].name
            job = self.job(name)
            require(job.state == FINISHED, f"Run {name} is {job.state}, and has no model.")
            require(not job.forgotten, f"Run {name} has learnt from {listing(job.forgotten)}, which is forgotten.")
            require(self._has_model(name), f"The model of run {name} is no longer in {self.run_dir(name)}.")
            self.make_current(name)
        return name

    def _has_model(self, name: str) -> bool:
        return (self.run_dir(name) / "model.safetensors").is_file()

    def removed(self) -> dict[str, bool]:
        """By the name of each site that may no longer connect, whether it is forgotten too."""
        files = self._removed.glob("[!.]*.json")
        return {path.stem: bool(read_json(path, FORMAT_VERSION).get("forgotten")) for path in files}

    def revoke(self, site: str, forgotten: bool = False) -> None:
        with self._lock:
            known = {name for job in self.jobs() for name in (*job.members, *job.inherited)} | self.removed().keys()
            known |= read_json(self.status, FORMAT_VERSION)["sites"].keys() if self.status.exists() else set()
            require(site in known, f"{self.path} has no site {site}.{suggestion(site, known)} fedcv status lists them.")
            record = {"time": timestamp(), "forgotten": forgotten or self.removed().get(site, False)}
            self._removed.mkdir(exist_ok=True)
            _write_for_all(self._removed / f"{site}.json", record)

    def forget(self, site: str) -> list[Job]:
        """Revoke a site, mark the runs that have learnt from it, and queue each again without it. Return those runs.

        A run comes after the one that it starts from, so one pass finds them all. Repeating it queues only the
        replacements that have failed or been cancelled.
        """
        with self._lock:
            self.revoke(site, forgotten=True)
            touched: dict[str, Job] = {}
            for job in self.jobs():
                parent = self.maker_of(job.init_from)
                inherits = site in job.inherited or (parent is not None and parent.name in touched)
                if inherits or site in (job.learnt_from if job.state == FINISHED else job.members):
                    touched[job.name] = job
                elif job.state == QUEUED and job.sites:
                    job.sites = [name for name in job.sites if name != site]
                    self._save(job)
            for job in touched.values():
                if job.state in (RUNNING, FINISHED) or any(self.run_dir(job.name).glob("checkpoints/*")):
                    job.forgotten = sorted({*job.forgotten, site})
                last = job
                while last.replaced_by:
                    last = touched.get(last.replaced_by) or self.job(last.replaced_by)
                if last.state in ((*PENDING, FINISHED) if last is job else (FAILED, CANCELLED)):
                    last.replaced_by = self._replace(last).name
                    self._save(last)
                if job.state in PENDING:
                    job.state, job.reason = CANCELLED, f"The site {site} was forgotten. See run {job.replaced_by}."
                self._save(job)
        return [job for job in touched.values() if site in job.forgotten]

    def _replace(self, old: Job) -> Job:
        """The same run for the other sites. It starts from the successor of its first model, or from none."""
        new = Job(old.config, old.for_sites, old.rounds, send_embeddings=old.send_embeddings, init_from=old.init_from)
        new.replaces = old.name if old.state == FINISHED else old.replaces
        removed = self.removed()
        if (sites := old.members or old.sites) is not None:
            new.sites = [name for name in sites if name not in removed]
        parent = self.maker_of(old.init_from)
        while parent is not None and (parent.forgotten or parent.replaced_by):
            parent = self.job(parent.replaced_by) if parent.replaced_by else None
            new.init_from = str(self.run_dir(parent.name)) if parent else None
        if parent is None and new.init_from:
            new.init_from = None if any(map(removed.get, old.inherited)) else new.init_from
            new.inherited = old.inherited if new.init_from else []
        return self.submit(new)

    def _save(self, job: Job) -> None:
        _write_for_all(self._queue / f"{job.name}.json", asdict(job))


def _write_for_all(path: Path, content: dict[str, Any]) -> None:
    """Whoever may read the folder may read the file. A submitter's umask must not hide it from the hub."""
    write_json(path, content)
    path.chmod(path.stat().st_mode | path.parent.stat().st_mode & 0o044)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")
    flush(path.parent)
