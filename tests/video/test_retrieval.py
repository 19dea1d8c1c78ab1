import numpy as np
import pytest
import scipy.io
import torch
from sklearn.metrics import average_precision_score

from fedcv import FedCVError, losses
from fedcv.video import retrieval
from fedcv.video.retrieval import CumulativeMatch, MeanAveragePrecision, ReIDScores


def score(metric, *ranking, query=(7, 0)):
    """One query against a gallery of (identity, camera), nearest first."""
    angles = torch.arange(len(ranking) + 1) / 10
    identities, cameras = torch.tensor([query, *ranking]).T
    asked = torch.arange(len(angles)) == 0
    metric.update(torch.stack([angles.cos(), angles.sin()], 1), identities, cameras, asked, ~asked)
    return metric.compute()


HIT, MISS = (7, 1), (3, 1)


@pytest.mark.parametrize(
    ("ranking", "plain", "trapezoid"),
    [
        ([HIT], 1, 1),
        ([MISS, HIT], 0.5, 0.25),
        ([HIT, MISS, HIT], (1 + 2 / 3) / 2, (1 + (2 / 3 + 1 / 2) / 2) / 2),
        ([(-1, 1), (7, 0), (0, 1), HIT], 0.5, 0.25),  # junk and its own camera are skipped; a distractor is not
        ([(3, 0), HIT], 0.5, 0.25),  # someone else on its own camera counts
    ],
)
def test_both_definitions_of_ap_by_hand(ranking, plain, trapezoid):
    assert float(score(MeanAveragePrecision("plain"), *ranking)) == pytest.approx(plain)
    assert float(score(MeanAveragePrecision("trapezoid"), *ranking)) == pytest.approx(trapezoid)


def test_cmc_on_a_gallery_smaller_than_the_rank():
    assert [float(score(CumulativeMatch(k), MISS, HIT)) for k in (1, 2, 20)] == [0, 1, 1]


def test_queries_without_a_match_are_counted_and_none_left_is_an_error():
    metric = ReIDScores()
    metric.update(torch.ones(1, 2), *torch.tensor([[9], [0], [1], [0]]))
    found = score(metric, MISS, HIT)
    assert (found["queries"], found["skipped"], found["mAP"]) == (1, 1, 0.5)
    for ranking in ([MISS, (7, 0)], []):
        with pytest.raises(FedCVError, match="No query can be scored"):
            score(ReIDScores(), *ranking)


@pytest.mark.parametrize("seed", range(3))
def test_plain_ap_matches_scikit_learn_in_any_chunks(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    identities, cameras, asked = rng.integers(-1, 20, 150), rng.integers(3, size=150), rng.random(150) < 0.3
    embeddings = rng.normal(size=(150, 8)) + rng.normal(size=(21, 8))[identities]
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    expected = []
    for row in np.flatnonzero(asked):
        same = identities == identities[row]
        counted = (identities >= 0) & ~(same & (cameras == cameras[row]))
        if same[counted].any():
            expected.append(average_precision_score(same[counted], embeddings[counted] @ embeddings[row]))
    monkeypatch.setattr(retrieval, "_CELLS_AT_ONCE", 150 * 7**seed)
    metric = MeanAveragePrecision()
    metric.update(*map(torch.tensor, (embeddings, identities, cameras, asked, np.ones(150))))
    assert float(metric.compute()) == pytest.approx(np.mean(expected))


@pytest.mark.parametrize(("official", "gallery", "queries"), [(True, 12180, 1980), (False, 9330, 1840)])
def test_the_real_mars_metadata(real, official, gallery, queries):
    tracks = torch.tensor(scipy.io.loadmat(real("mars_info/tracks_test_info.mat"))["track_test_info"].astype(int))
    asked = torch.zeros(len(tracks), dtype=torch.bool)
    asked[scipy.io.loadmat(real("mars_info/query_IDX.mat"))["query_IDX"].ravel().astype(int) - 1] = True
    searched = torch.ones_like(asked) if official else ~asked & (tracks[:, 2] >= 0)
    metric = ReIDScores()
    metric.update(torch.randn(len(tracks), 4), tracks[:, 2], tracks[:, 3], asked, searched)
    assert (searched.sum(), metric.compute()["queries"]) == (gallery, queries)


def test_triplet_and_compactness_by_hand():
    points, labels = torch.tensor([[1.0, 0], [0, 1], [1, 0], [-1, 0]]), torch.tensor([0, 0, 1, 1])
    # Each anchor's (nearest other − farthest same) cosine: 1 − 0, 0 − 0, 1 + 1, and 0 + 1.
    assert float(losses.triplet(points, labels, 0.5)) == pytest.approx((1.5 + 0.5 + 2.5 + 1.5) / 4)
    assert float(losses.triplet(points[:2], labels[:2], 0.5)) == 0
    assert float(losses.compactness(points, labels)) == pytest.approx((4 * 0.25 + 2 * 1) / 8)
