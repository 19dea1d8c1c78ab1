"""FedDMVC (Chen et al., ACM MM 2023), and FCUIF (Ren et al., Information Fusion 2024), which builds on it."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from callbacks.joined_views import JoinedViews
from fedclust.comparison import FedDMVCClient
from fedclust.comparison.parts import euclidean_kmeans, matching, sharpen, student
from fedcv import Client, Server, Tensors
from fedcv.errors import require, require_positive


class FedDMVC(JoinedViews):
    """Clients send each sample's code z and sharpened assignment, and get back targets P. No weight travels.

    The server clusters the complete samples' joined codes, fills in missing codes from the other views' assignments,
    and clusters all samples. Clients then train on MSE + 0.1 KL(P ‖ q). The answer is the views' mean assignment.

    It departs from FCUIF's code (GitHub 5Martina5/FCUIF) in four ways. The views' clusters are matched before they are
    averaged. Centres are numbered as the targets are, and are computed in each client's own space. All samples get the
    clustering loss. As there, the shipped config has one round with targets: on BDGP a second costs ten points or more.

    Args:
        starts: Of each k-means.
        imputer_steps: Adam's steps for the network that turns a mixture of centres into a view's code.
    """

    saved = (*JoinedViews.saved, "uploads", "started")
    terms = ("clustering",)
    single_replies = JoinedViews.single_replies

    def __init__(self, starts: int = 100, imputer_steps: int = 300) -> None:
        require_positive(type(self).__name__, starts=starts, imputer_steps=imputer_steps)
        self.starts, self.imputer_steps = starts, imputer_steps

    def setup(self, model: LightningModule) -> None:
        super().setup(model)
        require(isinstance(model, FedDMVCClient), f"{type(self).__name__} needs the model FedDMVCClient.")
        self.uploads: Tensors = {}
        self.started = False

    # The server half

    def on_round_start(self, server: Server) -> None:
        require(len(set(self.views.values())) == len(self.views), f"{type(self).__name__} needs each view at one site.")
        server.sampled = server.eligible
        server.withhold(server.weights, always=True)
        for client_id, view in self.views.items():
            server.assign(
                client_id, [n for n in server.weights if n.startswith((f"views.{view}.", f"scalers.{view}."))]
            )
        if server.phase.name != "cluster":
            return
        require(self.uploads, f"trainer.phases: {type(self).__name__} starts with the phase pretrain.")
        present, codes = self.present, self.uploads["codes"]
        assignments = (
            self.uploads["assignments"] if self.started else self.aligned(self.uploads["assignments"], present)
        )
        targets = self.targets(F.normalize(codes, p=1, dim=2), assignments, present)
        for client_id, places in self.places.items():
            server.send("sample_targets", {"targets": targets[places]}, client_id)
            if not self.started:  # in the client's own space, and in the order of the targets
                members = (
                    F.one_hot(targets[places].argmax(1), targets.shape[1]).float() * targets[places].sum(1)[:, None]
                )
                centres = members.T @ codes[places, self.views[client_id]] / members.sum(0).clamp(min=1)[:, None]
                server.send("centres", {"centres": centres}, client_id, exact=True)

    def on_round_end(self, server: Server) -> None:
        self.require_answers(server.accepted, list(server.samples))
        model: Any = server.model
        self.uploads = self.gather(
            server, "codes", {"codes": model.hparams["width"], "assignments": model.num_clusters}
        )
        self.started, assignments, present = server.phase.name == "cluster", self.uploads["assignments"], self.present
        assignments = assignments if self.started else self.aligned(assignments, present)
        self.tell(server, F.normalize(assignments.sum(1), p=1, dim=1))

    @staticmethod
    def aligned(assignments: Tensor, present: Tensor) -> Tensor:
        """[N, V, K], with each view's clusters numbered as the first view's. Before any targets they are unrelated."""
        complete = assignments[present.all(1)]
        orders = [matching(complete[:, 0], complete[:, view]) for view in range(present.shape[1])]
        return torch.stack([assignments[:, view, order] for view, order in enumerate(orders)], 1)

    def targets(self, codes: Tensor, assignments: Tensor, present: Tensor) -> Tensor:
        """P [N, K], from scaled codes [N, V, d] and the views' assignments [N, V, K]."""
        return self.clustered(self.filled(codes, assignments, present).flatten(1), assignments.sum(1))[1]

    def clustered(self, points: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """The centres of k-means and the sharpened assignments to them, numbered as the assignments ``like``."""
        centres = euclidean_kmeans(points, like.shape[1], self.starts)
        order = matching(like, found := student(points, centres))
        return centres[order], sharpen(found[:, order])

    def filled(self, codes: Tensor, assignments: Tensor, present: Tensor) -> Tensor:
        """The codes, with f_v(q̄ C_v) for a missing one, where q̄ is the mean assignment of the sample's other views."""
        complete, codes = present.all(1), codes.clone()
        centres, _ = self.clustered(codes[complete].flatten(1), assignments[complete].sum(1))
        for view, block in enumerate(centres.chunk(present.shape[1], 1)):
            if not (missing := ~present[:, view]).any():
                continue
            guesses = F.normalize(assignments.sum(1) - assignments[:, view], p=1, dim=1) @ block
            width = block.shape[1]
            network = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, width))
            optimizer, inputs, wanted = torch.optim.Adam(network.parameters()), guesses[complete], codes[complete, view]
            for _ in range(self.imputer_steps):
                optimizer.zero_grad()
                F.mse_loss(network(inputs), wanted).backward()
                optimizer.step()
            codes[missing, view] = network(guesses[missing]).detach()
        return codes

    # The client half

    def on_train_start(self, client: Client) -> None:
        model, samples = client.model, client.site.train.samples  # type: ignore[union-attr]
        assert isinstance(model, FedDMVCClient)
        model.fit_scalers(samples)
        if "centres" in client.received:
            model.views[next(iter(samples.views))].centres.data.copy_(client.received["centres"]["centres"])

    def loss_terms(self, client: Client, batch: Any) -> Tensors:
        if "sample_targets" not in client.received:
            return {}
        targets = client.received["sample_targets"]["targets"][batch.rows]
        return {"clustering": F.kl_div(client.outputs["assignments"].log(), targets, reduction="batchmean")}

    @torch.no_grad()
    def on_train_end(self, client: Client) -> None:
        model: Any = client.model
        view, codes = self.own_codes(client)
        own = model.views[view]
        if "sample_targets" not in client.received and codes.isfinite().all():
            own.centres.copy_(euclidean_kmeans(codes, model.num_clusters, self.starts))
        own.sizes.copy_(student(codes, own.centres).sum(0))

    @torch.no_grad()
    def on_request(self, client: Client) -> None:
        super().on_request(client)
        if client.exchange == "codes":
            model: Any = client.model
            view, codes = self.own_codes(client)
            client.send(
                "sample_codes", {"codes": codes, "assignments": sharpen(student(codes, model.views[view].centres))}
            )


class FCUIF(FedDMVC):
    """FedDMVC, with a switch that says whether the imputed codes are used.

    It is off at first. Later it is on if the clusters of the filled-in codes have at least the silhouette that the
    views' mean assignment has there. While it is off, only complete samples are clustered, and only they get targets.
    Ids are known, so FCUIF's pairing of rows has nothing to do.
    """

    single_replies = JoinedViews.single_replies

    def targets(self, codes: Tensor, assignments: Tensor, present: Tensor) -> Tensor:
        votes, complete = assignments.sum(1), present.all(1)
        if self.started:
            points = self.filled(codes, assignments, present).flatten(1)
            targets = self.clustered(points, votes)[1]
            if self.separation(points, targets) >= self.separation(points, votes):
                return targets
        targets = torch.zeros_like(votes)
        targets[complete] = self.clustered(codes[complete].flatten(1), votes[complete])[1]
        return targets

    @staticmethod
    def separation(points: Tensor, assignments: Tensor) -> float:
        """The mean silhouette of points [N, d] in their assigned clusters, by distances to their means."""
        members = F.one_hot(assignments.argmax(1), assignments.shape[1]).float()
        members = members[:, members.any(0)]
        distances = torch.cdist(points, members.T @ points / members.sum(0)[:, None])
        own, other = (distances * members).sum(1), distances.masked_fill(members > 0, torch.inf).amin(1)
        return float(((other - own) / torch.maximum(own, other)).nan_to_num(0).mean())
