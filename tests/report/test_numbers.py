"""What a report works out, against hand-worked cases and SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats

from fedcv.data.details import count_pairs, heat_map, scatter
from fedcv.report.formats import as_csv, as_latex, as_markdown
from fedcv.report.results import Result
from fedcv.report.statistics import converged_at, mean_interval, resampled_interval
from fedcv.report.tables import differences_table, scores_table, traffic_table


def result(*curve, name="top1", sent=2e6):
    history = [{"round": number, name: value} for number, value in enumerate(curve, 1)]
    summary = {"metrics": {name: curve[-1]}, "bytes_per_client": sent, "bytes_by_kind": {"up/update": sent}}
    return Result(summary, history, {})


ROWS = {
    "pooled": {"a": result(0.9, sent=0), "b": result(0.9, sent=0)},
    "base": {"a": result(0.2, 0.5), "b": result(0.695, 0.7)},
    "new": {"b": result(0.8, sent=5e5), "a": result(0.7, sent=5e5)},
    "half done": {"a": result(0.4)},
}


def test_the_table_of_scores_by_hand():
    table = scores_table(ROWS, ["top1"], "base", ["pooled"], 0.01)
    assert as_markdown(table).splitlines()[4:8] == [
        "| pooled | 90.0 ± 0.0 | 1 ± 0 | 0.000 | 0.00 | 0 | 2 |",
        "| base | 60.0 ± 14.1 | 2 ± 1 | 2.000 | 1.00 | 0 | 2 |",
        "| new | 75.0 ± 7.1 | 1 ± 0 | 0.500 | 0.25 | 0 | 2 |",
        "| half done | 40.0 | 1 | 2.000 | 1.00 | 0 | 1 |",
    ]
    assert r"75.0\,$\pm$\,7.1" in as_latex(table) and "textbf" not in as_latex(table)
    assert as_csv(table).startswith("Method,Top-1,Top-1 std,") and "\nhalf done,40.0,," in as_csv(table)
    assert as_csv(traffic_table(ROWS)).splitlines()[1] == "up/update,0.0,2000.0,500.0,2000.0"


def test_the_best_is_marked_only_as_far_as_mean_intervals_allow():
    def places(name, repeats=3):
        values = {"steady gap": (0.19, 0.49, 0.795), "best": (0.2, 0.5, 0.8), "noisy gap": (0.3, 0.2, 0.7)}
        sign = -1 if name == "test_loss" else 1
        rows = {
            row: {i: result(sign * v, name=name) for i, v in enumerate(own[:repeats])} for row, own in values.items()
        }
        return [cells[0].place for _, cells in scores_table(rows, [name], None, [], 0.01).rows]

    assert places("top1") == places("test_loss") == [0, 1, 1] and places("top1", 1) == [0, 0, 0]


def test_runs_are_paired_by_repeat():
    lines = {name: [cell.text for cell in cells] for name, cells in differences_table(ROWS, "top1", "base").rows}
    assert lines["new"] == ["+15.0", "−48.5 to +78.5", "2"]  # 15 ± 12.706 · 5
    assert lines["half done"] == ["−10.0", "", "1"]


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_interval_is_scipys(seed):
    one, other = np.random.default_rng(seed).random((2, 3 + seed))
    assert mean_interval(one - other)[1:] == pytest.approx(tuple(stats.ttest_rel(one, other).confidence_interval()))


def test_the_bootstrap_draws_whole_units_and_counts_a_shared_unit_once():
    right = np.random.default_rng(0).integers(2, size=(2, 200))
    expected = stats.bootstrap([right[0] - right[1]], np.mean, method="percentile", random_state=0).confidence_interval
    pair = tuple({str(unit): [5 * hit, 5] for unit, hit in enumerate(hits)} for hits in right)  # five equal views
    assert resampled_interval([pair]) == pytest.approx((np.mean(right[0] - right[1]), *expected), abs=0.011)
    assert resampled_interval([pair] * 4) == pytest.approx(resampled_interval([pair]))
    assert resampled_interval([({"a": [1, 1]}, {"b": [1, 1]})]) is None


def test_convergence_is_judged_on_validation_data_if_there_is_any():
    run = result(0.1, 0.79, 0.8, 0.7)
    assert [converged_at(run, "top1", margin) for margin in (0, 0.01, 1)] == [3, 2, 1]
    run.history[3]["val/top1"] = 0.5
    assert converged_at(run, "top1", 0.01) == 4


def test_details_keep_counts_and_distances_and_stay_small():
    assert count_pairs(torch.tensor([0, 1, 1, -1]), torch.tensor([2, 0, 0, 1]), (2, 3)).tolist() == [
        [0, 0, 1],
        [2, 0, 0],
    ]
    large = heat_map(("a", ["x"] * 99), ("b", ["y"]), torch.ones(99, 1), "")
    assert len(large["rows"]) == len(large["values"]) == 64 and "99 by 1" in large["note"]
    units = torch.nn.functional.normalize(torch.randn(30, 5, generator=torch.Generator().manual_seed(0)), dim=1)
    kept = scatter(units, {"row": list(range(30))}, "")
    points, same = torch.tensor(kept["points"]), units[kept["colourings"]["row"]]
    torch.testing.assert_close(torch.pdist(points), torch.pdist(same), rtol=0, atol=3e-3)
