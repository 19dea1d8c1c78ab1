"""The loss terms of every task. Each is a mean over the batch, and is computed in FP32 under any precision."""

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = ["contrastive", "cross_entropy", "cv_align", "leader", "model_contrast", "spectral", "triplet"]

_ABSENT = 1e30  # finite, so that a row of nothing but absent samples has a gradient


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """−log p(label), for logits [B, K] and labels [B]. Samples with a negative label have none, and are left out."""
    total = F.cross_entropy(
        logits.float(), labels.clamp(min=-1), ignore_index=-1, reduction="sum", label_smoothing=label_smoothing
    )
    return total / (labels >= 0).sum().clamp(min=1)


def cross_entropy_in_batch(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Cross-entropy over only the classes in the batch. Column j of ``logits`` [B, B] is for the class of sample j.

    A class counts once, however many columns it has. No shape depends on the labels, so a step can be replayed.
    """
    shares = 1 / (labels[:, None] == labels).sum(0)
    logits = logits.float() - (logits.float() + shares.log()).logsumexp(1, keepdim=True)
    smoothed = (logits * shares).sum(1) / shares.sum()
    return -((1 - label_smoothing) * logits.diagonal() + label_smoothing * smoothed).mean()


def cv_align(embeddings: Tensor, labels: Tensor, prototypes: Tensor, known: Tensor, temperature: float) -> Tensor:
    """FedCVU's equation 5: −log softmax over classes of cos(h, z) / temperature, at the sample's own class.

    Shapes: embeddings [B, d], labels [B], prototypes [K, d], and ``known`` [K], true where a class has a prototype.
    Other classes leave the softmax, and their samples leave the mean.
    """
    logits = (_cosines(embeddings, prototypes) / temperature).masked_fill(~known, torch.finfo(torch.float32).min)
    return cross_entropy(logits, torch.where(known[labels.clamp(min=0)], labels, -1))


def contrastive(
    anchors: Tensor,
    positives: Tensor,
    temperature: float,
    include_positive: bool = True,
    weights: Tensor | None = None,
    among: Tensor | None = None,
) -> Tensor:
    """−log [exp(cos(aᵢ, pᵢ)/T) / Σⱼ exp(cos(aᵢ, pⱼ)/T)], for two views [B, d] of the same samples.

    This is InfoNCE. Without ``include_positive`` the sum is over j ≠ i, as in H²-FedMVC. A lone sample gives 0.
    ``weights`` [B] scale the samples' terms before the mean. With ``among`` [B], only the samples that it marks exist.
    """
    logits = _cosines(anchors, positives) / temperature
    if len(logits) < 2:
        return logits.sum() * 0
    own = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
    candidates = logits if include_positive else logits.masked_fill(own, -torch.inf)
    candidates = candidates if among is None else candidates.masked_fill(~among, -_ABSENT)
    terms = candidates.logsumexp(1) - logits.diagonal()
    terms = terms if weights is None else terms * weights
    return terms.mean() if among is None else (terms * (among & (among.sum() > 1))).sum() / among.sum().clamp(min=1)


def spectral(one: Tensor, other: Tensor, means: Tensor, moment: Tensor, repulsion: float) -> Tensor:
    """A contrastive loss whose negatives are a whole population, known by its first two moments. It gives a term [B].

    For two views a and b, the population's loss is −E[a·b] + (‖m_a‖² + ‖m_b‖²) / 2 + repulsion · ‖C‖², with the views'
    means m [2, d], and C [d, d] the mean of their second moments. Over the rows of ``one`` and ``other`` [B, d], the
    mean of this term has that loss's gradient. So clients that share only the moments descend the pooled loss,
    whatever classes each one holds. With a C for each view, the views could avoid each other in private directions.
    """
    with torch.autocast(one.device.type, enabled=False):
        a, b = one.float(), other.float()
        spread = (a @ moment * a).sum(1) + (b @ moment * b).sum(1)
        return -(a * b).sum(1) + a @ means[0] + b @ means[1] + repulsion * spread


def leader(
    embeddings: Tensor,
    centres: Tensor,
    temperature: float,
    clusters: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Pull each embedding [B, d] to its cluster's centre [K, d] and from the others: a softmax over cosines.

    ``clusters`` [B] defaults to the nearest centres, so the term needs no labels. Centres get no gradient.
    ``weights`` [B] scale the samples' terms before the mean.
    """
    logits = _cosines(embeddings, centres.detach()) / temperature
    clusters = logits.argmax(1) if clusters is None else clusters
    if weights is None:
        return cross_entropy(logits, clusters)
    return (F.cross_entropy(logits, clusters, reduction="none", ignore_index=-1) * weights).mean()


def model_contrast(embeddings: Tensor, towards: Tensor, away: Tensor, temperature: float) -> Tensor:
    """Cross-entropy over [cos(z, towards), cos(z, away)] / T with the first as target, row by row. All are [B, d]."""
    near, far = (F.cosine_similarity(embeddings.float(), other.float()) for other in (towards, away))
    return F.softplus((far - near) / temperature).mean()


def triplet(embeddings: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Batch-hard triplets in cosine distance: max(0, margin + farthest of the same label − nearest of another)."""
    cosines, same = _cosines(embeddings, embeddings), labels[:, None] == labels
    return F.relu(margin + cosines.masked_fill(same, -torch.inf).amax(1) - cosines.masked_fill(~same, 1).amin(1)).mean()


def compactness(features: Tensor, labels: Tensor) -> Tensor:
    """The mean square of each feature's distance from its mean over the samples with the same label."""
    with torch.autocast(features.device.type, enabled=False):
        same = (labels[:, None] == labels).float()
        return (features.float() - same @ features.float() / same.sum(1, keepdim=True)).square().mean()


def _cosines(rows: Tensor, columns: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return F.normalize(rows.float(), dim=1) @ F.normalize(columns.float(), dim=1).T
