import math

import pytest
import torch
from torch import tensor
from torch.nn import functional as F

from fedcv import losses


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_in_a_batch_is_that_over_its_classes(smoothing):
    logits, labels = torch.randn(6, 9, generator=torch.Generator().manual_seed(0)), tensor([7, 2, 7, 7, 4, 2])
    present, targets = labels.unique(return_inverse=True)
    expected = F.cross_entropy(logits[:, present], targets, label_smoothing=smoothing)
    torch.testing.assert_close(losses.cross_entropy_in_batch(logits[:, labels], labels, smoothing), expected)


def test_cross_entropy_leaves_out_unlabelled_samples():
    logits = tensor([[0.0, math.log(3)], [9.0, 0.0]])
    assert losses.cross_entropy(logits, tensor([1, -1])) == pytest.approx(-math.log(0.75))
    assert losses.cross_entropy(logits, tensor([-1, -1])) == 0


def test_equation_5_by_hand():
    # The cosines are (0.6, 0.8) and (1, 0). At temperature 0.2 the logits are (3, 4) and (5, 0).
    embeddings, prototypes = tensor([[3.0, 4.0], [2.0, 0.0]]), tensor([[5.0, 0.0], [0.0, 0.5]])
    value = losses.cv_align(embeddings, tensor([0, 0]), prototypes, tensor([True, True]), 0.2)
    assert value == pytest.approx((math.log(1 + math.e) + math.log(1 + math.exp(-5))) / 2)


def test_equation_5_masks_classes_without_a_prototype():
    embeddings = tensor([[3.0, 4.0], [1.0, 1.0]], requires_grad=True)
    prototypes = tensor([[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]])
    value = losses.cv_align(embeddings, tensor([0, 2]), prototypes, tensor([True, True, False]), 0.2)
    assert value.item() == pytest.approx(math.log(1 + math.e))
    assert torch.autograd.grad(value, embeddings)[0][1].tolist() == [0, 0]

    value = losses.cv_align(embeddings, tensor([0, 2]), prototypes, tensor([False] * 3), 0.2)
    assert value == 0
    assert not torch.autograd.grad(value, embeddings)[0].any()


def test_contrastive_by_hand():
    anchors, positives = torch.eye(2), tensor([[1.0, 0.0], [3.0, 4.0]])  # at temperature 0.2: [[5, 3], [0, 4]]
    expected = (math.log(1 + math.exp(-2)) + math.log(1 + math.exp(-4))) / 2
    assert losses.contrastive(anchors, positives, 0.2) == pytest.approx(expected, abs=1e-6)
    assert losses.contrastive(anchors, positives, 0.2, include_positive=False) == pytest.approx(-3)
    assert losses.contrastive(anchors[:1], positives[:1], 0.2, include_positive=False) == 0


def test_leader_by_hand():
    embeddings, centres = tensor([[3.0, 4.0]], requires_grad=True), torch.eye(2, requires_grad=True)
    nearest = losses.leader(embeddings, centres, 0.2)
    assert nearest.item() == pytest.approx(math.log(1 + math.exp(-1)))
    assert losses.leader(embeddings, centres, 0.2, tensor([0])).item() == pytest.approx(math.log(1 + math.e))
    nearest.backward()
    assert centres.grad is None


@pytest.mark.parametrize("seed", range(3))
def test_model_contrast_is_a_cross_entropy(seed):
    own, towards, away = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(seed))
    logits = torch.stack([F.cosine_similarity(own, towards), F.cosine_similarity(own, away)], 1) / 0.5
    expected = F.cross_entropy(logits, torch.zeros(5, dtype=torch.long))
    torch.testing.assert_close(losses.model_contrast(own, towards, away, 0.5), expected)


def test_terms_keep_full_precision_under_autocast():
    a, b = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = losses.contrastive(a, b, 0.1)
    assert mixed == losses.contrastive(a, b, 0.1)


@pytest.mark.parametrize("kept", [0, 1, 4])
@pytest.mark.parametrize("include_positive", [True, False])
def test_contrast_among_some_samples_is_contrast_of_those_alone(kept, include_positive):
    a, b = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(kept))
    among, a = torch.arange(6).flip(0) < kept, a.requires_grad_()
    found = losses.contrastive(a, b, 0.5, include_positive, among=among)
    expected = losses.contrastive(a[among], b[among], 0.5, include_positive)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, a)) for loss in (found, expected)))
