"""The folder that a run writes."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedcv.errors import FedCVError, require
from fedcv.storage.checkpoint import list_checkpoints
from fedcv.storage.files import OUR_JSON, PARTIAL, free_path, remove_if_empty, starts_with, write_text

FORMAT_VERSION = 1
CONFIG_HEADER = "# fedcv run configuration"
REPORT = "report"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model.safetensors"
        self.client_models = path / "clients.safetensors"
        self.origin = path / "origin.safetensors"
        self.summary = path / "summary.json"
        self.details = path / "details.json"
        self.ledger = path / "ledger.json"
        self.logs = path / "logs"
        self.spill = path / ".client-state"
        self.replaced = path / ".replaced"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one process. The lock dies with the process, however that ends.

        A refusal leaves neither a new lock's file nor new empty folders.
        """
        require(not self.path.is_file(), f"trainer.run_dir: {self.path} is a file, not a folder.")
        new = [path for path in (self.path / ".lock", self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock, refused = FileLock(self.path / ".lock", timeout=0), False
        try:
            lock.acquire()
        except Timeout:
            raise FedCVError(f"Another run is using {self.path}. Give this one its own trainer.run_dir.") from None
        try:
            for leftover in self.path.glob(f".*.{'[0-9a-f]' * 8}{PARTIAL}"):
                leftover.unlink()
            shutil.rmtree(self.spill, ignore_errors=True)
            self.spill.mkdir()
            yield
        except FedCVError:
            refused = True
            raise
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)
            lock.release()
            if refused and new:
                (self.path / ".lock").unlink(missing_ok=True)
                remove_if_empty(*new)

    def holds_results(self) -> bool:
        return any(p.exists() for p in (self.summary, self.model, self.metrics, *list_checkpoints(self.checkpoints)))

    def holds_run_config(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADER.encode())

    def foreign(self, exports: Mapping[str, str]) -> list[Path]:
        """What has the name of one of a run's files, and is not as a run writes it.

        Args:
            exports: The data module's files, each with how it starts.
        """
        tensors = r'.{8}\{"__metadata__":\{"(fedcv|tree)"'
        marks = {self.config: CONFIG_HEADER, self.metrics: "round,seconds,bytes_per_client", self.model: tensors}
        marks |= {self.summary: OUR_JSON + r',\s*"rounds"', self.origin: tensors}
        marks |= dict.fromkeys((self.details, self.ledger), OUR_JSON)
        marks |= {self.path / name: re.escape(start) for name, start in exports.items()}
        own = [path for path, mark in marks.items() if starts_with(path, mark)]
        if not {self.config, self.metrics, self.summary} & set(own) and not list_checkpoints(self.checkpoints):
            own = [path for path in own if path == self.ledger]  # the rest are the user's copies, as no run is here
        others = [path for path in marks if os.path.lexists(path) and path not in own]
        taken = set(self.checkpoints.glob("round-[0-9]*")) - set(list_checkpoints(self.checkpoints))
        others += sorted(path for path in taken if re.fullmatch(r"round-\d+", path.name))
        return others + [self.checkpoints] * self.checkpoints.is_file()

    def require_unused(self) -> None:
        if self.holds_results():
            kind = "a finished" if self.summary.exists() else "an unfinished"
            raise FedCVError(
                f"{self.path} holds {kind} run. Continue it with --ckpt_path last, choose another "
                "--trainer.run_dir, or replace it with --trainer.overwrite true."
            )

    def files(self, others: Iterable[Path] = ()) -> list[Path]:
        """The results that are here, and then those of ``others`` that are. Any tail of them is a run that resumes."""
        results = self.summary, self.model, self.details, *list_checkpoints(self.checkpoints), self.metrics, self.origin
        return [path for path in (*results, *others) if path.exists()]

    def move(self, paths: Iterable[Path], target: Path) -> None:
        """Give some of its files the same places in another folder."""
        for path in paths:
            (moved := target / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.replace(moved)

    def set_aside(self, paths: Iterable[Path]) -> Path:
        """Move files out of the way of a new run, which removes them once it has finished. Return where they are."""
        self.move(paths, aside := free_path(self.replaced))
        return aside

    def put_back(self, aside: Path) -> None:
        earlier = RunFolder(aside)
        others = [path for path in aside.glob("*") if path != earlier.checkpoints and path not in earlier.files()]
        earlier.move(reversed(earlier.files(others)), self.path)
        remove_if_empty(earlier.checkpoints, aside, self.replaced)

    def has_replaced_a_run(self) -> bool:
        return any(RunFolder(aside).holds_results() for aside in self.replaced.glob("*"))

    def write_config(self, text: str | None) -> None:
        if text is not None and (self.holds_run_config() or not self.config.exists()):
            write_text(self.config, f"{CONFIG_HEADER}, format {FORMAT_VERSION}\n{text}")

    def write_details(self, details: dict[str, Any]) -> None:
        write_text(self.details, json.dumps({"format_version": FORMAT_VERSION, **details}) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        """The summary goes last: it is what marks a run as finished."""
        scores = {name: value if abs(value) < float("inf") else None for name, value in summary["metrics"].items()}
        write_text(self.summary, json.dumps({**summary, "metrics": scores}, indent=2) + "\n")
