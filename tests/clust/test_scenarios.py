from pathlib import Path

import numpy as np
import pytest

from fedclust.data.readers.dataset import MultiView, View
from fedclust.data.scenarios import Scenario, check_shares, own_sites
from fedcv import FedCVError


def dataset(count=1200, views=3, classes=10):
    made = [View(name, np.zeros((count, 1), np.float32), np.ones(count, bool)) for name in "abc"[:views]]
    return MultiView(made, [str(row) for row in range(count)], [str(row % classes) for row in range(count)])


def deal(data=None, seed=0, **options):
    data = data or dataset()
    shares = Scenario(**{"num_clients": 12, **options}).deal(data, np.random.default_rng(seed))
    check_shares(data, shares)
    assert sorted(np.concatenate([share.rows for share in shares])) == list(range(len(data)))
    return shares


def views_of(shares):
    return ["".join("abc"[view] for view in np.flatnonzero(share.present.any(0))) for share in shares]


@pytest.mark.parametrize(("fraction", "multi"), [(2 / 3, 8), (0.67, 8), (None, 6), (0.33, 4), (1, 12), (0.01, 1)])
def test_ratios(fraction, multi):
    shares = deal(multi_view_fraction=fraction)
    assert views_of(shares) == ["abc"] * multi + list("abc" * 4)[: 12 - multi]
    assert {len(share.rows) for share in shares} == {100}


@pytest.mark.parametrize("seed", range(5))
def test_the_non_iid_protocol(seed):
    counts = np.array(
        [np.bincount(s.rows % 10, minlength=10) for s in deal(None, seed, classes_per_client=5, dirichlet_alpha=0.5)]
    )
    assert ((counts > 0).sum(1) == 5).all() and counts[counts > 0].min() >= 10
    assert counts.max() > 3 * counts[counts > 0].min()


def test_every_class_has_a_holder_and_no_client_is_empty():
    for seed in range(20):
        assert all(len(set(share.rows % 10)) == 2 for share in deal(None, seed, num_clients=5, classes_per_client=2))
        deal(dataset(60), seed, dirichlet_alpha=0.01)


def test_sizes_and_subsets_of_views():
    shares = deal(num_clients=3, size_ratio=4, client_views=[["a", "b"], [1, 2]])
    assert sorted(len(share.rows) for share in shares) == pytest.approx([1200 / 7, 2400 / 7, 4800 / 7], abs=1)
    assert views_of(shares) == ["ab", "bc", "ab"]


def test_a_sample_goes_to_a_client_that_holds_one_of_its_views():
    data = dataset(views=2)
    data.views[0].present[:500] = False
    for share in deal(data):
        assert share.present.any(1).all() and not share.present[share.rows < 500, 0].any()


def test_the_users_own_sites():
    Path("sites.csv").write_text(
        "id;site;views\n" + "".join(f"{i};{'xy'[i % 2]};{('a+c', '')[i % 2]}\n" for i in range(6))
    )
    shares = own_sites(dataset(6), Path("sites.csv"))
    assert [(share.name, share.rows.tolist()) for share in shares] == [("x", [0, 2, 4]), ("y", [1, 3, 5])]
    assert views_of(shares) == ["ac", "abc"]
    for data, cause in ((dataset(7), "no site for sample 6"), (dataset(5), "line 7"), (dataset(6, 2), "no view c")):
        with pytest.raises(FedCVError, match=cause):
            own_sites(data, Path("sites.csv"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"multi_view_fraction": 0}, "links the views a and b"),
        ({"multi_view_fraction": 2}, "from 0 to 1"),
        ({"num_clients": 500}, "need 1500 samples"),
        ({"classes_per_client": 11}, "classes_per_client"),
        ({"client_views": [["a", "bb"]]}, "Did you mean b"),
        ({"size_ratio": 0.5}, "size_ratio"),
    ],
)
def test_impossible_scenarios(options, cause):
    with pytest.raises(FedCVError, match=cause):
        deal(**options)
