"""Expert adaptive aggregation: H²-FedMVC's component D."""

from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor

from fedclust import AutoencoderClient
from fedclust.h2 import CONTRAST, EXPERTS, GATE, LEADER
from fedclust.h2.experts import EXPERT, expert_like, own_parameters, require_autoencoders, views_held, views_of
from fedcv import Callback, Client, Server, Tensors, losses
from fedcv.errors import require, require_positive

_LAYERS = ("encoders", "inputs")
_FEATURES = "said"  # the group of a client's state with the experts' h, as checkpoints name it


class MixtureOfExperts(Callback):
    """Freezes the clients' models as experts, and trains a gate that mixes the best k of them for each sample.

    When the gate phase starts, the server collects the experts and sends all of them to every client. A client keeps
    only their h for its samples. From then on just the gate and the head travel. They train on cross-entropy against
    the k-means clusters of confident samples, or against the labels in the supervised mode. The head starts as the
    centres. An expert that has none of a sample's views is masked for it.

    Args:
        top_k: How many experts are mixed.
        confident: The share of each cluster's samples at a client, those nearest its centre, that get a pseudo-label.
    """

    saved = ("experts",)
    terms = ("cross_entropy",)
    needs = ("scaled views", "cluster centres")
    single_replies = ("expert",)
    discloses = "each client's own model to every other site"
    any_device = True

    def __init__(self, top_k: int = 6, confident: float = 0.8) -> None:
        require_positive("MixtureOfExperts", top_k=top_k)
        require(0 < confident <= 1, f"MixtureOfExperts: confident must be above 0 and at most 1, not {confident}.")
        self.top_k, self.confident = top_k, confident

    def setup(self, model: LightningModule) -> None:
        require_autoencoders(model, self)
        self.experts: Tensors = {}

    # The server half

    def on_round_start(self, server: Server) -> None:
        if server.phase.name != GATE and self.experts:  # a finished run has been given more rounds
            self.experts = {}
            server.put({"mixture.top_k": torch.tensor(0)})
        if server.phase.name != GATE or self.experts:
            return
        model, centres = server.model, server.weights["centres"]
        assert isinstance(model, AutoencoderClient)
        require(centres.any(), "The gate phase needs centres: name an earlier phase in FederatedKMeans's phases.")
        for client_id in sorted(server.samples):
            like = {"expert": expert_like(model, views_held(server, client_id), _LAYERS)}
            for _, reply in server.exchange("moe/collect", like, [client_id]):
                self.experts |= {f"{client_id}.{name}": t.to(server.plan.wire) for name, t in reply["expert"].items()}
        head = torch.zeros_like(centres) if model.supervised else centres / model.temperature
        server.put({"mixture.head.weight": head, "mixture.head.bias": torch.zeros(len(head))})
        server.exchange("moe/consult", {}, send={"experts": self.experts}, with_weights=True)
        server.put({"mixture.top_k": torch.tensor(self.top_k)})

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        weights |= {EXPERTS + name: tensor for name, tensor in self.experts.items()}

    # The client half

    def on_train_end(self, client: Client) -> None:
        if client.phase.name in (CONTRAST, LEADER):
            client.state[EXPERT] = own_parameters(client)

    @torch.no_grad()
    def on_request(self, client: Client) -> None:
        model = client.model
        assert isinstance(model, AutoencoderClient)
        if client.exchange == "moe/collect":
            wanted = expert_like(model, views_of(client), _LAYERS)
            client.send(
                "expert", {name: tensor for name, tensor in client.state.pop(EXPERT, {}).items() if name in wanted}
            )
        elif client.exchange == "moe/consult":
            model.load_extras(client.received["experts"])
            batches = list(client.batches())
            held_out = (
                [move_data_to_device(b, model.device) for b in client.site.test or ()] if model.supervised else []
            )
            rows = torch.cat([batch.rows for batch in batches + held_out])
            found = [model.consult(model.experts, batch) for batch in batches + held_out]
            client.state[_FEATURES] = {
                name: torch.cat([part[name] for part in found])[rows.argsort()] for name in found[0]
            }
            model.experts = {}
            embeddings, labels = map(torch.cat, zip(*(model.embed(batch) for batch in batches), strict=True))
            targets = torch.full_like(rows, -1)
            targets[rows[: len(labels)]] = labels if model.supervised else self.pseudo_labels(embeddings, model.centres)
            client.state["moe"] = {"targets": targets}

    def pseudo_labels(self, embeddings: Tensor, centres: Tensor) -> Tensor:
        """Each sample's nearest centre, or −1 if it is among the least confident of its cluster."""
        cosines, clusters = (embeddings @ centres.T).max(1)
        for cluster in clusters.unique().tolist():
            members = clusters == cluster
            clusters[members & (cosines < cosines[members].quantile(1 - self.confident))] = -1
        return clusters

    def on_score_start(self, client: Client) -> None:
        assert isinstance(client.model, AutoencoderClient)
        if _FEATURES in client.state or client.model.expert_features:
            client.model.expert_features = client.state[_FEATURES]

    def on_train_start(self, client: Client) -> None:
        self.on_score_start(client)

    def loss_terms(self, client: Client, batch: Any) -> dict[str, Tensor]:
        if client.phase.name != GATE:
            return {}
        assert isinstance(client.model, AutoencoderClient)
        logits = client.model.mixture(**{name: tensor[batch.rows] for name, tensor in client.state[_FEATURES].items()})
        return {"cross_entropy": losses.cross_entropy(logits, client.state["moe"]["targets"][batch.rows])}
