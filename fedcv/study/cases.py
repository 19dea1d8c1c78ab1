"""The runs and tables of a study, as its folder records them."""

import json
from collections import Counter
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedcv.storage.files import read_json, write_text

FORMAT_VERSION = 1
STUDY_FILE = "study.json"


@dataclass(frozen=True)
class Case:
    """One run. Cases of different rows with the same ``repeat``, a fold and a seed, are compared in pairs.

    ``settings`` are its row's values on the axes of grids, and those that tuning has chosen.
    """

    row: str
    repeat: str
    folder: str
    arguments: list[str]
    method: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.row} ({self.repeat})"


@dataclass(frozen=True)
class Trial:
    """Settings that are tried for a row, and the runs that score them on validation data."""

    row: str
    settings: dict[str, Any]
    cases: list[Case]


@dataclass(frozen=True)
class Comparison:
    """Rows that share a table. ``references``, such as training on pooled data, are shown but not ranked."""

    title: str
    rows: list[str]
    baseline: str | None = None
    references: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Design:
    """A whole study.

    Attributes:
        outdated: The folders of the runs that were made with earlier versions of the shipped configs.
        tuned_on: The validation scores whose mean chooses among a row's ``trials``. Empty for the usual one.
        chosen: By row, the settings that did best. Its ``cases`` then have them.
    """

    title: str
    cases: list[Case]
    comparisons: list[Comparison]
    scores: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    tuned_on: list[str] = field(default_factory=list)
    chosen: dict[str, dict[str, Any]] = field(default_factory=dict)

    def recipe_note(self, rows: Container[str] | None = None) -> str:
        """What a reader of these rows must know if any of their runs is outdated."""
        cases = [case for case in self.cases if rows is None or case.row in rows]
        outdated = set(self.outdated)
        old = Counter(case.row for case in cases if case.folder in outdated)
        if not old:
            return ""
        counts = Counter(case.row for case in cases)
        which = ", ".join(f"{row} ({count} of {counts[row]})" for row, count in old.items())
        if old == counts:
            return "All these runs were made with earlier versions of fedcv's configs."
        return f"Some runs were made with earlier versions of fedcv's configs, so the recipes differ: {which}."

    def save(self, folder: Path) -> None:
        write_text(folder / STUDY_FILE, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Design":
        saved = read_json(folder / STUDY_FILE, FORMAT_VERSION)
        cases, comparisons = [Case(**c) for c in saved["cases"]], [Comparison(**c) for c in saved["comparisons"]]
        trials = [Trial(t["row"], t["settings"], [Case(**c) for c in t["cases"]]) for t in saved.get("trials", [])]
        tuning = trials, saved.get("tuned_on", []), saved.get("chosen", {})
        return cls(saved["title"], cases, comparisons, saved["scores"], saved.get("outdated", []), *tuning)
