"""What a report shows of a run's clusters."""

from typing import Any

from fedcv.report.figures import Figure, count_evidence
from fedcv.report.formats import Cell, Table
from fedcv.report.results import Result, Row


def about_clusters(rows: dict[str, Row]) -> list[Table | Figure]:
    """What the best row's first run says of its clusters, and how it chose them."""
    name, row = next(iter(rows.items()))
    repeat, run = next(iter(row.items()))
    whose = f"{name}, {repeat}. " if repeat else f"{name}. " * (len(rows) > 1)
    found = run.summary.get("clustering", {})
    counts = [measures | {"chosen": measures["count"] == found["count"]} for measures in found.get("count_table", ())]
    items = [
        _clusters_table(run, whose),
        count_evidence(run, whose),
        _measures_table("Counts that were tried", counts, whose),
        _measures_table("Solutions that were tried", found.get("candidates", []), whose),
    ]
    return [item for item in items if item]


def _clusters_table(run: Result, whose: str) -> Table | None:
    """Under a site's policy the profiles are in the summary. Those in the details were read at simulated sites."""
    profiles = run.summary.get("clusters") or run.details.get("clusters")
    stability = run.summary.get("clustering", {}).get("stability")
    columns, notes = {}, []
    if profiles:
        columns["Samples"] = [_cell(profile["size"]) for profile in profiles]
    if stability:
        columns["Stability"] = [Cell(f"{index:.2f}", {"": index}) for index in stability]
        notes.append("Stability is the Jaccard index with the same cluster as half of the samples give it.")
    if profiles:
        named = ([f"{view}: {column} {shift:+.1f}" for view, column, shift in own["columns"]] for own in profiles)
        columns["Set apart by"] = [Cell("; ".join(texts)) for texts in named]
        notes.append("A column's number is its mean in the cluster, in deviations from its mean in all.")
    if "clusters" in run.summary and "minimum_count" in run.summary["protection"]:
        notes.append("The sites' minimum count moves each size by a few samples, and gives 0 for one that is below it.")
    lines = [(str(number), list(cells)) for number, cells in enumerate(zip(*columns.values(), strict=True))]
    return Table("Clusters", ["Cluster", *columns], lines, whose + " ".join(notes)) if lines else None


def _measures_table(title: str, tried: list[dict[str, Any]], whose: str) -> Table | None:
    """A row for each thing that was tried, named by its first entry."""
    if not tried:
        return None
    first, *others = names = list({name: None for measures in tried for name in measures})
    lines = [(str(measures[first]), [_cell(measures.get(name)) for name in others]) for measures in tried]
    header = [name.replace("_", " ").capitalize() for name in names]
    return Table(title, header, lines, f"{whose}None of these measures reads a label.")


def _cell(value: Any) -> Cell:
    if value is None or isinstance(value, bool):
        return Cell("yes" if value else "")
    if isinstance(value, int | float):
        return Cell(f"{value:.3f}" if isinstance(value, float) else str(value), {"": value})
    return Cell(str(value))
