"""FedProto (Tan et al., AAAI 2022)."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from callbacks.local_layers import LocalLayers
from fedcv import (
    Aggregator,
    Callback,
    Client,
    Codec,
    Query,
    Server,
    Stage,
    Summands,
    Tensors,
    Total,
    model_tensors,
    require_embedding,
)
from fedcv.engine.callback import having
from fedcv.errors import require, require_non_negative
from fedcv.video.data.batches import each_clip

_WEIGHT, _BIAS = _HEAD = "head.weight", "head.bias"
_NEVER = -1e4
"""The logit of a class without a mean."""


class ClassEmbeddings(Query):
    """Each class's sum [K, d] and count [K] of the embeddings under a client's own model."""

    def totals(self, model: Any) -> dict[str, Total]:
        classes, width = model.head.weight.shape
        return {"sums": Total((width,), classes), "counts": Total((), classes)}

    def summands(self, client: Client) -> Iterator[dict[str, Summands]]:
        for batch in each_clip(client):
            embeddings, labels = client.embed(batch, {})
            ones = torch.ones_like(labels, dtype=torch.float32)
            yield {"sums": Summands(embeddings.float(), group=labels), "counts": Summands(ones, group=labels)}


class FedProto(LocalLayers):
    """Each client trains a model of its own, with the term λ ‖z − c‖² for the mean c of its class over all clients.

    A sample gets the class of the nearest mean. That is a linear head, with the logits c·z − ‖c‖² / 2, so the means
    travel as the model's ``head``. A client trains with another head, which it keeps. It is for classifiers, obeys the
    sites' default policy, and is refused beside differential privacy.

    Args:
        pull: λ.
        unseen: With "mean", the clients' models are averaged after the last round, or at every scoring under
            trainer.monitor, for sites that did not train. With "initial", no model travels, and those have none.
    """

    kind = "own_model"
    saved = ("trained", "known")
    terms = ("fedproto",)
    queries = (ClassEmbeddings,)
    single_replies = ()
    means = ("own_model",)
    any_device = True

    def __init__(self, pull: float = 0.01, unseen: Literal["mean", "initial"] = "mean") -> None:
        super().__init__(unseen)
        require_non_negative("FedProto", pull=pull)
        self.pull = pull

    def conflict(self, other: Callback) -> str | None:
        if Stage.LOCAL_TENSORS <= other.order <= Stage.SHARED_TENSORS:
            return "both choose which layers stay local"
        shares = isinstance(other, Aggregator | Codec) or having("on_server_update", [other])
        return "no weights are shared, so it would have nothing to act on" if shares else None

    def covered(self, unit: str) -> tuple[str, ...] | None:
        return super().covered(unit)

    def setup(self, model: LightningModule) -> None:
        require_embedding(model, "FedProto")
        head = getattr(model, "head", None)
        require(
            isinstance(head, nn.Linear) and head.bias is not None and head.weight.requires_grad,
            f"FedProto is for classifiers, and needs {type(model).__name__}.head to be a trainable nn.Linear with a "
            "bias, from the embedding to the classes.",
        )
        tensors = model_tensors(model)
        self.keep([name for name in tensors if name not in _HEAD])
        self.first = {name: tensors[name].detach().clone() for name in _HEAD}
        self.known = torch.zeros_like(self.first[_BIAS], dtype=torch.bool)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trained, self.known = state["trained"], state["known"]

    # The server half

    def on_round_start(self, server: Server) -> None:
        require(server.plan.trains, "FedProto needs a network to train, and this run solves for its model.")
        super().on_round_start(server)
        server.withhold(_HEAD)
        server.send("classes", {"known": self.known})

    def on_round_end(self, server: Server) -> None:
        super().on_round_end(server)
        totals = server.ask(ClassEmbeddings(), server.accepted)
        met = totals["counts"] > 0
        self.known = self.known | met
        means = torch.where(met[:, None], totals["sums"] / totals["counts"][:, None], server.weights[_WEIGHT])
        means = means * self.known[:, None]
        server.put({_WEIGHT: means, _BIAS: torch.where(self.known, -means.square().sum(1) / 2, _NEVER)})

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        if server.round == server.plan.rounds or server.plan.monitored:
            super().on_global_model(server, weights)

    # The client half

    def on_train_start(self, client: Client) -> None:
        _load_head(client, client.read_state("head") or self.first)

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        embeddings, labels = client.embed(batch)
        rows = labels.clamp(min=0)
        distances = (embeddings.float() - client.global_weights[_WEIGHT][rows]).square().sum(1)
        counted = (labels >= 0) & client.received["classes"]["known"][rows]
        return {"fedproto": self.pull * (distances * counted).mean()}

    def on_train_end(self, client: Client) -> None:
        client.state["head"] = {name: client.model.get_parameter(name).detach().clone() for name in _HEAD}
        _load_head(client, client.global_weights)


@torch.no_grad()
def _load_head(client: Client, weights: Tensors) -> None:
    for name in _HEAD:
        client.model.get_parameter(name).copy_(weights[name])
