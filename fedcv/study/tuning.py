"""Which settings a study tries for a method, and which of them it chooses. It reads validation scores alone."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fedcv.engine.scores import direction
from fedcv.errors import listing, require, suggestion
from fedcv.storage.run_folder import RunFolder
from fedcv.study.cases import Design, Trial
from fedcv.study.outcomes import FINISHED, outcome_of
from fedcv.study.words import as_flags, as_list, as_mapping, as_text, known_names

USUAL_TRIALS = 8
_USUAL_SCORES = ("val/seen/top1", "val/unseen/top1", "val/seen/mAP", "val/unseen/mAP")

Space = dict[str, Any]
"""By option, a list of values, or a range with ``low``, ``high`` and ``scale``."""


def read_space(content: Any, key: str) -> Space:
    space = {str(option).removeprefix("--"): values for option, values in as_mapping(content, key).items()}
    for option, values in space.items():
        if not isinstance(values, dict):
            texts = list(map(as_text, as_list(values)))
            require(texts and len(set(texts)) == len(texts), f"{key}: {option} must list each value once.")
            continue
        known_names(values, ("low", "high", "scale"), f"key in the range of {option}")
        known_names([values.get("scale", "log")], ("log", "linear"), "scale")
        low, high = values.get("low"), values.get("high")
        require(
            all(type(end) in (int, float) for end in (low, high)) and low < high < math.inf,  # type: ignore[operator]
            f"{key}: {option} needs two numbers, with low below high.",
        )
        require(
            values["low"] > 0 or values.get("scale") == "linear", f"{key}: {option} needs scale: linear to reach 0."
        )
    return space


def size_of(space: Space) -> float:
    """How many settings it has."""
    return math.prod(math.inf if isinstance(values, dict) else len(as_list(values)) for values in space.values())


def draw_settings(space: Space, count: int) -> list[dict[str, Any]]:
    """A Latin hypercube: each option takes evenly spread values, with both ends, in an order that its name decides.

    So methods that share an option try the same values of it. If there are just ``count`` settings, these are all.
    """
    axes = {option: _values(values, count) for option, values in space.items()}
    require(
        math.prod(map(len, axes.values())) >= count,
        f"{listing(axes)} give{'s' * (len(axes) == 1)} {math.prod(map(len, axes.values()))} settings, and every method "
        f"gets {count} trials. Give more values, or lower tune: trials.",
    )
    columns = [
        random.Random(option).sample(np.linspace(0, len(values) - 1, count).round().astype(int).tolist(), count)
        for option, values in axes.items()
    ]
    points, rng = set(zip(*columns, strict=True)), random.Random(0)
    while len(points) < count:
        points.add(tuple(rng.randrange(len(values)) for values in axes.values()))
    return [{option: axes[option][i] for option, i in zip(axes, point, strict=True)} for point in sorted(points)]


def _values(given: Any, count: int) -> list[Any]:
    if not isinstance(given, dict):
        return as_list(given)
    low, high = given["low"], given["high"]
    points = (np.linspace if given.get("scale") == "linear" else np.geomspace)(low, high, count)
    whole = type(low) is type(high) is int and low > 0
    return list(dict.fromkeys(round(point) if whole else float(f"{point:.3g}") for point in points.tolist()))


def validation_score(metrics: Mapping[str, float], wanted: Sequence[str], row: str) -> tuple[str, float]:
    """The names and the mean of those of the wanted scores that a run has."""
    known = [name for name in metrics if name.startswith("val/")]
    require(
        known,
        f"tune: {row} has no validation scores, and test scores never choose anything. Hold out validation data "
        "under tune: options. For video that is --data.val_subjects.",
    )
    names = [name for name in wanted or _USUAL_SCORES if name in known] or (
        [] if wanted else known[:1] * (len(known) == 1)
    )
    hint = suggestion(wanted[0], known) if wanted else ""
    require(names, f"tune: score must name a score that {row} has.{hint} It has {listing(known)}.")
    return " and ".join(names), fmean(metrics[name] for name in names)


def trial_score(trial: Trial, folder: Path, wanted: Sequence[str]) -> tuple[str, float | None]:
    """The scores' names and their mean over its runs; or, if a run came to no good end, what became of that."""
    outcomes = [outcome_of(RunFolder(folder / case.folder), wanted) for case in trial.cases]
    if bad := [outcome.status for outcome in outcomes if outcome.status != FINISHED]:
        return bad[0], None
    found = [validation_score(outcome.summary["metrics"], wanted, trial.row) for outcome in outcomes]
    return found[0][0], fmean(value for _, value in found)


def with_choices(design: Design, folder: Path) -> Design:
    """The design with each row's best settings. Of equal ones the first counts. A row without a good trial has none."""
    best: dict[str, tuple[float, dict[str, Any]]] = {}
    for trial in design.trials:
        names, score = trial_score(trial, folder, design.tuned_on)
        if score is not None and (merit := direction(names.split()[0]) * score) > best.get(trial.row, [-math.inf])[0]:
            best[trial.row] = merit, trial.settings
    chosen = {row: settings for row, (_, settings) in best.items()}
    cases = [
        replace(case, arguments=[*case.arguments, *as_flags(own)], settings=case.settings | own)
        for case in design.cases
        for own in [chosen.get(case.row, {})]
    ]
    return replace(design, cases=cases, chosen=chosen)


def edge_warnings(design: Design) -> list[str]:
    """Where the best value is the least or the greatest that was tried, a better one may lie beyond it."""
    warnings = []
    for row, settings in design.chosen.items():
        for option, value in settings.items():
            tried = {as_text(t.settings[option]): t.settings[option] for t in design.trials if t.row == row}.values()
            numbers = [one for one in tried if type(one) in (int, float)]
            if value and value in numbers and len(numbers) > 1 and value in (min(numbers), max(numbers)):
                end = "lower" if value == min(numbers) else "upper"
                warnings.append(f"{row}: the best {option}, {value}, lies at the {end} edge of its range.")
    return warnings
