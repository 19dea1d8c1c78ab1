"""A report's figures. They are small, so that their text is legible on a phone, and in a column of a paper."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from fedcv.data.tables import natural_key
from fedcv.report.results import Result, Row
from fedcv.report.statistics import mean_curve
from fedcv.report.sweeps import Point, Sweep
from fedcv.report.tables import scale, title_of

_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#333333",
    "#8c564b",
    "#7f3fbf",
    "#8a8a00",
    "#B2182B",
    "#808080",
)
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "os^DvP*X<>h"
_STYLE = {
    "font.size": 10,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e4e4e4",
}
_WIDTH, _LEGEND_CHARACTERS, _LONGEST_NAME, _MOST_NAMES = 4.4, 52, 42, 24
_SLA, _CLOCK = "sla/weight/", "simulated_seconds"
_BARS = "The mean over runs. A bar is Student's 95% interval, which needs two runs or more."
_LOGARITHMIC_FROM = 30
"""The ratio of an option's greatest value to its least."""


@dataclass
class Figure:
    title: str
    note: str
    svg: str = ""
    pdf: bytes = b""


def convergence(rows: Mapping[str, Row], score: str) -> Figure | None:
    curves = {name: mean_curve([run.curve(score) for run in row.values()]) for name, row in rows.items()}
    repeated = any(len(row) > 1 for row in rows.values())
    banded = repeated and len(rows) <= 4
    figure = Figure("Convergence", f"The mean over runs{', ± one standard deviation' * banded}." * repeated)
    with _drawing(figure, list(rows), "Round", _axis(score), whole=True) as axes:
        for number, (rounds, mean, spread) in enumerate(curves.values()):
            mean, spread = mean * scale(score), spread * scale(score)
            axes.plot(rounds, mean, **_line(number, len(rounds)))
            if banded:
                axes.fill_between(
                    rounds, mean - spread, mean + spread, color=_line(number, 0)["color"], alpha=0.15, lw=0
                )
    return figure


def against_bytes(rows: Mapping[str, Row], score: str) -> Figure | None:
    sent = {name: mean_curve([run.curve("bytes_per_client") for run in row.values()]) for name, row in rows.items()}
    if not any(found[1].any() for found in sent.values()):
        return None
    level = not all(found[1].any() for found in sent.values())
    figure = Figure("Score against traffic", "A method that sends nothing is a level line at its last score." * level)
    with _drawing(figure, list(rows), "MB per client, so far", _axis(score)) as axes:
        for number, (name, row) in enumerate(rows.items()):
            rounds, mean, _ = mean_curve([run.curve(score) for run in row.values()])
            if sent[name][1].any() or not rounds:
                _plot_against(axes, row, score, "bytes_per_client", 1e6, number)
            else:
                axes.axhline(mean[-1] * scale(score), **_line(number, 0) | {"marker": ""})
        axes.set_xlim(left=0)
    return figure


def against_time(rows: Mapping[str, Row], score: str) -> Figure | None:
    if not (timed := [name for name, row in rows.items() if all(run.curve(_CLOCK) for run in row.values())]):
        return None
    figure = Figure("Score against simulated time", "Only methods that ran with a clock are shown.")
    with _drawing(figure, timed, "Simulated seconds", _axis(score)) as axes:
        for name in timed:
            _plot_against(axes, rows[name], score, _CLOCK, 1, list(rows).index(name))
        axes.set_xlim(left=0)
    return figure


def _plot_against(axes: Any, row: Row, score: str, column: str, unit: float, number: int) -> None:
    """At each round that was scored, the mean score against the mean of a column of metrics.csv."""
    rounds, mean, _ = mean_curve([run.curve(score) for run in row.values()])
    so_far = dict(zip(*mean_curve([run.curve(column) for run in row.values()])[:2], strict=True))
    axes.plot([so_far[at] / unit for at in rounds], mean * scale(score), **_line(number, len(rounds)))


def sweep_by_value(sweep: Sweep, score: str) -> Figure:
    places = sweep.numbers or {value: place for place, value in enumerate(sweep.values)}
    figure = Figure("Score by value", _BARS + " A method without the option is a level line." * bool(sweep.levels))
    with _drawing(figure, [*sweep.lines, *sweep.levels], _short(sweep.option), _axis(score)) as axes:
        for number, line in enumerate(sweep.lines.values()):
            _with_bars(axes, [places[value] for value in line], list(line.values()), number, score)
        for number, point in enumerate(sweep.levels.values(), len(sweep.lines)):
            axes.axhline(point.score * scale(score), **_line(number, 0) | {"marker": ""})
        if 0 < _LOGARITHMIC_FROM * min(places.values()) <= max(places.values()):
            axes.set_xscale("log")
        if not sweep.numbers:
            axes.set_xticks(list(places.values()), list(map(_short, places)))
    return figure


def sweep_by_bytes(sweep: Sweep, score: str) -> Figure:
    figure = Figure("Score by traffic", f"{_BARS} Beside each point is its value of {sweep.option}.")
    lines = [*sweep.lines.values(), *({"": point} for point in sweep.levels.values())]
    with _drawing(figure, [*sweep.lines, *sweep.levels], "MB per client", _axis(score)) as axes:
        for number, line in enumerate(lines):
            _with_bars(axes, [point.sent / 1e6 for point in line.values()], list(line.values()), number, score)
            for value, point in line.items():
                place = point.sent / 1e6, point.score * scale(score)
                axes.annotate(_short(value), place, (4, 5), textcoords="offset points")
        axes.set_xlim(left=0)
    return figure


def _with_bars(axes: Any, places: list[float], points: list[Point], number: int, score: str) -> None:
    style = _line(number, 0)
    axes.plot(places, [point.score * scale(score) for point in points], **style)
    for place, point in zip(places, points, strict=True):
        if point.interval:
            axes.vlines(place, *(end * scale(score) for end in point.interval[1:]), color=style["color"], alpha=0.5)


def synchronisation(rows: Mapping[str, Row]) -> Figure | None:
    blocks = {
        name: [key for key in next(iter(row.values())).history[-1] if key.startswith(_SLA)]
        for name, row in rows.items()
    }
    if not (blocks := {name: keys for name, keys in blocks.items() if keys}):
        return None
    note = "The share of rounds in which SLA averaged a block in full. Blocks are in the model's order."
    figure = Figure("Synchronisation frequency", note)
    with _drawing(figure, list(blocks), "Block", "Rounds selected, %", whole=True) as axes:
        for name, keys in blocks.items():
            runs = rows[name].values()
            shares = [100 * fmean(weight == 1 for run in runs for weight in run.curve(key).values()) for key in keys]
            axes.plot(range(1, len(keys) + 1), shares, **_line(list(rows).index(name), 0))
        axes.set_ylim(-4, 104)
    return figure


def cumulative_match(rows: Mapping[str, Row]) -> Figure | None:
    found = {name: [run.details["cmc"] for run in row.values() if run.details.get("cmc")] for name, row in rows.items()}
    if not (found := {name: runs for name, runs in found.items() if runs}):
        return None
    rankings = list(next(iter(found.values()))[0])
    if len(rows) == 1:
        lines = {
            f"{ranking} queries": (number, runs, ranking)
            for runs in found.values()
            for number, ranking in enumerate(rankings)
        }
    else:
        lines = {name: (list(rows).index(name), runs, rankings[0]) for name, runs in found.items()}
    whose = f" Queries are from {rankings[0]} cameras." * (len(rows) > 1)
    figure = Figure("CMC", f"The share of queries that have a match by each rank.{whose}")
    with _drawing(figure, list(lines), "Rank", "Queries matched, %", whole=True) as axes:
        for number, runs, ranking in lines.values():
            ranks, mean, _ = mean_curve([dict(enumerate(run[ranking], 1)) for run in runs if ranking in run])
            axes.plot(ranks, 100 * mean, **_line(number, len(ranks)))
    return figure


def count_evidence(run: Result, whose: str) -> Figure | None:
    found = run.summary.get("clustering", {})
    if "count_evidence" not in found:
        return None
    note = found.get("count_rule", "The silhouette, times what one view's cluster says about the others' in nats.")
    figure = Figure("Evidence for the number of clusters", f"{whose}{note} The run chose {found['count']}.")
    with _drawing(figure, ["Evidence"], "Clusters", "Evidence", whole=True) as axes:
        axes.plot(*zip(*found["count_evidence"], strict=True), **_line(0, 0))
        axes.axvline(found["count"], color=_COLOURS[1], linestyle=":")
    return figure


def embeddings(recorded: dict[str, Any]) -> list[Figure]:
    """One map of the points, under each of their colourings."""
    from sklearn.manifold import TSNE

    points = np.array(recorded["points"])
    points = points[:, points.std(0) > 0]  # a narrow embedding has fewer components than were recorded
    if len(points) < 5 or points.shape[1] < 3:
        method, points = "Principal components", np.pad(points, ((0, 0), (2, 0)))[:, :-3:-1]
    else:
        perplexity = min(30, len(points) / 4)
        method, points = "t-SNE", TSNE(perplexity=perplexity, max_iter=400, random_state=0).fit_transform(points)
    figures = []
    for kind, groups in recorded["colourings"].items():
        names = sorted(set(groups), key=natural_key)
        figures.append(Figure(f"Embeddings by {kind}", f"{recorded['note']} {method} of {len(points)} of them."))
        with _drawing(figures[-1], names, "", "") as axes:
            for number, name in enumerate(names):
                style = _line(number, 0) | {"linestyle": "", "alpha": 0.8, "markersize": 5, "markeredgewidth": 0}
                axes.plot(*points[[group == name for group in groups]].T, **style)
            axes.set_axis_off()
    return figures


def _axis(score: str) -> str:
    return title_of(score) + ", %" * (scale(score) > 1)


def _line(number: int, points: int) -> dict[str, Any]:
    """Colour, dashes and marker all differ, so that lines can be told apart in grey too."""
    return {
        "color": _COLOURS[number % len(_COLOURS)],
        "linestyle": _DASHES[number % len(_DASHES)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "markersize": 4,
        "markevery": slice(max(points - 1, 0) % (step := max(1, points // 6)), None, step),
        "linewidth": 1.4,
    }


@contextmanager
def _drawing(figure: Figure, names: Sequence[str], across: str, up: str, whole: bool = False) -> Iterator[Any]:
    """Yield axes on which to draw one line for each name. Afterwards the figure has its SVG and its PDF."""
    import matplotlib
    from matplotlib.figure import Figure as Canvas
    from matplotlib.ticker import MaxNLocator

    # Figures share a page, so their ids must differ.
    style: Any = {**_STYLE, "svg.hashsalt": repr((figure.title, names, up))}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        canvas = Canvas((_WIDTH, 3.0))
        axes = canvas.add_axes((0.14, 0.15, 0.84, 0.82) if across else (0, 0.02, 1, 0.98))
        axes.set(xlabel=across, ylabel=_short(up))
        axes.grid()
        if whole:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        yield axes
        if len(names) > _MOST_NAMES:
            figure.note += f" There are {len(names)} groups, which is too many for a legend."
        elif len(names) > 1:
            labels = list(map(_short, names))
            columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 7))
            place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "columnspacing": 1, "handletextpad": 0.4}
            canvas.legend(axes.get_lines(), labels, ncols=columns, frameon=False, **place)
        unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        box = canvas.get_tightbbox().padded(0.1)
        canvas.savefig(text := io.StringIO(), format="svg", bbox_inches=box, metadata=unsigned)
        canvas.savefig(pdf := io.BytesIO(), format="pdf", bbox_inches=box, metadata={"CreationDate": None})
    figure.svg, figure.pdf = text.getvalue()[text.getvalue().index("<svg") :], pdf.getvalue()


def _short(name: str) -> str:
    name = re.sub(r"[\x00-\x1f]+", " ", name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
