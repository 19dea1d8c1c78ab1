"""The folder that a run writes."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedcv.errors import FedCVError, require
from fedcv.storage.checkpoint import list_checkpoints, remove_checkpoints
from fedcv.storage.files import OUR_JSON, PARTIAL, starts_with, write_text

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
        self.logs = path / "logs"
        self.spill = path / ".client-state"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one process. The lock dies with the process, however that ends."""
        require(not self.path.is_file(), f"trainer.run_dir: {self.path} is a file, not a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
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
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)
            lock.release()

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
        marks |= dict.fromkeys((self.details, self.path / "ledger.json"), OUR_JSON)
        marks |= {self.path / name: re.escape(start) for name, start in exports.items()}
        own = [path for path, mark in marks.items() if starts_with(path, mark)]
        if not {self.config, self.metrics, self.summary} & set(own) and not list_checkpoints(self.checkpoints):
            own = [
                path for path in own if path.name == "ledger.json"
            ]  # the rest are the user's copies, as no run is here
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

    def clear(self) -> None:
        """Remove an earlier run's results, and nothing else."""
        foreign = self.foreign({})
        remove_checkpoints(self.checkpoints)
        for path in (self.summary, self.model, self.metrics, self.details, self.origin):
            if path not in foreign:
                path.unlink(missing_ok=True)

    def write_config(self, text: str | None) -> None:
        if text is not None and (self.holds_run_config() or not self.config.exists()):
            write_text(self.config, f"{CONFIG_HEADER}, format {FORMAT_VERSION}\n{text}")

    def write_details(self, details: dict[str, Any]) -> None:
        write_text(self.details, json.dumps({"format_version": FORMAT_VERSION, **details}) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        """The summary goes last: it is what marks a run as finished."""
        scores = {name: value if abs(value) < float("inf") else None for name, value in summary["metrics"].items()}
        write_text(self.summary, json.dumps({**summary, "metrics": scores}, indent=2) + "\n")
