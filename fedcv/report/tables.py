"""A report's tables."""

import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from fedcv.data.tables import natural_key
from fedcv.engine.scores import direction
from fedcv.errors import listing
from fedcv.report.formats import PERSONAL, Cell, Table
from fedcv.report.results import Result, Results, Row
from fedcv.report.statistics import Interval, converged_at, mean_interval, resampled_interval, unbeaten
from fedcv.report.sweeps import Sweep
from fedcv.study.tuning import edge_warnings
from fedcv.study.words import as_text

_FRACTIONS = r"(^|[/_])(top\d+|mAP|cmc\d+|acc|accuracy|nmi|ari|purity|agreement)$"
_VARIANTS = {"": "", "global/": ", global model", "finetuned/": ", fine-tuned", "alone/": ", alone"}
_SHOWN = {"mAP": "mAP", "acc": "ACC", "nmi": "NMI", "ari": "ARI"}
_INTERVALS = {
    "Over runs": "Over runs, it is Student's.",
    "Over test units": "Over test units, it is a bootstrap that draws all of a subject's clips of one label together, "
    "so that the views of a performance are never parted. Without subjects, a unit is a clip.",
}


def scale(score: str) -> int:
    """Scores that are known to be fractions are shown in per cent."""
    return 100 if re.search(_FRACTIONS, score) else 1


def title_of(score: str) -> str:
    if scale(score) == 1:
        return score
    words = [_SHOWN.get(part) or re.sub(r"^top", "top-", re.sub(r"^cmc", "CMC@", part)) for part in score.split("/")]
    text = " ".join(words)
    return text if text.startswith("mAP") else text[0].upper() + text[1:]


def scores_table(
    rows: Mapping[str, Row],
    scores: list[str],
    baseline: str | None,
    references: list[str],
    margin: float,
    faults: Mapping[str, str] | None = None,
) -> Table:
    """A row with one of the ``faults`` shows that, and no mean of the runs that are left."""
    faults = faults or {}
    whole = {name: row for name, row in rows.items() if name not in faults}
    traffic = {name: fmean(run.summary["bytes_per_client"] for run in row.values()) for name, row in whole.items()}
    base, every = traffic.get(baseline or ""), [run for row in whole.values() for run in row.values()]
    header = [*map(title_of, scores), *["Converged at round"] * bool(scores), "MB per client"]
    header += [*[f"Of {baseline}'s bytes"] * bool(base), "Seconds", *["Outcome"] * bool(faults), "Runs"]
    lines = {}
    for name, row in rows.items():
        if name in faults:
            cells = [Cell(faults[name]), *(Cell() for _ in header[3:]), Cell(faults[name])]
        else:
            runs = list(row.values())
            cells = [_marked(_score_cell((run.score(score) for run in runs), score), runs, score) for score in scores]
            cells += [_spread((converged_at(run, score, margin) for run in runs), 0) for score in scores[:1]]
            cells += [_number(traffic[name] / 1e6, 1 if max(traffic.values()) > 1e7 else 3)]
            cells += [_number(traffic[name] / base, 2)] if base else []
            cells += [_number(fmean(run.summary.get("seconds", 0) for run in runs), 0), *[Cell()] * bool(faults)]
        lines[name] = [*cells, _number(len(row), 0)]
    for column, score in enumerate(scores):
        values = {
            name: {at: direction(score) * value for at, run in row.items() if (value := run.score(score)) is not None}
            for name, row in whole.items()
            if name not in references
        }
        for name in unbeaten({name: found for name, found in values.items() if found}):
            lines[name][column].place = 1

    which = (
        "last round, or of the best under a monitor"
        if any("best_round" in run.summary for run in every)
        else "last round"
    )
    notes = [f"They are those of the {which}{', in per cent' * any(scale(score) > 1 for score in scores)}."]
    counts = " to ".join(map(str, sorted({pick(map(len, whole.values()), default=1) for pick in (min, max)})))
    notes += [f"Each is the mean ± the standard deviation over {counts} runs."] * (counts != "1")
    if any(cell.place for cells in lines.values() for cell in cells):
        notes += ["Bold marks the best, and any that a paired 95% interval does not put below it."]
    elif len(whole) > 1:
        why = "single runs give no interval" if counts == "1" else "no paired 95% interval parts it from another"
        notes += [f"None is marked as the best: {why}."]
    marked = [header[n] for n in range(len(scores)) if any(cells[n].mark for cells in lines.values())]
    if marked:
        notes += [f"In {listing(marked)}, {PERSONAL} marks the clients' own models. All else is the global model."]
    elif any("seen/" in score for score in scores):
        notes += ["All are of the global model."]
    notes += [f"{name} is not ranked." for name in references if name in rows]
    aside = ""
    for score in scores[:1]:
        data = "validation" if all(run.curve(f"val/{score}") for run in every) else "test"
        aside = f"A run has converged at the first scoring within {margin * scale(score):g} of its best {data} score."
    minor = [n for n, title in enumerate(header) if n >= len(scores) and title != "MB per client"]
    return Table("Scores", ["Method", *header], list(lines.items()), " ".join(notes), minor=minor, aside=aside)


def clients_table(rows: Mapping[str, Row], wanted: list[str]) -> Table | None:
    """For the first of the wanted scores that clients have. One run's table has a row for each client too."""
    every = [run for row in rows.values() for run in row.values()]
    known = [name for run in every for name in run.summary.get("by_client", ())]
    if (score := next((name for name in (*wanted, *known) if name in known), None)) is None:
        return None
    lines = []
    for name, row in rows.items():
        for variant, title in _VARIANTS.items():
            runs = [run for run in row.values() if variant + score in run.summary.get("by_client", ())]
            found = [run.summary["by_client"][variant + score] for run in runs]
            cells = [_score_cell((one[part] for one in found), score) for part in ("mean", "std", "worst_tenth")]
            lines += [(name + title, [_marked(cells[0], runs, variant + score), *cells[1:]])] * bool(runs)
    if len(every) == 1:
        clients = every[0].summary["by_client"][score]["clients"]
        lines += [(name, [_score_cell([value], score), Cell(), Cell()]) for name, value in clients.items()]
    note = "Each client is scored on its own data, and all count equally. The spread is their standard deviation."
    note += f" {PERSONAL} marks the clients' own models." * any(cells[0].mark for _, cells in lines)
    return Table(f"{title_of(score)} by client", ["Method", "Mean", "Spread", "Worst tenth"], lines, note)


def tuning_table(results: Results, rows: list[str]) -> Table | None:
    design, lines, names = results.design, [], dict[str, None]()
    for trial, (what, value) in zip(design.trials, results.trials, strict=True):
        if trial.row in rows:
            names |= {what: None} if value is not None else {}
            chosen = design.chosen.get(trial.row) == trial.settings
            tried = ", ".join(f"{option.rpartition('.')[2]} {as_text(v)}" for option, v in trial.settings.items())
            score = Cell(what) if value is None else _score_cell([value], what)
            lines.append((trial.row, [Cell(tried), score, Cell("chosen" if chosen else what * (value is None))]))
    if not lines:
        return None
    lines.sort(key=lambda line: rows.index(line[0]))
    tuned = dict.fromkeys(name for name, _ in lines)
    notes = [f"Each method had {len(lines) // len(tuned)} trials, which were scored on validation data alone"]
    notes[0] += f", by {max(names, key=len)}." if names else "."
    notes += [f"{name} had nothing to tune." for name in rows if name not in tuned]
    notes += [warning for warning in edge_warnings(design) if warning.rpartition(": the best ")[0] in rows]
    return Table("Tuning", ["Method", "Settings", "Validation", "Outcome"], lines, " ".join(notes))


def differences_table(rows: Mapping[str, Row], score: str, baseline: str) -> Table:
    lines = []
    for name, row in rows.items():
        pairs = [(run, rows[baseline][repeat]) for repeat, run in row.items() if repeat in rows[baseline]]
        values = [(one.score(score), other.score(score)) for one, other in pairs]
        gains = [one - other for one, other in values if one is not None and other is not None]
        if name == baseline or not gains:
            continue
        units = [tuple(run.details.get("units", {}).get(score) for run in pair) for pair in pairs]
        resampled = resampled_interval(units) if all(map(all, units)) else None
        mean = Cell(_signed(fmean(gains), score), {"": fmean(gains) * scale(score)})
        lines.append(
            (
                name,
                [mean, _interval(mean_interval(gains), score), _interval(resampled, score), _number(len(gains), 0)],
            )
        )
    header = ["Method", "Difference", "Over runs", "Over test units", "Pairs"]
    notes = ["Runs with the same fold and seed are paired. Intervals are at 95%, uncorrected for the number of rows."]
    for column, note in _INTERVALS.items():
        place = header.index(column) - 1
        if any(cells[place].text for _, cells in lines):
            notes.append(note)
        else:
            header.remove(column)
            lines = [(name, cells[:place] + cells[place + 1 :]) for name, cells in lines]
    minor = [len(header) - 2] * (len({cells[-1].text for _, cells in lines}) == 1)
    return Table(f"{title_of(score)} against {baseline}", header, lines, " ".join(notes), minor=minor)


def sweep_table(sweep: Sweep, score: str) -> Table:
    points = [(name, value, point) for name, line in sweep.lines.items() for value, point in line.items()]
    points += [(name, "", point) for name, point in sweep.levels.items()]
    lines = []
    for name, value, point in points:
        interval = _interval(point.interval, score)
        interval.text = interval.text.replace("+", "")
        cells = [_score_cell([point.score], score), interval, _number(point.sent / 1e6, 3), _number(point.runs, 0)]
        lines.append((name, [Cell(value), *cells]))
    header = ["Method", sweep.option.rpartition(".")[2], title_of(score), "Interval", "MB per client", "Runs"]
    return Table("Scores", header, lines, "The mean over runs, with Student's 95% interval.")


def traffic_table(rows: Mapping[str, Row]) -> Table:
    means = {name: _means(run.summary["bytes_by_kind"] for run in row.values()) for name, row in rows.items()}
    kinds = sorted(
        {kind for found in means.values() for kind in found}, key=lambda k: -max(m.get(k, 0) for m in means.values())
    )
    lines = [
        (kind, [Cell(f"{m[kind] / 1e3:,.1f}", {"": m[kind] / 1e3}) if kind in m else Cell() for m in means.values()])
        for kind in kinds
    ]
    return Table(
        "Traffic by kind of message", ["Kind", *rows], lines, "Metered kB for each client over a run, without scoring."
    )


def cameras_table(rows: Mapping[str, Row]) -> Table:
    """Each camera's first score: top-1 for actions, and the mAP of its queries for re-identification."""
    found = {name: [_by_camera(run) for run in row.values()] for name, row in rows.items()}
    cameras = sorted({camera for runs in found.values() for run in runs for camera in run}, key=natural_key)
    score = next((name for runs in found.values() for run in runs for scores in run.values() for name in scores), "")
    lines = [
        (name, [_score_cell((run.get(camera, {}).get(score) for run in runs), score) for camera in cameras])
        for name, runs in found.items()
        if cameras
    ]
    note = "A camera counts in every run, whether it trained in that run or was unseen."
    return Table(f"{title_of(score)} by camera", ["Method \\ Camera", *cameras], lines, note)


def heat_table(title: str, maps: Sequence[dict[str, Any]]) -> Table:
    """The sum of the heat maps whose lines are those of the first."""
    first = maps[0]
    alike = [one["values"] for one in maps if (one["rows"], one["columns"]) == (first["rows"], first["columns"])]
    values = [[sum(cells) for cells in zip(*rows, strict=True)] for rows in zip(*alike, strict=True)]
    top = max((value for row in values for value in row), default=0) or 1
    lines = [
        (name, [Cell(f"{value:.0f}" if round(value) else "", {"": value}, shade=value / top) for value in row])
        for name, row in zip(first["rows"], values, strict=True)
    ]
    note = first["note"] + f" Summed over {len(alike)} runs." * (len(alike) > 1)
    return Table(title, [first["corner"], *first["columns"]], lines, note, heat=True)


def _by_camera(run: Result) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for name, value in run.summary["metrics"].items():
        if name.startswith("camera/") and name.count("/") > 1:
            camera, _, score = name.removeprefix("camera/").rpartition("/")
            found.setdefault(camera, {})[score] = value
    return found or run.details.get("cameras", {})


def _means(mappings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    mappings = list(mappings)
    return {key: fmean(each.get(key, 0) for each in mappings) for one in mappings for key in one}


def _score_cell(values: Iterable[float | None], score: str) -> Cell:
    return _spread((None if value is None else value * scale(score) for value in values), 1 if scale(score) > 1 else 3)


def _marked(cell: Cell, runs: list[Result], score: str) -> Cell:
    cell.mark = PERSONAL * bool(cell.text and any(run.is_personal(score) for run in runs))
    return cell


def _spread(values: Iterable[float | None], digits: int) -> Cell:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return _number(known[0], digits) if known else Cell()
    mean, deviation = fmean(known), stdev(known)
    return Cell(f"{_number(mean, digits).text} ± {deviation:.{digits}f}", {"": mean, "std": deviation})


def _number(value: float, digits: int) -> Cell:
    return Cell(f"{value:z.{digits}f}".replace("-", "−"), {"": value})


def _signed(value: float, score: str) -> str:
    return f"{value * scale(score):+z.{1 if scale(score) > 1 else 3}f}".replace("-", "−")


def _interval(interval: Interval | None, score: str) -> Cell:
    if interval is None:
        return Cell()
    _, low, high = interval
    return Cell(
        f"{_signed(low, score)} to {_signed(high, score)}", {"low": low * scale(score), "high": high * scale(score)}
    )
