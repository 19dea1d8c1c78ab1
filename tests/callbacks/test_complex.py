"""A complex weight trains as the pair of its parts would."""

import pytest
import torch
from torch import nn

import callbacks
from tests.helpers import Quadratic, Quadratics, fit

DATA = [[1, -2, 3, 0.5], [4, 1, -1, 2], [-3, 2, 5, 1]]


class Complex(Quadratic):
    def __init__(self, dtype=torch.complex64):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2, dtype=dtype))

    def training_step(self, batch, batch_idx):
        curvature, target = batch
        return (curvature * (torch.view_as_real(self.w).flatten() - target) ** 2).sum(1).mean() / 2


@pytest.mark.parametrize(
    "name",
    [
        *("Scaffold", "FedAvgM", "FedAdam", "FedYogi", "FedAdagrad", "Quantize", "Median", "TrimmedMean", "Krum"),
        *("FedDyn", "FedNova", "FedProx", "FedSAM"),
    ],
)
def test_complex_weights_end_where_their_parts_do(name):
    real, paired = (
        fit(model, Quadratics(DATA), callbacks=[getattr(callbacks, name)()], rounds=3, local_epochs=2, wire="fp32")
        for model in (Quadratic([0] * 4), Complex())
    )
    torch.testing.assert_close(torch.view_as_real(paired.model.w).flatten(), real.model.w)
    assert paired.summary["bytes_per_client"] == real.summary["bytes_per_client"]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_weights_are_stored_and_resumed(dtype):
    def train(rounds, *start, **options):
        return fit(Complex(dtype), Quadratics(DATA), *start, callbacks=[callbacks.Scaffold()], rounds=rounds, **options)

    train(1, run_dir="run")
    assert torch.equal(train(2, "last", run_dir="run").model.w, train(2).model.w)
