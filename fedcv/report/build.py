"""Choosing what a report shows, and writing its files."""

import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from fedcv.data.tables import print_table
from fedcv.engine.scores import direction
from fedcv.errors import listing, require, require_non_negative, suggestion
from fedcv.report import figures, tables
from fedcv.report.clusters import about_clusters
from fedcv.report.formats import Table, as_csv, as_latex, as_markdown
from fedcv.report.frame import tidy_results
from fedcv.report.page import Part, render_page
from fedcv.report.results import Results, Row, load_results
from fedcv.report.sweeps import sweep_of, swept_rows
from fedcv.storage.files import replacing, write_text
from fedcv.storage.run_folder import REPORT
from fedcv.study.cases import Comparison
from fedcv.study.outcomes import UNFINISHED
from fedcv.study.tuning import edge_warnings

CONVERGED_WITHIN = 0.01
_USUAL = (
    *("unseen/top1", "unseen/top5", "seen/top1", "unseen/mAP", "unseen/cmc1", "uncalibrated/mAP", "seen/mAP"),
    *("acc", "nmi", "ari", "supervised/acc", "supervised/nmi", "silhouette", "agreement", "balance"),
)
_HEAT_MAPS = {
    "confusion": "Confusion matrix",
    "class_make_up": "Clients' classes",
    "view_make_up": "Clients' views",
    "experts": "Expert usage",
}
_WRITTEN = ".written"
"""Lists a report's files, so that the next report there removes those and no others."""


def write_report(
    *paths: str | os.PathLike,
    output: str | os.PathLike | None = None,
    baseline: str | None = None,
    scores: list[str] | None = None,
    margin: float = CONVERGED_WITHIN,
) -> Path:
    """Write a page, its tables as Markdown, CSV and LaTeX, and its figures as SVG and PDF. Return the page's path.

    Args:
        paths: A study's folder, or the folders of one or more runs.
        output: The folder to write. By default ``report`` in the one path, or else in the working folder.
        baseline: The row that the others are compared with. By default the study's.
        scores: The scores to show. The first is the one that is drawn and compared.
        margin: A run has converged once its score, as a fraction, is this near its best.
    """
    return build_report(*paths, output=output, baseline=baseline, scores=scores, margin=margin)[0]


def build_report(
    *paths: str | os.PathLike,
    output: str | os.PathLike | None = None,
    baseline: str | None = None,
    scores: list[str] | None = None,
    margin: float = CONVERGED_WITHIN,
) -> tuple[Path, list[Table]]:
    """The page's path, and the tables of scores."""
    require(paths, "A report needs the folder of a run or a study.")
    require_non_negative("report", margin=margin)
    folders = [Path(path).expanduser() for path in paths]
    results = load_results(folders)
    folder = Path(output).expanduser() if output else (folders[0] if len(folders) == 1 else Path()) / REPORT
    require(not folder.is_file(), f"--output: {folder} is a file, not a folder.")
    comparisons = [_against(comparison, baseline) for comparison in results.design.comparisons]
    require(
        baseline is None
        or any(one is not old for one, old in zip(comparisons, results.design.comparisons, strict=True)),
        f"--baseline: there is no row {baseline}.{suggestion(baseline or '', results.rows)} "
        f"The rows are {listing(results.rows)}.",
    )
    known = _recorded(results.rows)
    for name in (scores := scores or results.design.scores):
        recorded = name in known or name.replace("global/", "", 1) in known
        require(
            recorded or not known, f"scores: no run has {name}.{suggestion(name, known)} They have {listing(known)}."
        )

    parts, headline = [], []
    for comparison in comparisons:
        statuses = {status for row in comparison.rows for status in results.statuses.get(row, {}).values()}
        if statuses == {UNFINISHED} and not results.trials:
            continue
        parts.append(_compare(comparison, results, scores, margin))
        for item in parts[-1].overview:
            if isinstance(item, Table):
                item.note = f"{item.note} {results.design.recipe_note(comparison.rows)}".strip()
        if isinstance(first := parts[-1].overview[0], Table):
            headline.append(replace(first, title=comparison.title or results.design.title))
    files = _files(results, [*parts, *_sweeps(results, scores)])
    if results.design.cases:
        print_table(text := io.StringIO(), *tidy_results(folders[0]))
        files["results.csv"] = text.getvalue()
    _replace_report(folder, files)
    return folder / "index.html", headline


def _against(comparison: Comparison, baseline: str | None) -> Comparison:
    """In a grid, a method's name stands for its row in each cell."""
    found = [row for row in comparison.rows if row == baseline] or [
        row for row in comparison.rows if baseline and row.startswith(f"{baseline}, ")
    ]
    return replace(comparison, baseline=found[0]) if found else comparison


def _recorded(rows: Mapping[str, Row]) -> list[str]:
    return list({name: None for row in rows.values() for run in row.values() for name in run.summary["metrics"]})


def _scores(rows: Mapping[str, Row], wanted: list[str]) -> list[str]:
    known = _recorded(rows)
    scores = [name for name in wanted if name in known or name.replace("global/", "", 1) in known]
    return scores or [name for name in _USUAL if name in known][:3] or known[:4]


def _sweeps(results: Results, wanted: list[str]) -> Iterator[Part]:
    """A sweep may cross several tables, so it is a part of its own."""
    for option, cases in swept_rows(results).items():
        for score in _scores({case.row: results.rows.get(case.row, {}) for case in cases}, wanted)[:1]:
            if sweep := sweep_of(option, cases, results, score):
                drawn = [figures.sweep_by_value(sweep, score), figures.sweep_by_bytes(sweep, score)]
                yield Part(f"Sweep of {option.rpartition('.')[2]}", [tables.sweep_table(sweep, score), *drawn], [])


def _compare(comparison: Comparison, results: Results, wanted: list[str], margin: float) -> Part:
    """All rows side by side, and then the details of the best. A row with a failed run is only in the first table."""
    names = {name: _shown_name(name, results.rows.get(name, {})) for name in comparison.rows}
    if len(names) == 1 and not results.design.cases:  # a bare 1, for runs/1, would read as a score
        names = {name: f"Run {shown}" if name.isdigit() else shown for name, shown in names.items()}
    every = {shown: results.rows.get(name, {}) for name, shown in names.items()}
    faults = {shown: fault for name, shown in names.items() if (fault := results.fault(name))}
    rows = {name: row for name, row in every.items() if name not in faults}
    scores, references = _scores(every, wanted), [names.get(name, name) for name in comparison.references]
    baseline = shown_baseline if (shown_baseline := names.get(comparison.baseline or "")) in rows else None
    first = tables.scores_table(every, scores, baseline, references, margin, faults)
    tried = tables.tuning_table(results, comparison.rows)
    if not rows:
        return Part(comparison.title, [first, *filter(None, [tried])], [])
    items: list[Table | figures.Figure | None] = [first]
    lead = scores[0] if scores else "train/loss"
    if len(rows) > 1 or any(len(run.curve(lead)) > 1 for row in rows.values() for run in row.values()):
        items += [figures.convergence(rows, lead), figures.against_bytes(rows, lead), figures.against_time(rows, lead)]
    items += [figures.synchronisation(rows), figures.cumulative_match(rows)]
    if baseline and scores:
        items.append(tables.differences_table(rows, lead, baseline))
    items += [tables.clients_table(rows, scores), tables.cameras_table(rows), tried]
    shown = [item for item in items if item and (not isinstance(item, Table) or item.rows)]

    def standing(name: str) -> tuple[bool, float]:
        values = [value for run in rows[name].values() if (value := run.score(lead)) is not None]
        return name in references, -direction(lead) * fmean(values) if values else float("inf")

    ranked = {name: rows[name] for name in sorted(rows, key=standing)}
    details = about_clusters(ranked) + [item for kind in ("embedding", *_HEAT_MAPS) for item in _detail(kind, ranked)]
    traffic = tables.traffic_table(rows)
    return Part(comparison.title, shown, [*details, traffic] if traffic.rows else details)


def _shown_name(name: str, row: Row) -> str:
    return name + " (central)" * any("central" in run.summary["remarks"] for run in row.values())


def _detail(kind: str, rows: dict[str, Row]) -> list[Table | figures.Figure]:
    """One kind of detail, from the first row that has it."""
    for name, row in rows.items():
        (repeat, first), *others = row.items()
        if kind not in first.details:
            continue
        # Which cluster stands for a class changes from run to run, so only classes against classes add up.
        summed = [run.details[kind] for _, run in others if kind == "confusion" and "units" in run.details]
        whose = f"{name}, {repeat}" if repeat and not summed else name
        detail = first.details[kind]
        if len(rows) > 1 or repeat:
            detail = detail | {"note": f"{whose}. {detail['note']}"}
        if kind == "embedding":
            return [*figures.embeddings(detail)]
        return [tables.heat_table(_HEAT_MAPS[kind], [detail, *summed])]
    return []


def _files(results: Results, parts: list[Part]) -> dict[str, str | bytes]:
    runs = [run for row in results.rows.values() for run in row.values()]
    remarks = [f"{topic.capitalize()}: {text}." for run in runs for topic, text in run.summary["remarks"].items()]
    waiting = [case.name for case, why in results.missing if why.lower().startswith(UNFINISHED)]
    remarks = [*dict.fromkeys(remarks), *[f"Not finished: {listing(waiting)}."] * bool(waiting)]
    remarks += [f"{case.name}. {why}" for case, why in results.missing if not why.lower().startswith(UNFINISHED)]
    remarks += filter(None, [results.design.recipe_note(), *edge_warnings(results.design)])
    files: dict[str, str | bytes] = {"index.html": render_page(results.design.title, remarks, parts)}
    for part in parts:
        for item in part.overview + part.details:
            stem = re.sub(r"[^a-z0-9]+", "-", f"{part.title[:50]} {item.title[:50]}".lower()).strip("-")
            while any(f"{stem}.{suffix}" in files for suffix in ("svg", "md")):
                stem += "-again"
            if isinstance(item, Table):
                table = replace(item, title=": ".join(filter(None, (part.title, item.title))))
                short = [(name.replace(f", {part.title}", "") if part.title else name, c) for name, c in table.rows]
                files |= {
                    f"{stem}.md": as_markdown(table),
                    f"{stem}.csv": as_csv(table),
                    f"{stem}.tex": as_latex(replace(table, rows=short)),
                }
            else:
                files |= {f"{stem}.svg": item.svg, f"{stem}.pdf": item.pdf}
    return files


def _replace_report(folder: Path, files: dict[str, str | bytes]) -> None:
    listed = folder / _WRITTEN
    earlier = {Path(name).name for name in listed.read_text().split()} if listed.exists() else set()
    for name in files.keys() - earlier:
        require(
            not (folder / name).exists(), f"The report would replace your {folder / name}. Choose another --output."
        )
    folder.mkdir(parents=True, exist_ok=True)
    write_text(listed, "\n".join(sorted(earlier | files.keys())))
    for name in earlier - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
    write_text(listed, "\n".join(sorted(files)))
