"""The comparison methods' losses and updates, against hand-worked cases and closed forms."""

from math import e, exp, log
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from callbacks import FCUIF, HFMVC, FedDMVC
from fedclust.comparison import dsimvc, energy_dimc, hcp_imsc, parts, proimp

EYE = torch.eye(2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


def same(found, expected):
    assert_close(found, torch.as_tensor(expected, dtype=found.dtype), atol=2e-4, rtol=1e-4)


def test_the_shared_losses():
    same(parts.nce(EYE, EYE, 0.5), log(e**2 + 2) - 2)
    same(parts.nce(EYE, EYE, 2.0, ceiling=0.75), log(exp(0.25) + 2) - 0.25)  # a cosine of 1 counts as 0.5
    same(parts.imbalance(tensor([[1.0, 0], [0.5, 0.5]])), log(2) + 0.75 * log(0.75) + 0.25 * log(0.25))
    same(parts.student(tensor([[0.0]]), tensor([[1.0], [2.0]])), [[5 / 7, 2 / 7]])
    same(parts.sharpen(tensor([[0.8, 0.2], [0.4, 0.6]])), [[32 / 35, 3 / 35], [8 / 35, 27 / 35]])
    same(parts.matching(torch.eye(3), torch.eye(3)[:, [1, 2, 0]]), [2, 0, 1])
    same(parts.euclidean_kmeans(tensor([[0.0], [2], [10], [14]]), 2, 3).sort(0).values, [[1], [12]])


def test_feddmvc_aligns_imputes_and_gives_targets():
    labels, present = torch.arange(12) % 2, torch.ones(12, 2, dtype=torch.bool)
    present[0, 0] = present[1, 1] = False
    codes = torch.stack([EYE[labels], -EYE[labels]], 1) * present[..., None]
    votes = torch.stack([EYE[labels], EYE[1 - labels]], 1) * present[..., None]
    same(votes := FedDMVC.aligned(votes, present), EYE[labels][:, None] * present[..., None])
    assert_close(FedDMVC(3).filled(codes, votes, present)[:2], torch.stack([EYE, -EYE], 1), atol=0.02, rtol=0)
    # The other centre is at a squared distance of 4, so q is 5/6, and sharpened 25/26.
    assert_close(FedDMVC(3).targets(codes, votes, present), (1 + 24 * EYE[labels]) / 26, atol=0.01, rtol=0)
    switched = FCUIF(3)
    switched.started = False
    same(switched.targets(codes, votes, present), (1 + 24 * EYE[labels]) / 26 * present.all(1)[:, None])
    switched.started = True
    assert switched.targets(codes, votes, present)[:2].argmax(1).tolist() == [0, 1]
    same(tensor(FCUIF.separation(tensor([[0.0], [2], [9], [11]]), EYE[[0, 0, 1, 1]])), (9 / 10 + 7 / 8) / 2)


def test_feddmvcs_loss_counts_only_samples_with_targets():
    received = {"sample_targets": {"targets": tensor([[0.0, 0], [0.5, 0.5]])}}
    client = SimpleNamespace(received=received, outputs={"assignments": tensor([[0.25, 0.75], [0.9, 0.1]])})
    same(FedDMVC().loss_terms(client, SimpleNamespace(rows=tensor([1, 0])))["clustering"], log(4 / 3) / 4)


@pytest.mark.parametrize(("weight", "expected"), [(0.2, log(1 + e**2)), (-0.2, log(1 + e**-2))])
def test_hfmvc(weight, expected):
    # The inertia is 200, and the mean of the distances between centres is 100 / 2.
    assert HFMVC.heterogeneity(tensor([[10.0], [90]]), tensor([[0.0], [100]])) == pytest.approx(4)
    partners = {"codes": EYE.flip(0)[:, None], "complete": tensor([True, True])}
    client = SimpleNamespace(
        received={"partners_codes": partners, "pull": {"weight": tensor(weight)}},
        outputs={"codes": EYE},
        scratch={"global": EYE.flip(0)},
        read_state=lambda _: {"codes": EYE},
    )
    terms = HFMVC().loss_terms(client, SimpleNamespace(rows=torch.arange(2)))
    same(terms["model_contrast"], 0.2 * expected)
    same(terms["feature_contrast"], 2 * log(e**2 + 2) - 2)


def test_dsimvc():
    same(dsimvc.feature_terms(EYE, tensor([[1.0, 2], [3, 4]])), [-2 + 9, -8 + 4])
    same(dsimvc.cluster_loss(EYE, EYE), log(1 + e) - 1)
    outputs = torch.stack([EYE, tensor([[1.0, 2], [3, 4]])]), torch.stack([EYE, EYE])
    same(dsimvc.pair_losses(outputs, tensor([0.3, 0.1])), (0.75 * 7 - 0.25 * 4) / 2 + log(1 + e) - 1)
    # With J = ω θ², θ' = 2 − 0.1 · 2 ω θ = 0.8, and dθ'²/dω = 1.6 · (−0.4).
    theta, omega = tensor(2.0, requires_grad=True), tensor(3.0, requires_grad=True)
    same(
        *dsimvc.lookahead_gradients(omega * theta**2, {"θ": theta}, lambda ahead: ahead["θ"] ** 2, [omega], 0.1), -0.64
    )
    views, present = [torch.ones(5, 1), tensor([[0.0], [1], [2], [6], [50]])], torch.ones(5, 2, dtype=torch.bool)
    present[0, 1] = False
    features = tensor([[1.0], [3], [4], [5], [2]]).expand(2, 5, 1)
    same(dsimvc.impute(views, present, features, tensor([0, 4]))[1], [[3], [50]])


def test_proimp():
    same(proimp.attention_loss(torch.full((3, 2), 0.5)), 0.02 * log(2))
    layer = proimp.DualAttention(2, 2).requires_grad_(False)
    layer.prototypes.copy_(3 * EYE)
    for linear in (layer.queries, layer.keys, layer.sample_values, layer.prototype_values):
        linear.weight.copy_(EYE)
        linear.bias.zero_()
    found, near = layer(tensor([[5.0, 1]])), 1 / (1 + exp(-4 / 2**0.5))  # normed, they are ±(1, −1)
    same(found.attention, [[near, 1 - near]])
    same(layer.described(found), EYE + tensor([1, -1]) / 2**0.5)


def test_energy_dimc():
    def energy(points):
        return 2 * points[..., 0]

    # The logits are [[1, −0.2], [−0.2, 1]], and the mean energies are equal.
    same(energy_dimc.energy_contrast(EYE, EYE, energy, 1.0, 0.1), log(1 + exp(-1.2)))
    same(energy_dimc.energy_contrast(EYE, 0 * EYE, energy, 1.0, 0.1), log(2) / e)
    present, energies = tensor([[True, True], [True, False]]), tensor([[1.0, 4], [3, 6]])
    same(energy_dimc.energy_alignment(energies, present, present | True), (4 - 6) ** 2 + 0.36 + (2 - 5) ** 2)
    same(energy_dimc.langevin(tensor([[0.0, 1]]), energy, 1, 0.375, 0.0), [[-0.6, 0.8]])
    same(energy_dimc.nearest_donors(tensor([[1.0, 9, 2]]), torch.ones(1, 3, dtype=torch.bool)), [2, 2, 0])


@pytest.mark.parametrize("width", [2, 6])
def test_hcp_imscs_affinities_and_missing_rows_are_the_closed_forms(width):
    values, target = torch.randn(7, width), torch.rand(7, 7)
    gram = (values @ values.T).numpy()
    plain = np.linalg.inv(gram + 1.5 * np.eye(7)) @ (gram + target.numpy()) * (1 - np.eye(7))
    same(affinity := hcp_imsc.self_expression(values, target, 1.5), ((plain + plain.T) / 2).clip(0))
    smooth, present = hcp_imsc.laplacian(values, 3, True), torch.arange(7) > 1
    whole = (affinity - torch.eye(7)) @ (affinity - torch.eye(7)).T + smooth
    best = -values[2:].T @ whole[2:, :2] @ whole[:2, :2].inverse()
    same(hcp_imsc.fill_missing(values, present, affinity, smooth), torch.cat([parts.unit(best.T), values[2:]]))


def test_hcp_imscs_graphs():
    points = tensor([[0.0], [1], [3], [7]])
    # The squared distances from the first are 1, 9 and 49, so it gives 48/88 to the second, and gets 35/67.
    same(hcp_imsc.laplacian(points, 2, False)[0, 1], -(48 / 88 + 35 / 67) / 2)
    edges = tensor([[1.0, 1, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]]).T
    scaled = edges / edges.sum(1, keepdim=True).sqrt()
    same(hcp_imsc.laplacian(points, 1, True), torch.eye(4) - scaled @ scaled.T / 2)
    found = hcp_imsc.spectral_embedding(blocks := torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)), 2)
    same(found @ found.T, blocks)


@pytest.mark.parametrize("views", [2, 3, 4])
def test_hcp_imscs_tensor_is_the_truncated_svd_of_each_fourier_slice(views):
    affinities, bases = torch.rand(views, 8, 8), []
    left, values, right = np.linalg.svd(np.fft.fft(affinities.double().numpy(), axis=0))
    expected = np.fft.ifft(left[..., :2] * values[:, None, :2] @ right[:, :2], axis=0).real.copy()
    for _ in range(2):  # a sweep stays at the optimum
        same(hcp_imsc.low_rank(affinities, 2, bases), expected)
