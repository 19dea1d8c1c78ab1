"""What became of a study's run."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from fedcv.errors import NotApplicableError
from fedcv.storage import run_folder
from fedcv.storage.files import read_json, write_text
from fedcv.study.cases import FORMAT_VERSION

RECORD, LOG = "case.json", "fit.log"
"""In a run's folder: what it was started with, how long it took or why it failed; and what it printed."""

FINISHED, UNFINISHED, FAILED, DIVERGED, NOT_APPLICABLE = (
    "finished",
    "not finished",
    "failed",
    "diverged",
    "not applicable",
)


class Outcome(NamedTuple):
    status: str
    reason: str
    summary: dict[str, Any]


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD, FORMAT_VERSION) if (folder / RECORD).exists() else {}


def write_record(folder: Path, **record: Any) -> None:
    write_text(folder / RECORD, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


def outcome_of(run: run_folder.RunFolder, scores: Iterable[str] = ()) -> Outcome:
    """A run that came to its end has still diverged if a reply was ever not finite, or a score is not.

    Args:
        scores: Those that count. By default any but the measures of clusters, which one cluster leaves undefined.
    """
    if run.summary.exists():
        summary = read_json(run.summary, run_folder.FORMAT_VERSION)
        counted = scores or summary["metrics"].keys() - {"silhouette", "agreement"}
        reasons = [f"{name} is not finite" for name in sorted(counted) if summary["metrics"].get(name, 0) is None]
        reason = summary["remarks"].get("diverged") or next(iter(reasons), "")
        return Outcome(DIVERGED if reason else FINISHED, reason, summary)
    if not (error := read_record(run.path).get("error")):
        return Outcome(UNFINISHED, "", {})
    if error.startswith(NotApplicableError.START):
        return Outcome(NOT_APPLICABLE, error.removeprefix(NotApplicableError.START), {})
    return Outcome(DIVERGED if re.search("is not finite|overflows", error) else FAILED, error, {})
