"""HFMVC (Jiang et al., ACM MM 2024)."""

import math
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from callbacks.joined_views import JoinedViews
from fedclust.comparison import HFMVCClient
from fedclust.comparison.parts import euclidean_kmeans, nce
from fedcv import Client, Server, Tensors, losses
from fedcv.errors import require, require_positive


class HFMVC(JoinedViews):
    """Each view's models are averaged. A client contrasts its embeddings h with those that its partners have published.

    A second contrast draws h to the global model's and away from the client's last, or the reverse, as a measure of
    heterogeneity says. Only clients with complete samples train. The answer is k-means on their joined h.

    Unlike in the authors' code (GitHub xiaorui-jiang/HFMVC), clients start from one model, keep one Adam for a round,
    and standardise their views. A client publishes the embeddings with which it ended its last round. One without
    complete samples is assigned by its view's part of the centres.

    Args:
        threshold: λ. Clients are drawn together if the heterogeneity, which lies from 1 to 10, is above it. The release
            sets it by hand for each data set. With 0 they always are.
        temperature: Of both contrasts.
        starts: Of k-means.
    """

    saved = (*JoinedViews.saved, "pull")
    terms = ("feature_contrast", "model_contrast")
    single_replies = JoinedViews.single_replies

    def __init__(self, threshold: float = 0.0, temperature: float = 0.5, starts: int = 100) -> None:
        require_positive("HFMVC", temperature=temperature, starts=starts)
        self.threshold, self.temperature, self.starts = threshold, temperature, starts

    def setup(self, model: LightningModule) -> None:
        super().setup(model)
        require(isinstance(model, HFMVCClient), "HFMVC needs the model HFMVCClient.")
        self.pull: float | None = None

    # The server half

    def on_eligibility(self, server: Server) -> None:
        super().on_eligibility(server)
        complete = self.present.all(1)
        server.exclude(client_id for client_id, places in self.places.items() if not complete[places].any())

    def on_round_start(self, server: Server) -> None:
        model: Any = server.model
        server.sampled = server.eligible
        for client_id in server.sampled:
            server.weigh(1 / server.samples[client_id], client_id)
        if server.phase.name != "contrast":
            return
        require(server.round > 1, "trainer.phases: HFMVC starts with the phase pretrain.")
        codes = self.gather(server, "published", {"codes": model.hparams["head_width"]}, server.sampled)["codes"]
        complete = self.present.all(1)
        if self.pull is None:
            points = codes[complete].flatten(1)
            excess = (
                self.heterogeneity(points, euclidean_kmeans(points, model.num_clusters, self.starts)) - self.threshold
            )
            self.pull = math.copysign(min(0.1, abs(excess)), excess)
        server.send("pull", {"weight": torch.tensor(self.pull * codes.shape[1])}, exact=True)
        for client_id in server.sampled:
            own = self.places[client_id]
            others = codes[own[complete[own]]][:, torch.arange(codes.shape[1]) != self.views[client_id]]
            server.send("partners_codes", {"codes": others, "complete": complete[own]}, client_id)

    def on_round_end(self, server: Server) -> None:
        self.require_answers(server.accepted, server.sampled)
        if server.round == server.plan.rounds:
            model: Any = server.model
            widths, present = {"codes": model.hparams["head_width"]}, self.present
            codes = self.gather(server, "codes", widths, with_weights=True)["codes"]
            centres = euclidean_kmeans(codes[present.all(1)].flatten(1), model.num_clusters, self.starts)
            server.put({"centres": centres})
            self.tell(server, model.logits(codes, present, centres).softmax(1))

    @staticmethod
    def heterogeneity(points: Tensor, centres: Tensor) -> float:
        """The inertia over the mean distance between centres, scaled by a power of ten to lie from 1 to 10."""
        ratio = float(torch.cdist(points, centres).amin(1).square().sum() / torch.cdist(centres, centres).mean())
        return ratio / 10 ** math.floor(math.log10(ratio)) if 0 < ratio < math.inf else 1.0

    # The client half

    def on_train_start(self, client: Client) -> None:
        if "partners_codes" in client.received:
            client.scratch["global"] = self.own_codes(client)[1]

    def loss_terms(self, client: Client, batch: Any) -> Tensors:
        if "partners_codes" not in client.received:
            return {}
        codes, given = client.outputs["codes"], client.received["partners_codes"]
        old, shared = client.read_state("published")["codes"][batch.rows], client.scratch["global"][batch.rows]
        has, weight = given["complete"][batch.rows], client.received["pull"]["weight"]
        towards, away = (shared, old) if weight > 0 else (old, shared)
        terms = {"model_contrast": weight.abs() * losses.model_contrast(codes, towards, away, self.temperature)}
        if has.any():
            partners = given["codes"][given["complete"].cumsum(0)[batch.rows[has]] - 1].unbind(1)
            each = [nce(codes[has], other, self.temperature) for other in (old[has], *partners)]
            terms["feature_contrast"] = torch.stack(each).sum()
        return terms

    def on_train_end(self, client: Client) -> None:
        client.state["published"] = {"codes": self.own_codes(client)[1]}

    def on_request(self, client: Client) -> None:
        super().on_request(client)
        if client.exchange == "published":
            client.send("sample_codes", client.read_state("published"))
        elif client.exchange == "codes":
            client.send("sample_codes", {"codes": self.own_codes(client)[1]})
