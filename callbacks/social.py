"""Social learning: H²-FedMVC's component C."""

import torch
from lightning.pytorch import LightningModule
from torch.nn import functional as F

from fedclust import AutoencoderClient, kmeans, metrics
from fedclust.h2 import LEADER
from fedclust.h2.experts import EXPERT, expert_like, own_parameters, require_autoencoders, views_held
from fedcv import Callback, Client, Message, Server, Tensors
from fedcv.errors import require


class SocialLearning(Callback):
    """In the leader phase each client keeps its own model, and moves it towards that of a similar, better client.

    A client sends its cluster centres and a score. Two clients are as similar as the cosine of their centres
    [K · d], with zeros for the clusters that one lacks. If α's most similar client γ has the better score,
    w_α += rate · (w_γ − w_α), in the layers that both train. The score is the silhouette, which needs no labels;
    in the supervised mode it is accuracy. The global models remain the weighted means of the clients' models.

    Args:
        rate: The paper's ℓ.
    """

    needs = ("scaled views", "cluster centres")
    single_replies = ("standing", "leader")
    discloses = "each client's own centres, each of which may be one sample"
    any_device = True

    def __init__(self, rate: float = 0.2) -> None:
        require(0 <= rate <= 1, f"SocialLearning: rate must be from 0 to 1, not {rate}.")
        self.rate = rate

    def setup(self, model: LightningModule) -> None:
        require_autoencoders(model, self)

    # The server half

    def on_round_start(self, server: Server) -> None:
        self._standing: dict[int, Tensors] = {}
        if server.phase.name == LEADER:
            server.expect("standing", {"centres": server.weights["centres"], "score": torch.zeros(())})

    def on_reply(self, server: Server, client_id: int, reply: Message) -> None:
        if "standing" in reply:
            self._standing[client_id] = reply["standing"]

    def on_round_end(self, server: Server) -> None:
        model, followers = server.model, self.pair(self._standing)
        assert isinstance(model, AutoencoderClient)
        # Worst first: a leader is better than its followers, so it is fetched before it follows anyone itself.
        for leader in sorted(followers, key=lambda client_id: float(self._standing[client_id]["score"])):
            views = views_held(server, leader)
            kinds = ("encoders", "decoders", "inputs", *(("heads",) if model.is_multi_view(views) else ()))
            for _, reply in server.exchange("social/lead", {"leader": expert_like(model, views, kinds)}, [leader]):
                for follower in followers[leader]:
                    shared = expert_like(model, views_held(server, follower), kinds).keys() & reply["leader"].keys()
                    sent = {name: reply["leader"][name] for name in sorted(shared)}
                    server.exchange("social/follow", {}, [follower], {"leader": sent})
        if self._standing:
            server.log("followers", sum(map(len, followers.values())))

    @staticmethod
    def pair(standing: dict[int, Tensors]) -> dict[int, list[int]]:
        """The clients that follow each leader."""
        if len(ids := list(standing)) < 2:
            return {}
        centres = F.normalize(torch.stack([standing[i]["centres"].flatten() for i in ids]), dim=1)
        followers: dict[int, list[int]] = {}
        for client_id, nearest in zip(ids, (centres @ centres.T).fill_diagonal_(-2).argmax(1).tolist(), strict=True):
            if standing[ids[nearest]]["score"] > standing[client_id]["score"]:
                followers.setdefault(ids[nearest], []).append(client_id)
        return followers

    # The client half

    @torch.no_grad()
    def on_train_start(self, client: Client) -> None:
        if client.phase.name == LEADER and client.state["social"] and client.state[EXPERT]:
            for name, parameter in own_parameters(client).items():
                parameter.copy_(client.state[EXPERT][name])

    @torch.no_grad()
    def on_train_end(self, client: Client) -> None:
        model = client.model
        assert isinstance(model, AutoencoderClient)
        if client.phase.name != LEADER:
            return
        client.state[EXPERT], client.state["social"] = own_parameters(client), {"started": torch.tensor(True)}
        embeddings, labels = map(torch.cat, zip(*(model.embed(batch) for batch in client.batches()), strict=True))
        clusters = (embeddings @ model.centres.T).argmax(1)
        centres = F.normalize(kmeans.cluster_sums(embeddings, clusters, model.num_clusters)["sums"], dim=1)
        if model.supervised and labels.max() >= 0:
            score = metrics.ClusterAccuracy(model.num_clusters, int(labels.max()) + 1)(clusters.cpu(), labels.cpu())
        else:
            score = metrics.silhouette(embeddings, model.centres).mean()
        client.send("standing", {"centres": centres, "score": score.float()}, exact=True)

    def on_request(self, client: Client) -> None:
        if client.exchange == "social/lead":
            client.send("leader", client.state[EXPERT])
        elif client.exchange == "social/follow":
            for name, leaders in client.received["leader"].items():
                if name in client.state[EXPERT]:
                    client.state[EXPERT][name].lerp_(leaders, self.rate)
