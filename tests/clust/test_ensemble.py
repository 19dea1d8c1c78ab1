"""The default recipe's candidates, on synthetic tables where k-means is right and plain CCA is not."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.cluster import KMeans
from sklearn.linear_model import Ridge
from sklearn.metrics import adjusted_rand_score

from callbacks import CCAEnsemble
from callbacks.cca.regression import Centroids, Midway
from callbacks.cca.starts import group, merge
from tests.clust.test_cca import model, save, solve


def groups(samples, shares, widths=(6, 5), gaps=(2.5, 2.5), seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(shares), samples, p=np.divide(shares, sum(shares)))
    centres = [gap * rng.normal(size=(len(shares), width)) for gap, width in zip(gaps, widths, strict=True)]
    return labels, *(own[labels] + rng.normal(size=(samples, own.shape[1])) for own in centres)


def run(path, *count, random_features=0, repeats=0, **options):
    options = {"num_clients": 2, "multi_view_fraction": 1} | options
    found = solve(path, model(*count, random_features=random_features), CCAEnsemble(2, repeats), **options)
    found.findings, found.ari = found.summary["clustering"], found.summary["metrics"].get("ari")
    return found


def fitted(kind, labels, code):
    """A view's regression, from the sums of a code whose columns are centred and uncorrelated."""
    found = {"variances/linear/0": code.var(0, correction=0), "count/0": len(code), "penalty/0": 1.0}
    members = torch.eye(3)[labels]
    (weights,), (terms,) = kind(found, "linear", 1).fit({"sums/0": members.T @ code, "counts/0": members.sum(0)})
    return weights, terms


def test_the_regressions_are_scikit_learns_and_their_borders_lie_between_the_clusters():
    labels, values, _ = groups(600, (90, 7, 3))
    left, lengths, _ = np.linalg.svd(values - values.mean(0), full_matrices=False)
    code = torch.tensor(left * lengths).float()
    weights, (shares, scales, thresholds) = fitted(Midway, labels, code)
    ridge = Ridge(float(code.var(0, correction=0).sum())).fit(code, np.eye(3)[labels])
    np.testing.assert_allclose(weights / scales, ridge.coef_.T, atol=1e-5)
    np.testing.assert_allclose(shares, np.bincount(labels) / 600, atol=1e-6)
    right = [((code @ weights - taken).argmax(1).numpy() == labels).mean() for taken in (thresholds, 0)]
    assert right[0] > 0.99 and right[1] < 0.8
    weights, (*_, thresholds) = fitted(Centroids, labels, code)
    nearest = torch.cdist(code, torch.stack([code[labels == label].mean(0) for label in range(3)])).argmin(1)
    assert torch.equal((code @ weights - thresholds).argmax(1), nearest)


def test_merging_joins_the_halves_of_a_large_cluster_and_leaves_a_small_one():
    table = torch.tensor([[250, 0, 240, 1], [0, 6, 0, 0], [245, 0, 255, 0], [1, 0, 2, 300]])
    assert merge(table, 3).tolist() == [0, 1, 0, 2]


def test_linkage_is_scipys_on_the_samples_that_the_anchors_stand_for():
    rng = np.random.default_rng(0)
    points, sizes = rng.normal(size=(30, 4)), rng.integers(1, 9, 30)
    tree = linkage(points.repeat(sizes, 0), "average", "cosine")
    for count in (2, 5, 12):
        found = group(torch.tensor(points), torch.tensor(sizes), count, "linkage")
        assert adjusted_rand_score(fcluster(tree, count, "maxclust"), found.numpy().repeat(sizes)) == 1


def test_the_graph_of_anchors_follows_two_arcs_that_k_means_cuts_across():
    turns = torch.linspace(0, 3, 40)
    arcs = torch.cat([torch.stack([turns.cos(), turns.sin(), 0 * turns + height], 1) for height in (-0.3, 0.3)])
    scores = [
        adjusted_rand_score(np.arange(80) // 40, group(arcs, torch.ones(80), 2, way)) for way in ("graph", "angles")
    ]
    assert scores[0] == 1 and scores[1] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("shares", "count"), [((97, 3), 2), ((80, 12, 5, 3), "auto")])
def test_small_clusters_are_found_and_counted(shares, count):
    labels, a, b = groups(700, shares, seed=1)
    found = run(save(labels, a=a, b=b), count, repeats=1, num_clients=3, multi_view_fraction=0.67)
    assert found.ari > 0.95 and found.findings["count"] == len(shares) and min(found.findings["stability"]) > 0.9
    assert "warning" not in found.remarks and sum(one["chosen"] for one in found.findings["candidates"]) == 1
    if count == "auto":
        assert [row["count"] for row in found.findings["count_table"]][:11] == list(range(2, 13))


@pytest.mark.slow
def test_the_margin_is_1_for_clusters_that_are_equally_far_apart_and_falls_if_one_is_halved():
    labels = np.arange(240) % 3
    a, b = np.eye(3)[labels] + 0.03 * np.random.default_rng(0).normal(size=(2, 240, 3))
    right, halved = (run(save(labels, a=a, b=b), count).findings["candidates"][0]["margin"] for count in (3, 4))
    assert 0.9 < right <= 1 and halved < 0.8


@pytest.mark.slow
def test_columns_that_are_in_two_tables_count_once():
    labels, *views = groups(300, (1, 1, 1), seed=3)
    a, b = (pd.DataFrame(view).add_prefix("x").rename_axis("id") for view in views)
    rng = np.random.default_rng(0)
    a["sex"] = b["sex"] = rng.choice(["f", "m"], 300)
    b.loc[:5, "sex"] = "f"
    a["age"] = rng.uniform(20, 80, 300).round()
    b["born"], a["weight"] = 2020 - a["age"], rng.normal(70, 10, 300)
    b["weight"] = a["weight"] + rng.normal(0, 3, 300)
    Path("tables").mkdir()
    for name, table in {"a": a, "b": b, "labels": a.assign(label=labels)["label"]}.items():
        table.to_csv(f"tables/{name}.csv")
    found = run("tables", random_features=64)
    copies = {(first, second) for _, first, _, second in found.findings["copies"]}
    assert copies == {("sex=f", "sex=f"), ("sex=m", "sex=m"), ("age", "born"), ("weight", "weight")}
    assert found.acc > 0.98 and "born of b repeats age of a" in found.remarks["copies"]
    assert found.model.view_map(1).basis.any(1).tolist() == [True] * 5 + [False] * 4


@pytest.mark.slow
def test_beside_a_view_of_noise_it_is_as_good_as_k_means_on_the_other():
    labels, a, b = groups(400, (4, 3, 2, 1), (8, 30), (1.2, 0))
    found = run(save(labels, a=a, b=b), random_features=64)
    assert found.ari > adjusted_rand_score(labels, KMeans(4, n_init=10, random_state=0).fit_predict(a)) - 0.03
    assert "share no structure" in found.remarks["warning"] and not found.findings["chance"]


@pytest.mark.slow
def test_views_that_each_know_half_of_the_answer_are_joined():
    rng, labels = np.random.default_rng(0), np.arange(300) % 4
    a, b = (3 * bit[:, None] + rng.normal(size=(300, 4)) - 9 for bit in (labels % 2, labels // 2))
    found = run(save(labels, a=a, b=b))
    assert found.acc > 0.98 and "k-means on joined views" in found.remarks["recipe"]


@pytest.mark.slow
def test_one_cloud_that_both_views_see_is_called_chance(caplog):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(1000, 1))
    found = run(save(a=hidden + rng.normal(size=(1000, 2)), b=hidden + rng.normal(size=(1000, 2))), 2)
    assert found.findings["chance"] and "little better than chance" in caplog.text
    halves = -math.log(1 - 2 / math.pi) / 2 - math.log(2)  # of one Gaussian, without the floor
    assert halves - 0.15 < found.findings["separation"] < halves + 0.03
