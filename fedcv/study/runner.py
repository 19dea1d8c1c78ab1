"""Running a study's cases side by side, each in a process of its own, so that one failure ends only itself."""

import gc
import multiprocessing
import os
import runpy
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock, Timeout

from fedcv.errors import FedCVError, NotApplicableError, require
from fedcv.storage.checkpoint import list_checkpoints
from fedcv.storage.files import OUR_JSON, starts_with, write_text
from fedcv.storage.names import with_current_paths
from fedcv.storage.run_folder import RunFolder
from fedcv.study import tuning
from fedcv.study.cases import STUDY_FILE, Case, Design
from fedcv.study.identity import Identities, Match
from fedcv.study.outcomes import FINISHED, LOG, NOT_APPLICABLE, RECORD, outcome_of, read_record, write_record
from fedcv.study.words import as_flags
from fedcv.system.console import format_duration, say

_FIRST_WORD, _LONGEST_SILENCE = 5.0, 600.0
"""Seconds without a finished run, after which the study says how far its runs are."""


class Runner:
    """Runs a study in a folder.

    A run that was made with an earlier version of a shipped config is kept, or finished under the recipe that it began
    with, and the study says so.

    Args:
        overwrite: Repeat those instead, and the finished runs whose options have changed.
    """

    def __init__(self, design: Design, folder: Path, overwrite: bool) -> None:
        self._design, self._folder, self._overwrite, self._identities = design, folder, overwrite, Identities()
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._running: dict[Any, tuple[Any, Case, float]] = {}
        self._waiting: list[Case] = []
        self._replaced: list[tuple[RunFolder, Path]] = []
        self._has_news = False
        self._patience = _FIRST_WORD

    def run(self, jobs: int, threads: int, only: Container[str] | None = None) -> list[Case]:
        """Run what is not finished, and return the cases that failed. A trial that fails is merely not chosen.

        Args:
            only: The folders of the cases to run. By default, all.
        """
        require(not self._folder.is_file(), f"--output: {self._folder} is a file, not a folder.")
        record = self._folder / STUDY_FILE
        require(
            not record.exists() or starts_with(record, OUR_JSON + r',\s*"title"'),
            f"The study would replace your {record}. Choose another --output.",
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._folder / ".study-lock", timeout=0), self._undone_if_in_vain():
                wanted = {case.folder: case.row for case in self._design.cases if only is None or case.folder in only}
                untuned = self._tune(set(wanted.values()), jobs, threads) if self._design.trials else []
                self._plan(cases := [case for case in self._design.cases if case not in untuned])
                cases, self._waiting = (
                    [case for case in part if case.folder in wanted] for part in (cases, self._waiting)
                )
                self._design.save(self._folder)
                if note := self._design.recipe_note():
                    say(f"{note} Add --overwrite to repeat them with the present ones.")
                return untuned + self._run_waiting(len(cases), "runs", jobs, threads)
        except Timeout:
            raise FedCVError(f"Another study is using {self._folder}. Give this one its own --output.") from None

    @contextmanager
    def _undone_if_in_vain(self) -> Iterator[None]:
        """Finished runs return, with the study that describes them, if nothing has come of repeating them."""
        record, refusal = self._folder / STUDY_FILE, None
        before = record.read_bytes().decode() if record.exists() else None
        try:
            yield
        except FedCVError as error:
            refusal = error
        finally:
            for process, _, _ in self._running.values():
                process.terminate()
                process.join()
        if self._replaced and not self._has_news and not any(run.holds_results() for run, _ in self._replaced):
            for run, aside in self._replaced:
                run.put_back(aside)
            record.unlink(missing_ok=True) if before is None else write_text(record, before)
            raise refusal or FedCVError(f"No new run came to an end, so {self._folder} keeps its earlier ones.")
        for run, aside in self._replaced:
            if aside.exists():
                say(f"The earlier run stays in {aside} until the one in {run.path} has finished.")
        if refusal:
            raise refusal

    def _set_aside(self, run: RunFolder) -> None:
        """Its config stays, and marks the data module's files as a run's."""
        own = [run.path / RECORD, run.path / LOG] * (run.path / RECORD).exists()
        files = run.files([run.ledger, *own])
        held, foreign = run.holds_results(), run.foreign({})
        aside = run.set_aside([path for path in files if path not in foreign])
        self._replaced += [(run, aside)] * (held and aside.exists())

    def _plan(self, cases: list[Case]) -> None:
        self._waiting = [case for case in cases if not self._finished(case)]
        for folder in (self._folder / case.folder for case in self._waiting):
            ours = (folder / RECORD).exists() or not (folder / LOG).exists()
            require(ours, f"The study would replace your {folder / LOG}. Choose another --output.")
        outdated = [case.folder for case in cases if self._keeps_earlier_recipe(case)]
        self._design = replace(self._design, outdated=[*self._design.outdated, *outdated])

    def _tune(self, rows: set[str], jobs: int, threads: int) -> list[Case]:
        """Run the trials, and give each row its best settings. Return the cases of the rows that have none."""
        self._plan(cases := [case for trial in self._design.trials if trial.row in rows for case in trial.cases])
        if not (self._folder / STUDY_FILE).exists():  # an earlier one describes the runs that have finished
            self._design.save(self._folder)
        self._run_waiting(len(cases), "tuning runs", jobs, threads)
        self._design = design = tuning.with_choices(self._design, self._folder)
        for row, settings in design.chosen.items():
            say(f"Chosen for {row}: {' '.join(as_flags(settings))}")
        lost = {case.row: case for case in reversed(cases) if case.row not in design.chosen}
        untuned = [case for case in design.cases if case.row in lost]
        for case in untuned:
            require(
                self._overwrite or not RunFolder(self._folder / case.folder).summary.exists(),
                f"Every trial of {case.row} has failed, but it has finished runs. Mend it, or add --overwrite.",
            )
            (run := RunFolder(self._folder / case.folder)).path.mkdir(parents=True, exist_ok=True)
            self._set_aside(run)
            first = outcome_of(RunFolder(self._folder / lost[case.row].folder), design.tuned_on)
            write_record(run.path, error=f"no trial came to a good end. The first {first.status}: {first.reason}")
        return untuned

    def _finished(self, case: Case) -> bool:
        folder = self._folder / case.folder
        if not RunFolder(folder).summary.exists():
            return False
        record = read_record(folder)
        if self._identities.match(case, record) != Match.SAME and not self._keeps_earlier_recipe(case):
            require(
                self._overwrite,
                f"{case.row} ({case.repeat}) has finished in {folder}, but with other options or configs"
                f"{', or tuning has now chosen other settings' * (case.row in self._design.chosen)}. "
                "Choose another --output, or add --overwrite to repeat the runs that have changed.",
            )
            return False
        self._seconds[case.row] += [record["seconds"]] if "seconds" in record else []
        return True

    def _keeps_earlier_recipe(self, case: Case) -> bool:
        run = RunFolder(self._folder / case.folder)
        has_results = run.summary.exists() or (run.holds_run_config() and bool(list_checkpoints(run.checkpoints)))
        earlier = has_results and self._identities.match(case, read_record(run.path)) == Match.EARLIER_RECIPE
        return earlier and not self._overwrite

    def _identity(self, case: Case) -> dict[str, Any]:
        if case.folder not in self._design.outdated:
            return self._identities.of(case)
        return {
            key: value for key, value in read_record(self._folder / case.folder).items() if key in ("identity", "own")
        }

    def _run_waiting(self, total: int, kind: str, jobs: int, threads: int) -> list[Case]:
        failed = []
        say(f"{total} {kind} in {self._folder}: {total - len(self._waiting)} finished, {len(self._waiting)} to do.")
        # This process has only imported, so it is safe to fork, which spares each run those seconds.
        forks = sys.platform == "linux" and not torch.cuda.is_initialized()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        while self._waiting or self._running:
            while self._waiting and len(self._running) < jobs:
                self._start(context, self._waiting.pop(0), threads)
            if not (ended := wait(list(self._running), self._patience)):
                self._say_progress()
            for sentinel in ended:
                process, case, started = self._running.pop(sentinel)
                process.join()
                text = self._conclude(case, process.exitcode, time.monotonic() - started)
                outcome = outcome_of(RunFolder(self._folder / case.folder))
                failed += [case] * (bool(process.exitcode) and outcome.status != NOT_APPLICABLE)
                self._has_news |= case not in failed
                done = total - len(self._waiting) - len(self._running)
                tried = as_flags(case.settings) * (kind == "tuning runs")
                say(f"[{done}/{total}] {' '.join([case.row, *tried])} ({case.repeat}) {text}{self._time_left(jobs)}")
                if tried and outcome.status == FINISHED:  # a trial without validation scores ends the study at once
                    tuning.validation_score(outcome.summary["metrics"], self._design.tuned_on, case.row)
        return failed

    def _say_progress(self) -> None:
        """The last line of each run's log, at ever longer intervals."""
        for _, case, _ in self._running.values():
            with suppress(OSError, IndexError):
                lines = (self._folder / case.folder / LOG).read_text(encoding="utf-8", errors="replace").splitlines()
                say(f"  {case.row} ({case.repeat}): {lines[-1]}")
        self._patience = min(1.5 * self._patience, _LONGEST_SILENCE)

    def _start(self, context: Any, case: Case, threads: int) -> None:
        folder, identity = self._folder / case.folder, self._identity(case)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # a run of a study that was killed may need a moment to end
            if read_record(folder).get("identity") != identity["identity"]:
                self._set_aside(RunFolder(folder))
        write_record(folder, **identity)
        own = [f"--config={RunFolder(folder).config}"] if case.folder in self._design.outdated else case.arguments
        arguments = [
            "fit",
            *map(with_current_paths, own),
            f"--trainer.run_dir={folder}",
            "--ckpt_path=last",
            "--report=false",
        ]
        process = context.Process(target=_fit, args=(arguments, folder / LOG, threads))
        process.start()
        self._running[process.sentinel] = process, case, time.monotonic()

    def _conclude(self, case: Case, status: int, seconds: float) -> str:
        folder = self._folder / case.folder
        if not status:
            self._seconds[case.row].append(seconds)
            write_record(folder, **self._identity(case), seconds=round(seconds, 1))
            return f"took {format_duration(seconds)}."
        reason = f"it was ended by signal {-status}" if status < 0 else f"it ended with status {status}"
        with suppress(OSError, IndexError):
            log = (folder / LOG).read_text(encoding="utf-8", errors="replace").strip()
            last = log.rpartition("\nerror: ")[2] if "\nerror: " in log else log.splitlines()[-1]
            reason = reason if status < 0 else last.removeprefix("error: ")
        write_record(folder, **self._identity(case), error=reason)
        if reason.startswith(NotApplicableError.START):
            return f"is {reason[0].lower()}{reason[1:]}"
        return f"failed: {reason.rstrip('.')}. See {folder / LOG}."

    def _time_left(self, jobs: int) -> str:
        """A run is expected to take as long as those of its row have, or else as all have."""
        known = [seconds for row in self._seconds.values() for seconds in row]
        if not known or not (self._waiting or self._running):
            return ""
        now = time.monotonic()
        begun = [(case, started) for _, case, started in self._running.values()] + [(c, now) for c in self._waiting]
        left = [max(0, fmean(self._seconds[case.row] or known) - (now - started)) for case, started in begun]
        return f" About {format_duration(max(sum(left) / jobs, *left))} left."


def _fit(arguments: list[str], log: Path, threads: int) -> None:
    """In the run's process. It ends with the study's process, however that ends."""

    def follow_study() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    gc.freeze()  # or a collection would walk, and so copy, all that the study's process has imported
    threading.Thread(target=follow_study, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    sys.stdout = sys.stderr = log.open("w", buffering=1, encoding="utf-8")
    for stream in (1, 2):
        os.dup2(sys.stdout.fileno(), stream)
    sys.argv = ["fedcv", *arguments]  # a run on several devices starts its other processes with these
    runpy.run_module("fedcv", run_name="__main__", alter_sys=True)
