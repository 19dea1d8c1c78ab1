"""Federated k-means: H²-FedMVC's component B, and how every clustering run gets its clusters."""

from typing import Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F

from fedclust import ClusterClient, kmeans
from fedclust.data.scenarios import MIN_GROUP
from fedclust.h2 import LEADER
from fedcv import Callback, Client, Server, Stage, Tensors
from fedcv.errors import require, require_choice, require_positive
from fedcv.stats.kmeans import merge_cells, moved

_RESTARTS = 20
_SETTLED = 1e-3


class FederatedKMeans(Callback):
    """Finds one set of centres for all clients, so that a cluster's id means the same everywhere.

    To start, each client sends the sums of up to 2K tight groups of its embeddings, and the server clusters those.
    That works when a client holds only some of the clusters. Then come Lloyd's steps: the server sends centres, and
    clients send each cluster's sum and count. A sum over fewer than three samples is never sent.

    A refresh also starts from the centres that it replaces. As contrast spreads the embeddings, the groups' clustering
    can end in a worse optimum than those, with one class split and two joined.

    Args:
        phases: The phases that train with centres. Centres are found before these start, and refreshed as they go.
            They are also found at the end of a run.
        every: Rounds between refreshes.
        steps: The most Lloyd's steps in one refresh.
        starts: How many clusterings of the groups are tried on the samples. The best for the groups may not be theirs.
        init: "random" starts from random directions instead of the clients' groups.
    """

    provides = ("cluster centres",)
    needs = ("scaled views",)
    single_replies = ("group_sums",)
    discloses = "the sums of groups of as few as three samples"
    any_device = True
    order = Stage.FINAL_MODEL  # it clusters what the other callbacks have left

    def __init__(
        self,
        phases: tuple[str, ...] = ("leader",),
        every: int = 1,
        steps: int = 5,
        starts: int = 1,
        init: Literal["groups", "random"] = "groups",
    ) -> None:
        require_positive("FederatedKMeans", every=every, steps=steps, starts=starts)
        require_choice("FederatedKMeans", "init", init, ("groups", "random"))
        self.phases, self.every, self.steps, self.starts, self.init = phases, every, steps, starts, init

    def setup(self, model: LightningModule) -> None:
        require(isinstance(model, ClusterClient), "FederatedKMeans is for clustering: use it with --config multiview.")

    def on_round_start(self, server: Server) -> None:
        clusters, samples = len(server.weights["centres"]), sum(server.samples.values())
        require(
            MIN_GROUP * clusters <= samples,
            f"model.num_clusters: {samples} samples are too few for {clusters} clusters.",
        )
        if server.phase.name in self.phases and not server.weights["centres"].any():
            self._fit(server)
        require(
            server.phase.name != LEADER or server.weights["centres"].any(),
            "The leader phase needs centres: name it in FederatedKMeans's phases.",
        )

    def on_round_end(self, server: Server) -> None:
        phase, before = server.plan.locate(server.round)
        due = phase.name in self.phases and ((before + 1) % self.every == 0 or before + 1 == phase.rounds)
        if due or (server.round == server.plan.rounds and not server.weights["centres"].any()):
            self._fit(server)

    def on_global_model(self, server: Server, weights: Tensors) -> None:
        """Export the model as the sites hold it, so that a prediction repeats the assignment that was scored."""
        for name in server.parameters:
            weights[name] = weights[name].to(server.plan.wire).to(weights[name].dtype)

    def _fit(self, server: Server) -> None:
        """All starts [S, K, d] take their steps together, and the one with the highest sum of cosines wins."""
        old = server.weights["centres"].cpu()  # these few numbers go through scikit-learn and SciPy
        like = {"group_sums": kmeans.no_sums(2 * len(old), old.shape[1])}
        groups = [reply["group_sums"] for _, reply in server.exchange("kmeans/groups", like, with_weights=True)]
        if self.init == "groups":
            starts = [self._start(groups, len(old), 1 if number else _RESTARTS) for number in range(self.starts)]
            starts += [old] * bool(old.any())
        else:
            starts = [old if old.any() else F.normalize(torch.randn_like(old), dim=1)]
        centres = torch.cat(starts)
        for _ in range(self.steps):
            send = {"centres": {"values": centres.unflatten(0, (len(starts), -1))}}
            server.exchange("kmeans/lloyd", {"cluster_sums": kmeans.no_sums(*centres.shape)}, send=send)
            totals = {name: total.cpu() for name, total in server.sum("cluster_sums").items()}
            centres, before = moved(centres, totals), centres
            if (centres - before).norm(dim=1).max() < _SETTLED:
                break
        best = centres.split(len(old))[totals["sums"].norm(dim=1).view(len(starts), -1).sum(1).argmax()]
        server.put({"centres": kmeans.renumbered(best, old) if old.any() else best})

    def _start(self, groups: list[Tensors], count: int, restarts: int) -> Tensor:
        require(groups, "No client answered the request for cluster sums.")
        sums, sizes = (torch.cat([group[name] for group in groups]).cpu() for name in ("sums", "counts"))
        sums, sizes = sums[sizes > 0], sizes[sizes > 0]
        require(len(sizes) >= count, f"The clients are too small to show {count} clusters. Use fewer of either.")
        merged = merge_cells(sums, sums / sizes[:, None], sizes, count, restarts)
        spare = F.normalize(torch.randn(count, sums.shape[1]), dim=1)  # if the embeddings have collapsed
        return moved(spare, merged)

    @torch.no_grad()
    def on_request(self, client: Client) -> None:
        model, kept = client.model, client.state["kmeans"]
        assert isinstance(model, ClusterClient)
        if client.exchange == "kmeans/groups":
            # Kept, so that the steps that follow need not send the model again.
            kept["embeddings"] = torch.cat([model.eval().embed(batch)[0].float() for batch in client.batches()])
            groups = 2 * model.num_clusters
            found = kmeans.summarise(kept["embeddings"], groups) if self.init == "groups" else None
            client.send("group_sums", found or kmeans.no_sums(groups, model.embedding_dim), exact=True)
        elif client.exchange == "kmeans/lloyd":
            embeddings = kept.get("embeddings", model.centres[:0])
            nearest = [(embeddings @ centres.T).argmax(1) for centres in client.received["centres"]["values"]]
            sums = [kmeans.cluster_sums(embeddings, clusters, model.num_clusters) for clusters in nearest]
            client.send(
                "cluster_sums", {name: torch.cat([part[name] for part in sums]) for name in sums[0]}, exact=True
            )
