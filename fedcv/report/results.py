"""Finished runs, read back from their folders."""

import csv
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcv.data.tables import as_text_cell, read_text
from fedcv.errors import FedCVError, listing, require
from fedcv.storage.files import read_json
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder
from fedcv.study.design import STUDY_FILE, Case, Comparison, Design
from fedcv.study.runner import read_record


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    history: list[dict[str, float]]
    details: dict[str, Any]

    def score(self, name: str) -> float | None:
        return self.summary["metrics"].get(name)

    def curve(self, name: str) -> dict[int, float]:
        """By round, a column of metrics.csv."""
        return {int(row["round"]): row[name] for row in self.history if name in row}


Row = dict[str, Result]
"""The finished runs of one method, by repeat."""


@dataclass
class Results:
    design: Design
    rows: dict[str, Row] = field(default_factory=dict)
    missing: list[tuple[Case, str]] = field(default_factory=list)
    """The runs that have not finished, and why."""


def load_results(paths: list[Path]) -> Results:
    """A study, or runs that are each a row."""
    for path in paths:
        require(path.is_dir(), f"There is no folder {path}.")
    if studies := [path for path in paths if (path / STUDY_FILE).exists()]:
        require(len(paths) == 1, f"{studies[0]} is a study, which has a report to itself.")
        return _load_study(studies[0])
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    common = Path(os.path.commonpath([path.parent for path in paths]))
    rows = {path.relative_to(common).as_posix(): {"": _load_run(path)} for path in paths}
    return Results(Design(f"Run{'s' * (len(rows) > 1)} {listing(rows)}", [], [Comparison("", list(rows))]), rows)


def _load_study(folder: Path) -> Results:
    results = Results(Design.load(folder))
    for case in results.design.cases:
        record = read_record(folder / case.folder)
        if RunFolder(folder / case.folder).summary.exists():
            results.rows.setdefault(case.row, {})[case.repeat] = _load_run(folder / case.folder)
        else:
            results.missing.append((case, f"Failed: {record['error']}" if "error" in record else "Not finished."))
    require(results.rows, f"No run of the study in {folder} has finished.")
    return results


def _load_run(path: Path) -> Result:
    folder = RunFolder(path)
    require(folder.holds_results(), f"{path} holds neither a run nor a study.")
    require(folder.summary.exists(), f"The run in {path} has not finished. Resume it with --ckpt_path last.")
    summary = read_json(folder.summary, FORMAT_VERSION)
    details = read_json(folder.details, FORMAT_VERSION) if folder.details.exists() else {}
    names = {as_text_cell(name): name for name in summary["metrics"]}
    try:
        rows = csv.DictReader(io.StringIO(read_text(folder.metrics)))
        history = [{names.get(name, name): float(cell) for name, cell in row.items() if cell} for row in rows]
        require(history and all("round" in row for row in history), "it lists no rounds")
    except (ValueError, TypeError, csv.Error) as error:
        raise FedCVError(f"{folder.metrics} is not as fedcv wrote it: {str(error).rstrip('.')}.") from error
    return Result(summary, history, details)
