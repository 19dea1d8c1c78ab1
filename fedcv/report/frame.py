"""A study's results as one tidy table."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcv.errors import require
from fedcv.report.results import Result
from fedcv.storage.run_folder import RunFolder
from fedcv.study.cases import STUDY_FILE, Case, Design
from fedcv.study.outcomes import FINISHED, outcome_of

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("stage", "row", "method", "fold", "seed", "status", "score", "model", "value")
_COSTS = ("bytes_per_client", "seconds")


def load_study(path: str | os.PathLike) -> "pd.DataFrame":
    """A study's results, with a line for each run and score.

    The columns are ``stage`` (final or tuning), ``row``, ``method``, ``fold``, ``seed``, ``status``, ``score``,
    ``model`` (global or personal) and ``value``, and one for each option or axis that the study varies. The scores
    include bytes_per_client and seconds. A run that failed or diverged has one line, without a value. A trial has only
    its validation scores.
    """
    import pandas as pd

    header, lines = tidy_results(Path(path).expanduser())
    return pd.DataFrame(lines, columns=header).astype({"value": float})


def tidy_results(folder: Path) -> tuple[list[str], list[list[Any]]]:
    require((folder / STUDY_FILE).exists(), f"{folder} is not the folder of a study: it has no {STUDY_FILE}.")
    design = Design.load(folder)
    stages = [("final", case) for case in design.cases] + [("tuning", c) for t in design.trials for c in t.cases]
    varied = list({option: None for _, case in stages for option in case.settings})
    lines = [
        [stage, *line, *(case.settings.get(option) for option in varied)]
        for stage, case in stages
        for line in _lines(case, folder, design.scores if stage == "final" else design.tuned_on, stage == "final")
    ]
    return [*_COLUMNS, *(f"grid: {option}" if option in _COLUMNS else option for option in varied)], lines


def _lines(case: Case, folder: Path, counted: list[str], with_tests: bool) -> Iterator[list[Any]]:
    status, _, summary = outcome_of(RunFolder(folder / case.folder), counted)
    fold, seed = re.split(r"(?:^|, )seed (?=\d+$)", case.repeat)
    start, run = [case.row, case.method or case.row, fold, int(seed), status], Result(summary, [], {})
    if status != FINISHED:
        yield [*start, None, None, None]
        return
    for name, value in summary["metrics"].items():
        if with_tests or name.startswith("val/"):
            yield [*start, name, "personal" if run.is_personal(name) else "global", value]
    yield from ([*start, name, None, summary[name]] for name in _COSTS)
