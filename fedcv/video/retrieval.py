"""Re-identification scores as torchmetrics metrics: mAP and CMC@k over rankings by cosine."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fedcv.errors import require, require_choice, require_positive

__all__ = ["CumulativeMatch", "MeanAveragePrecision", "ReIDScores"]

RANKINGS = ("unseen", "uncalibrated", "seen")
"""Whose queries are scored. A scoring batch says for each of these whether a clip is a query, and in the gallery."""

Average = Literal["plain", "trapezoid"]
_CELLS_AT_ONCE = 2_000_000


class Items(NamedTuple):
    """Unit embeddings [N, d], identities [N] and cameras [N]."""

    embeddings: Tensor
    identities: Tensor
    cameras: Tensor


def rank(queries: Items, gallery: Items, average: Average) -> tuple[Tensor, Tensor]:
    """For each query that has a match, its AP and the rank of its first match, from 1.

    A ranking skips junk, whose identity is negative, and the query's own identity on its own camera. Ties keep the
    gallery's order. Plain AP is the mean of i / r over the hits, where hit i is at rank r. Trapezoid AP averages that
    with (i − 1) / (r − 1), which is 1 at r = 1.
    """
    precisions, firsts = [torch.zeros(0, dtype=torch.float64)], [torch.zeros(0, dtype=torch.long)]
    step = max(1, _CELLS_AT_ONCE // max(1, len(gallery.identities)))
    for start in range(0, len(queries.identities) if len(gallery.identities) else 0, step):
        embeddings, identities, cameras = (part[start : start + step] for part in queries)
        same = identities[:, None] == gallery.identities
        skipped = (same & (cameras[:, None] == gallery.cameras)) | (gallery.identities < 0)
        order = (
            (embeddings @ gallery.embeddings.T).masked_fill_(skipped, -2).argsort(dim=1, descending=True, stable=True)
        )
        query, place = (same & ~skipped).gather(1, order).cpu().nonzero().unbind(1)
        _, scored, hits = query.unique_consecutive(return_inverse=True, return_counts=True)
        starts = hits.cumsum(0) - hits
        before = (torch.arange(len(query)) - starts[scored]).double()
        precision = (before + 1) / (place + 1)
        if average == "trapezoid":
            precision = (precision + torch.where(place > 0, before / place, 1.0)) / 2
        precisions.append(precision.new_zeros(len(hits)).index_add_(0, scored, precision) / hits)
        firsts.append(place[starts] + 1)
    return torch.cat(precisions), torch.cat(firsts)


class ReIDScores(Metric):
    """mAP, CMC at some ranks, and how many queries were scored and skipped. It computes a dict.

    A query with no match in the gallery is skipped. The state is every embedding, so sites that report this metric
    send theirs.

    Args:
        average: "plain" AP, as in torchreid and scikit-learn, or "trapezoid" AP, as in MARS's own evaluation.
        ranks: The ranks k for CMC@k.
        sets: Names for several rankings over the same embeddings. Each prefixes its scores.
    """

    is_differentiable, higher_is_better, full_state_update = False, True, False
    embeddings: list[Tensor]
    tags: list[Tensor]

    def __init__(self, average: Average = "plain", ranks: Sequence[int] = (1, 5, 10), sets: Sequence[str] = ("",)):
        super().__init__()
        require_choice(type(self).__name__, "average", average, ("plain", "trapezoid"))
        require_positive(type(self).__name__, rank=min(ranks, default=1))
        self.average, self.ranks, self.sets = average, ranks, sets
        self.add_state("embeddings", [], dist_reduce_fx="cat")
        self.add_state("tags", [], dist_reduce_fx="cat")

    def update(self, embeddings: Tensor, identities: Tensor, cameras: Tensor, query: Tensor, gallery: Tensor) -> None:
        """Add embeddings [B, d]. ``query`` and ``gallery`` are [B], or [B, sets], and an item may be both."""
        self.embeddings.append(F.normalize(embeddings.detach().float(), dim=1))
        self.tags.append(torch.column_stack([identities, cameras, query, gallery]).long())

    def compute(self) -> dict[str, Tensor]:
        embeddings, tags = dim_zero_cat(self.embeddings), dim_zero_cat(self.tags)
        scores: dict[str, Tensor] = {}
        require(embeddings.isfinite().all(), "Some embeddings are not finite. If training diverged, lower the rate.")
        for name, roles in zip(self.sets, tags[:, 2:].bool().unflatten(1, (2, -1)).permute(2, 1, 0), strict=True):
            queries, gallery = (Items(embeddings[role], tags[role, 0], tags[role, 1]) for role in roles)
            precisions, firsts = rank(queries, gallery, self.average)
            if len(firsts):
                found = {"mAP": precisions.mean(), **{f"cmc{k}": (firsts <= k).double().mean() for k in self.ranks}}
                found |= {"queries": torch.tensor(len(firsts)), "skipped": roles[0].sum().cpu() - len(firsts)}
                scores |= {f"{name}/{key}" if name else key: value for key, value in found.items()}
        require(scores, "No query can be scored: none has its identity in the gallery on another camera.")
        return scores


class MeanAveragePrecision(ReIDScores):
    """mAP alone, as one number.

    Args:
        average: "plain" AP, as in torchreid and scikit-learn, or "trapezoid" AP, as in MARS's own evaluation.
    """

    def __init__(self, average: Average = "plain") -> None:
        super().__init__(average, ranks=())

    def compute(self) -> Tensor:  # type: ignore[override]
        return super().compute()["mAP"]


class CumulativeMatch(ReIDScores):
    """CMC@k alone: the share of queries with a match among the first k.

    Args:
        k: The last rank that counts, from 1.
    """

    def __init__(self, k: int = 1) -> None:
        super().__init__(ranks=(k,))

    def compute(self) -> Tensor:  # type: ignore[override]
        return super().compute()[f"cmc{self.ranks[0]}"]
