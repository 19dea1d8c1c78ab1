"""Columns in different units, for the methods that keep their relative sizes, and under differential privacy."""

import numpy as np
import pytest
import torch

import fedcv
from callbacks import CCAClustering, SampleDP
from fedclust import CCAClient, MultiViewDataModule
from fedclust.models.units import common_unit, unit_sizes
from fedcv import Phase
from tests.cli.test_command import summary
from tests.clust.test_comparison import cluster
from tests.privacy.test_dp import seeded_noise  # noqa: F401


def write(count):
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    a, b = (5 + 3 * np.eye(3, 4)[labels] + 0.4 * rng.normal(size=(count, 4)) for _ in "ab")
    np.savez("data.npz", a=np.c_[a, 1e9 * rng.random(count)], b=b, y=labels)


def test_a_matrix_keeps_its_sizes_but_for_a_huge_one_and_a_table_is_standardised():
    deviation = torch.tensor([0, 0.1, 2, 2, 8, 1000])
    assert unit_sizes(deviation, named=False).tolist() == [1, 1, 1, 1, 1, 500]
    assert unit_sizes(deviation, named=True).tolist() == [1, *deviation[1:].tolist()]
    assert unit_sizes(deviation[2:4], named=True).tolist() == [1, 1] == unit_sizes(torch.zeros(2), False).tolist()
    origins, sizes = common_unit(torch.tensor([[1, 100, torch.nan], [5, 300, torch.nan]]), named=True)
    assert origins.tolist() == [3, 200, 0] and sizes.tolist() == [2, 100, 1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kmeans", "hcp_imsc"])
def test_a_column_of_huge_values_does_not_decide_the_clusters(method):
    write(90)
    assert cluster(method, "data.npz", "run", "--report false") == 0 and summary("run")["metrics"]["acc"] > 0.95


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_noise")
def test_nor_does_it_in_a_private_run_on_matrices():
    write(1200)
    options = {"callbacks": [CCAClustering(), SampleDP(8.0)], "phases": [Phase(train=False)], "accelerator": "cpu"}
    found = fedcv.Trainer(**options).fit(CCAClient(random_features=0), MultiViewDataModule("data.npz", num_clients=2))
    assert found["metrics"]["acc"] > 0.95
    assert found["remarks"]["scaling"] == "a: columns, standardised from noisy sums; b: roots, and rows of length 1"
