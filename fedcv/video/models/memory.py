"""A classifier whose rows are running means of embeddings, and are not learnt."""

import torch
from torch import Tensor
from torch.nn import functional as F

_RATE = 0.3


def classify(memory: Tensor, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines [B, K] to the identities [C, d] met so far, and each label's place there, which is −1 if it is new.

    A learnt row gets a gradient from a few pictures in an epoch, and so stays near its random start for many epochs.
    A mean is a fair target from the first picture on.
    """
    met = memory.any(1)
    listed = met.index_fill(0, labels, True)  # so that the first batch has a softmax too
    places = (listed.cumsum(0) - 1).where(met, -1)
    return embeddings @ F.normalize(memory[listed], dim=1).T, places[labels]


@torch.no_grad()
def remember(memory: Tensor, embeddings: Tensor, labels: Tensor) -> None:
    """Move each identity in the batch towards the mean of its n embeddings, by the share 1 − 0.7ⁿ."""
    present, places, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = memory.new_zeros(len(present), memory.shape[1]).index_add_(0, places, embeddings.to(memory.dtype))
    memory[present] = memory[present].lerp(sums / counts[:, None], 1 - (1 - _RATE) ** counts[:, None])
