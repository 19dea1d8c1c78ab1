"""Finished runs, read back from their folders."""

import csv
import io
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcv.data.tables import as_text_cell, read_text
from fedcv.errors import FedCVError, listing, require
from fedcv.storage.files import read_json
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder
from fedcv.storage.upgrades import personal_groups
from fedcv.study.cases import STUDY_FILE, Case, Comparison, Design
from fedcv.study.outcomes import FINISHED, UNFINISHED, outcome_of
from fedcv.study.tuning import trial_score


@dataclass(frozen=True)
class Result:
    summary: dict[str, Any]
    history: list[dict[str, float]]
    details: dict[str, Any]

    def score(self, name: str) -> float | None:
        """Where clients have no models of their own, a ``global/`` score is the ordinary one."""
        metrics, usual = self.summary["metrics"], name.replace("global/", "", 1)
        return metrics.get(name) if name in metrics or self.is_personal(usual) else metrics.get(usual)

    def is_personal(self, score: str) -> bool:
        """Whether clients' own models made a score."""
        groups = personal_groups(self.summary)
        group = score.removeprefix("val/").rpartition("/")[0]
        ranks = group == "seen" and "" in groups  # in re-identification, the metric itself names the group
        return ranks or group in groups or group.startswith(("finetuned", "alone"))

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
    """The runs that have not come to a good end, and why."""
    statuses: dict[str, dict[str, str]] = field(default_factory=dict)
    """By row and repeat, what became of each run."""
    trials: list[tuple[str, float | None]] = field(default_factory=list)
    """For each of the design's trials, its validation score with that one's name, or else what became of it."""

    def fault(self, row: str) -> str:
        """What stands in place of a row's scores, if any of its runs has failed or none has finished."""
        statuses = Counter(self.statuses.get(row, {}).values())
        bad = {status: count for status, count in statuses.items() if status not in (FINISHED, UNFINISHED)}
        if len(statuses) == 1 and FINISHED not in statuses:
            return next(iter(statuses))
        return ", ".join(f"{count} of {statuses.total()} {status}" for status, count in bad.items())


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
        status, reason, _ = outcome_of(RunFolder(folder / case.folder), results.design.scores)
        results.statuses.setdefault(case.row, {})[case.repeat] = status
        if status == FINISHED:
            results.rows.setdefault(case.row, {})[case.repeat] = _load_run(folder / case.folder)
        else:
            results.missing.append((case, f"{status.capitalize()}{': ' * bool(reason)}{reason.rstrip('.')}."))
    results.trials = [trial_score(trial, folder, results.design.tuned_on) for trial in results.design.trials]
    ended = any(status != UNFINISHED for row in results.statuses.values() for status in row.values())
    require(
        ended or any(score is not None for _, score in results.trials), f"No run of the study in {folder} has finished."
    )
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
