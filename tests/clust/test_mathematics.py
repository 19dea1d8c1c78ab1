import math

import numpy as np
import pytest
import torch
from sklearn import metrics as oracle
from torch.nn import functional as F

from callbacks import MixtureOfExperts, SocialLearning
from fedclust import kmeans, metrics
from fedclust.h2.mixture import Mixture
from fedcv import losses
from fedcv.stats.kmeans import moved


@pytest.mark.parametrize("seed", range(10))
def test_nmi_and_ari_match_scikit_learn_over_several_updates(seed):
    rng = np.random.default_rng(seed)
    clusters, classes = rng.integers(1, 6, 2)
    labels = rng.integers(classes, size=60)
    found = np.where(rng.random(60) < 0.6, labels % clusters, rng.integers(clusters, size=60))
    references = {
        metrics.NormalizedMutualInformation: oracle.normalized_mutual_info_score,
        metrics.AdjustedRandIndex: oracle.adjusted_rand_score,
    }
    for kind, reference in references.items():
        metric = kind(clusters, classes)
        for part in np.array_split(np.arange(60), 3):
            metric.update(torch.tensor(found[part]), torch.tensor(labels[part]))
        assert float(metric.compute()) == pytest.approx(reference(labels, found), abs=1e-9)


def test_accuracy_matches_one_to_one_and_purity_does_not():
    # Clusters by classes: [[3, 2], [2, 0]]. The greedy match scores 3, and the best one 4. The last has no label.
    clusters, labels = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1]), torch.tensor([0, 0, 0, 1, 1, 0, 0, -1])
    assert float(metrics.ClusterAccuracy(2, 2)(clusters, labels)) == pytest.approx(4 / 7)
    assert float(metrics.Purity(2, 2)(clusters, labels)) == pytest.approx(5 / 7)


def test_label_free_scores():
    assert float(metrics.Balance(4)(torch.tensor([0, 0, 3, 3]))) == pytest.approx(0.5)
    points, centres = torch.tensor([[1.0, 0], [2, 0]]), torch.tensor([[0.0, 0], [4, 0], [9, 9]])
    assert metrics.silhouette(points, centres).tolist() == pytest.approx([2 / 3, 0])


def test_the_spectral_term_has_the_gradient_of_the_pooled_loss():
    a, b = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    both, means = torch.cat([a, b]), torch.stack([a.mean(0), b.mean(0)])
    pooled = -(a * b).sum(1).mean() + means.square().sum() / 2 + 1.5 * (both @ both.T).square().mean()
    means, moments = means.detach(), (both.T @ both / 18).detach()
    by_client = sum(losses.spectral(a[rows], b[rows], means, moments, 1.5).sum() for rows in (slice(2), slice(2, 9)))
    torch.testing.assert_close(torch.autograd.grad(by_client / 9, (a, b)), torch.autograd.grad(pooled, (a, b)))


def test_leader_with_weights():
    term = losses.leader(torch.eye(2), torch.eye(2), 0.5, torch.tensor([0, 0]), torch.tensor([1.0, 0.5]))
    assert float(term) == pytest.approx((math.log(1 + math.exp(-2)) + 0.5 * math.log(1 + math.exp(2))) / 2)


def test_a_cluster_too_small_to_hide_its_members_is_not_reported():
    found = kmeans.cluster_sums(torch.arange(6.0)[:, None] + 1, torch.tensor([0, 0, 0, 1, 2, 2]), 3)
    assert (found["sums"].flatten().tolist(), found["counts"].tolist()) == ([6, 0, 0], [3, 0, 0])


def test_centres_keep_their_ids_and_an_empty_one_stays():
    assert kmeans.renumbered(torch.eye(3)[[2, 0, 1]], torch.eye(3) + 0.1).tolist() == torch.eye(3).tolist()
    totals = {"sums": torch.tensor([[3.0, 4], [0, 0]]), "counts": torch.tensor([5, 0])}
    torch.testing.assert_close(moved(torch.eye(2), totals), torch.tensor([[0.6, 0.8], [0, 1]]))


def test_the_gate_mixes_the_top_k_usable_experts():
    mixture = Mixture(4, 2, 2).requires_grad_(False)
    mixture.top_k.fill_(2)
    mixture.gate.weight.copy_(torch.tensor([[math.log(3), 0], [0, 0], [0, 9], [0, 0]]))
    mixture.gate.bias.copy_(torch.tensor([0.0, 0, 0, 50]))
    mixture.head.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    # The usable experts' mean is (2, 1), which LN makes (1, −1). So G = (log 3, 0, −9), and the fourth is masked.
    features, usable = torch.tensor([[[4.0, 0], [0, 2], [2, 1], [0, 99]]]), torch.tensor([[True, True, True, False]])
    assert mixture.route(features, usable)[0].tolist() == pytest.approx([0.75, 0.25, 0, 0], abs=1e-4)
    assert mixture(features, usable)[0].tolist() == pytest.approx([3, 0.5], abs=1e-4)
    assert mixture.route(features, torch.tensor([[False, True, False, False]])).tolist() == [[0, 1, 0, 0]]


def test_pseudo_labels_leave_out_each_clusters_least_confident():
    points = F.normalize(torch.tensor([[1, 0.0], [1, 0.1], [1, 0.9], [0.5, 1], [0.6, 1], [0.7, 1]]), dim=1)
    assert MixtureOfExperts(confident=0.6).pseudo_labels(points, torch.eye(2)).tolist() == [0, 0, -1, 1, 1, -1]


def test_a_client_follows_only_its_most_similar_peer_and_only_if_that_is_better():
    def standing(angle, score):
        return {"centres": torch.tensor([[math.cos(angle), math.sin(angle)]]), "score": torch.tensor(score)}

    clients = {0: standing(0, 0.5), 1: standing(0.1, 0.6), 5: standing(1, 0.9), 7: standing(0.3, 0.6)}
    assert SocialLearning.pair(clients) == {1: [0]}
