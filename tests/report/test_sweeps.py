"""The score against an option that a grid varies."""

import re
from dataclasses import replace

import pytest
import yaml

from fedcv.report import build, figures
from fedcv.report.formats import as_markdown
from fedcv.report.results import Results
from fedcv.report.sweeps import sweep_of, swept_rows
from fedcv.study.design import design_study
from tests.report.test_numbers import result


def study(text):
    """A run scores its value of mu, or 0.5, plus a tenth for each seed. It sends a megabyte for each tenth of that."""
    results = Results(design_study("mine", yaml.safe_load(text), [], None))
    for case in results.design.cases:
        value = mu if type(mu := case.settings.get("mu")) is float else 0.5
        run = result(value + 0.1 * int(case.repeat[-1]), sent=value * 1e7)
        run.summary["remarks"] = {}
        results.rows.setdefault(case.row, {})[case.repeat] = run
    return results


def sweeps(results):
    return {option: sweep_of(option, cases, results, "top1") for option, cases in swept_rows(results).items()}


@pytest.mark.slow
def test_a_sweep_has_the_score_with_its_interval_by_value_and_by_bytes(monkeypatch):
    drawn, draw = [], figures._with_bars
    monkeypatch.setattr(figures, "_with_bars", lambda axes, *rest: (draw(axes, *rest), drawn.append(axes)))
    (part,) = build._sweeps(study("methods: {fedavg: , fedprox: {grid: {mu: [0.4, 0.2]}}}\nseeds: [0, 1, 2]"), [])
    # The deviation is 10 and t is 4.303, so the interval reaches 43.03 / √3 = 24.8 to each side.
    assert as_markdown(part.overview[0]).splitlines()[4:7] == [
        "| fedprox | 0.2 | 30.0 | 5.2 to 54.8 | 2.000 | 3 |",
        "| fedprox | 0.4 | 50.0 | 25.2 to 74.8 | 4.000 | 3 |",
        "| fedavg |  | 60.0 | 35.2 to 84.8 | 5.000 | 3 |",
    ]
    for axes, first, second in ((drawn[0], 0.2, 0.4), (drawn[1], 2, 4)):
        assert axes.get_lines()[0].get_xydata().ravel() == pytest.approx([first, 30, second, 50])
        assert axes.collections[0].get_segments()[0].ravel() == pytest.approx([first, 5.16, first, 54.84], abs=0.01)
    assert all("fedavg" in figure.svg and figure.pdf for figure in part.overview[1:])


def test_each_method_and_each_cell_of_the_other_axes_is_a_line():
    found = sweeps(study("methods: [a, b]\ngrid: {mu: [0.1, 0.2], data: {x: , y: --lr 1}}"))
    assert list(found) == ["mu"] and list(found["mu"].lines) == ["a, x", "b, x", "a, y", "b, y"]
    assert found["mu"].lines["b, y"]["0.2"].score == 0.2 and found["mu"].lines["b, y"]["0.2"].interval is None


def test_a_row_with_a_failed_run_is_no_point_and_a_tuned_option_is_no_sweep():
    results = study("grid: {mu: [0.1, 0.2, 0.3]}\nseeds: [0, 1]")
    results.statuses["mu=0.2"] = {"seed 0": "finished", "seed 1": "diverged"}
    assert list(sweeps(results)["mu"].lines["mine"]) == ["0.1", "0.3"]
    del results.rows["mu=0.3"]
    assert sweeps(results) == {"mu": None}
    results.design = replace(results.design, chosen={case.row: case.settings for case in results.design.cases})
    assert not sweeps(results)


def test_values_that_are_no_numbers_keep_their_order_and_stay_text():
    figure = figures.sweep_by_value(sweeps(study("grid: {mu: [20MB, null, <b>$x$]}"))["mu"], "top1")
    assert re.findall(r">([^<]+)</text>", figure.svg)[:3] == ["20MB", "null", "&lt;b&gt;$x$"]


def test_only_runs_with_a_clock_are_drawn_against_time(monkeypatch):
    drawn, draw = [], figures._plot_against
    monkeypatch.setattr(figures, "_plot_against", lambda axes, *rest: (draw(axes, *rest), drawn.append(axes)))
    timed, plain = {"a": result(0.2, 0.4), "b": result(0.4, 0.8)}, {"a": result(0.5)}
    for run, speed in zip(timed.values(), (1, 3), strict=True):
        for row in run.history:
            row["simulated_seconds"] = speed * row["round"]
    assert figures.against_time({"plain": plain}, "top1") is None
    figures.against_time({"plain": plain, "timed": timed}, "top1")
    assert [line.get_xydata().ravel().tolist() for line in drawn[0].get_lines()] == [pytest.approx([2, 30, 4, 60])]
