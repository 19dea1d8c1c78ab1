"""The folder that a run writes."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedcv.errors import FedCVError, require
from fedcv.storage.checkpoint import list_checkpoints, remove_checkpoints
from fedcv.storage.files import PARTIAL, write_text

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
            for leftover in self.path.glob(f".*{PARTIAL}"):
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

    def require_unused(self) -> None:
        if self.holds_results():
            kind = "a finished" if self.summary.exists() else "an unfinished"
            raise FedCVError(
                f"{self.path} holds {kind} run. Continue it with --ckpt_path last, choose another "
                "--trainer.run_dir, or replace it with --trainer.overwrite true."
            )
        require(
            not self.config.exists() or self.holds_run_config(),
            f"The run would replace your {self.config}. Choose another --trainer.run_dir.",
        )

    def clear(self) -> None:
        """Remove an earlier run's results, and nothing else."""
        remove_checkpoints(self.checkpoints)
        for path in (self.summary, self.model, self.metrics, self.details, self.origin):
            path.unlink(missing_ok=True)

    def write_config(self, text: str | None) -> None:
        if text is not None:
            write_text(self.config, f"{CONFIG_HEADER}, format {FORMAT_VERSION}\n{text}")

    def write_details(self, details: dict[str, Any]) -> None:
        write_text(self.details, json.dumps({"format_version": FORMAT_VERSION, **details}) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        """The summary goes last: it is what marks a run as finished."""
        scores = {name: value if abs(value) < float("inf") else None for name, value in summary["metrics"].items()}
        write_text(self.summary, json.dumps({**summary, "metrics": scores}, indent=2) + "\n")
