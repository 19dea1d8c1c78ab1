"""Cross-view contrastive alignment, from FedCVU (Zhang et al.)."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedcv import Callback, Client, Query, Server, Summands, Total, losses, require_embedding
from fedcv.errors import require_non_negative, require_positive, require_rate
from fedcv.system.console import say
from fedcv.video.data.batches import each_clip
from fedcv.video.matching import has_local_identities


class ClassStatistics(Query):
    """Each class's sum [K, d] and count [K] of the embeddings that a client has just met in training."""

    def totals(self, model: Any) -> dict[str, Total]:
        return {
            "sums": Total((model.embedding_dim,), model.num_classes, dtype=None),
            "counts": Total((), model.num_classes),
        }

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        if not (met := client.state.pop("cv_align", None)):
            return
        classes = torch.arange(len(met["counts"]), device=client.model.device).where(met["counts"] > 0, -1)
        samples = _distinct(client, met["counts"])
        yield {name: Summands(met[name], group=classes, samples=samples) for name in ("sums", "counts")}


class CVAlign(Callback):
    """Pulls embeddings towards class prototypes that all cameras share (equations 4 to 6).

    Clients send per-class sums [K, d] and counts [K] of the embeddings that they met in training. The server moves
    each prototype towards its class's mean: z ← momentum · z + (1 − momentum) · mean. A class's first mean sets its
    prototype. The term's weight is ``model.loss_weights["cv_align"]``. Samples without a label have no part in it, but
    a module with a method ``take_prototypes`` is given the prototypes [K, d] for terms of its own.

    Where identities are local to a camera, one person has a class on each, and the term would push those apart. So it
    then does nothing, and sends nothing.

    Args:
        momentum: The share of a prototype that stays each round (the paper's μ).
        temperature: Divides the cosines before the softmax.
        warmup_rounds: Rounds over which the term's weight rises linearly from 0. An untrained network's class means
            nearly coincide, and a pull towards them slows its learning for the rest of the run.
    """

    saved: ClassVar[tuple[str, ...]] = ("prototypes", "known")
    terms = ("cv_align",)
    queries = (ClassStatistics,)
    single_replies = ()
    any_device = True

    def __init__(self, momentum: float = 0.5, temperature: float = 0.2, warmup_rounds: int = 0) -> None:
        require_rate("CVAlign", momentum=momentum)
        require_positive("CVAlign", temperature=temperature)
        require_non_negative("CVAlign", warmup_rounds=warmup_rounds)
        self.momentum, self.temperature, self.warmup_rounds = momentum, temperature, warmup_rounds

    def setup(self, model: LightningModule) -> None:
        require_embedding(model, "CVAlign", "num_classes", "embedding_dim")
        self.prototypes = torch.zeros(model.num_classes, model.embedding_dim, device=model.device)  # type: ignore[call-overload]
        self.known = self.prototypes.new_zeros(len(self.prototypes), dtype=torch.bool)
        self._local = has_local_identities(model)

    def on_round_start(self, server: Server) -> None:
        if self._acts(server):
            server.send("prototypes", {"values": self.prototypes, "known": self.known})
        elif server.round == 1:
            say(f"{type(self).__name__} does nothing in this run, since no identity is known on two cameras.")

    def on_train_start(self, client: Client) -> None:
        if not self._acts(client):
            return
        client.scratch["class_statistics"] = self._statistics_so_far(client)
        risen = min(1, (client.round - 1) / self.warmup_rounds) if self.warmup_rounds else 1
        client.scratch["cv_align_weight"] = torch.full((), float(risen), device=client.model.device)
        if callable(take := getattr(client.model, "take_prototypes", None)):
            take(client.received["prototypes"]["values"])

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        if not self._acts(client):
            return {}
        embeddings, labels = client.embed(batch)
        statistics, prototypes = client.scratch["class_statistics"], client.received["prototypes"]
        labelled, rows = labels >= 0, labels.clamp(min=0)
        statistics["sums"].index_add_(0, rows, embeddings.detach().float() * labelled[:, None])
        statistics["counts"].index_add_(0, rows, labelled.int())
        term = losses.cv_align(embeddings, labels, prototypes["values"], self._in_softmax(client), self.temperature)
        return {"cv_align": client.scratch["cv_align_weight"] * term}

    def on_train_end(self, client: Client) -> None:
        if self._acts(client):
            client.state["cv_align"] = client.scratch["class_statistics"]

    def on_round_end(self, server: Server) -> None:
        if not self._acts(server):
            return
        totals = server.ask(ClassStatistics(), server.accepted)
        counts = totals["counts"]
        means = totals["sums"] / counts.where(counts > 0, 1)[:, None]
        kept = torch.where(counts > 0, self.momentum * self.known, 1.0)[:, None]
        self.prototypes = kept * self.prototypes + (1 - kept) * means
        self.known = self.known | (counts > 0)

    def _acts(self, side: Client | Server) -> bool:
        return not self._local

    def _in_softmax(self, client: Client) -> Tensor:
        return client.received["prototypes"]["known"]

    def _statistics_so_far(self, client: Client) -> dict[str, Tensor]:
        sums = torch.zeros_like(client.received["prototypes"]["values"])
        return {"sums": sums, "counts": sums.new_zeros(len(sums), dtype=torch.int32)}


def _distinct(client: Client, met: Tensor) -> Tensor:
    """How many samples at least stand behind each class's count [K], which counts a sample once in every pass."""
    if client.plan.policy is None:
        return met.long()
    if not (held := client.state["cv_align classes"]):
        labels = torch.cat([client.embed(batch, {})[1] for batch in each_clip(client)])
        held["counts"] = labels[labels >= 0].bincount(minlength=len(met))
    passes = math.ceil(int(met.sum()) / max(1, int(held["counts"].sum())))
    return torch.minimum(held["counts"], -(-met.long() // max(1, passes)))
