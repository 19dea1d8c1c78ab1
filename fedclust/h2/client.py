"""The client of H²-FedMVC and of its predecessor FMCSC."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedclust.data.batches import Batch
from fedclust.h2.mixture import Mixture
from fedclust.models.autoencoders import ViewModel
from fedclust.models.client import ClusterClient
from fedcv import Tensors, losses
from fedcv.errors import require, require_choice, require_positive

PRETRAIN, CONTRAST, LEADER, GATE = PHASES = ("pretrain", "contrast", "leader", "gate")
EXPERTS = "experts."
"""In an exported model, the start of the names of the experts' tensors."""


class AutoencoderClient(ClusterClient):
    """V + 1 models of autoencoders and heads: ``joint`` for samples with several views, and ``single[v]`` for one.

    What it trains depends on the name of the phase:

    - pretrain: reconstruction, with the joint model's autoencoders.
    - contrast: a multi-view client adds feature contrast, and trains each single-view model to give the joint model's
      h from that view alone (the helper). A single-view client trains its view's model.
    - leader: the same, and a multi-view client adds the leader loss.
    - gate: only the mixture's gate and head.

    The helper's loss is the squared distance to h. The leader loss is a softmax over the shared centres, at the
    temperature of feature contrast. Heads start at a tenth of PyTorch's default size, or the paper's rate and schedule
    would barely move them.

    Args:
        num_clusters: How many clusters. By default, as many as the data has classes.
        hidden: The encoder's hidden layers. The decoder mirrors them.
        width: The width of z and of h.
        head_width: The hidden layer of the heads.
        temperature: Divides the cosines in feature contrast.
        leader_temperature: Divides the cosines in the leader loss.
        lr: Adam's learning rate.
        gate_lr: Its rate for the mixture's gate and head.
        loss_weights: Weights by term: reconstruction, contrastive, helper, leader, and callbacks' terms.
    """

    terms = ("reconstruction", "contrastive", "helper", "leader")

    def __init__(
        self,
        num_clusters: int | None = None,
        hidden: tuple[int, ...] = (500, 500, 2000),
        width: int = 15,
        head_width: int = 256,
        temperature: float = 0.6,
        leader_temperature: float = 0.6,
        lr: float = 1e-4,
        gate_lr: float = 3e-3,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__(num_clusters, leader_temperature, loss_weights)
        require_positive("model", width=width, head_width=head_width, hidden=min(hidden, default=1), lr=lr)
        require_positive("model", temperature=temperature, leader_temperature=leader_temperature, gate_lr=gate_lr)
        self.save_hyperparameters()
        self.experts: dict[int, Tensors] = {}
        """The frozen experts by client id, in the model that a run ends with."""
        self.expert_features: Tensors = {}
        """At a site, which keeps no experts: what ``consult`` gave for all its samples."""

    def build_layers(self, data: dict[str, Any]) -> int:
        shape = (self.hparams["hidden"], self.hparams["width"], self.hparams["head_width"])
        self.joint = ViewModel(dict(enumerate(self.widths)), *shape)
        self.single = nn.ModuleList()
        for view in range(len(self.widths)):
            self.single.append(model := copy.deepcopy(self.joint))
            model.heads.clear()
            for layers in (model.encoders, model.decoders, model.inputs):
                for other in set(layers) - {str(view)}:
                    del layers[other]
        self.mixture = Mixture(data["clients"], shape[1], self.num_clusters)
        return shape[1]

    def is_multi_view(self, views: Collection[int]) -> bool:
        return len(views) >= min(2, len(self.widths))

    def own_model(self, views: Collection[int]) -> str:
        """The name of the model that a client with these views trains as its own."""
        return "joint" if self.is_multi_view(views) else f"single.{min(views)}"

    def parts(self, views: Collection[int], phase: str) -> tuple[list[str], list[str]]:
        require_choice("trainer.phases", "a phase's name", phase, PHASES)

        def layers(model: str, of: Collection[int], *kinds: str) -> list[str]:
            return [f"{model}.{kind}.{view}" for kind in kinds for view in of]

        if phase == PRETRAIN:
            return layers("joint", views, "encoders", "decoders"), []
        models = {f"single.{view}": [view] for view in views} | {self.own_model(views): list(views)}
        embedding = [name for m, of in models.items() for name in (*layers(m, of, "encoders", "inputs"), f"{m}.common")]
        if phase == GATE:
            return ["mixture"], embedding
        kinds = ("decoders", "heads") if self.is_multi_view(views) else ("decoders",)
        return embedding + layers(self.own_model(views), views, *kinds), []

    def represent(self, views: dict[int, Tensor], present: Tensor) -> Tensor:
        several = present.sum(1) >= min(2, len(self.widths))
        if torch.compiler.is_exporting():  # a graph cannot choose its rows
            singles = [self.single[view]({view: x}, present) * present[:, view, None] for view, x in views.items()]
            return torch.where(several[:, None], self.joint(views, present), torch.stack(singles).sum(0))
        embedding = torch.zeros(len(present), self.embedding_dim, device=present.device)
        if several.any():
            embedding[several] = self.joint({view: x[several] for view, x in views.items()}, present[several])
        for view, values in views.items():
            if (alone := present[:, view] & ~several).any():
                embedding[alone] = self.single[view]({view: values[alone]}, present[alone])
        return embedding

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        phase, present = self.trainer.phase.name, batch.present  # type: ignore[attr-defined]
        if phase == GATE:
            require(self.expert_features, "The gate phase needs experts: add MixtureOfExperts to trainer.callbacks.")
            return {"loss": torch.zeros((), device=self.device)}
        views = self.scaled(batch)
        model = self.get_submodule("joint" if phase == PRETRAIN else self.own_model(views))
        assert isinstance(model, ViewModel)
        codes = model.encode(views)
        errors = {view: (model.decoders[str(view)](codes[view]) - x).square().mean(1) for view, x in views.items()}
        terms = {"reconstruction": sum(_mean_of(errors[view], present[:, view]) for view in views)}
        if phase == PRETRAIN:
            return {"loss": self.weigh_terms(terms, len(present))}

        embedding = model.fuse(codes, present)
        if model is self.joint:
            terms |= self._multi_view_terms(views, codes, embedding, present, phase == LEADER)
        loss = self.weigh_terms(terms, len(present))
        return {"loss": loss, "embedding": embedding, "labels": batch.labels, "codes": codes}

    def _multi_view_terms(
        self, views: dict[int, Tensor], codes: dict[int, Tensor], embedding: Tensor, present: Tensor, lead: bool
    ) -> dict[str, Any]:
        """Masks stand in for indexing, so that clients can be stacked, and a GPU is not waited for."""
        clusters = (embedding @ self.centres.T).argmax(1)
        terms: dict[str, Any] = dict.fromkeys(("contrastive", "helper", *(("leader",) if lead else ())), 0)
        for view, values in views.items():
            has = present[:, view]
            own = self.joint.heads[str(view)](codes[view])
            terms["contrastive"] += losses.contrastive(embedding, own, self.hparams["temperature"], False, among=has)
            alone = self.single[view]({view: values}, present)
            terms["helper"] += _mean_of((alone - embedding.detach()).square().sum(1), has)
            if lead:
                terms["leader"] += losses.leader(own, self.centres, self.temperature, clusters.where(has, -1))
        return terms

    def configure_optimizers(self) -> torch.optim.Optimizer:
        gating = self.trainer.phase.name == GATE  # type: ignore[attr-defined]
        return torch.optim.Adam(self.parameters(), lr=self.hparams["gate_lr" if gating else "lr"], fused=True)

    def consult(self, experts: Mapping[int, Tensors], batch: Batch) -> Tensors:
        """Every expert's h as "features" [B, E, d], and "usable" [B, E]: whether it knows a view that a sample has.

        An expert is tensors named as in a ``ViewModel``, for the views that its client holds.
        """
        views, shape = self.scaled(batch), (batch.rows.shape[0], self.mixture.gate.out_features)
        features = torch.zeros(*shape, self.embedding_dim, device=self.device)
        usable = torch.zeros(shape, dtype=torch.bool, device=self.device)
        for number, expert in experts.items():
            if known := {view: x for view, x in views.items() if f"inputs.{view}.weight" in expert}:
                weights = {name: tensor.to(self.device, torch.float32) for name, tensor in expert.items()}
                features[:, number] = torch.func.functional_call(self.joint, weights, (known, batch.present))
                usable[:, number] = batch.present[:, list(known)].any(1)
        return {"features": features, "usable": usable}

    def forward(self, batch: Batch) -> Tensor:
        nearest = super().forward(batch)
        if not self.mixture.top_k:
            return nearest
        said = self._said(batch)
        return torch.where(said["usable"].any(1, keepdim=True), self.mixture(**said).float(), nearest)

    def observe(self, batch: Batch) -> dict[str, Tensor]:
        return super().observe(batch) | (
            {"experts": self.mixture.route(**self._said(batch))} if self.mixture.top_k else {}
        )

    def _said(self, batch: Batch) -> Tensors:
        features = {name: tensor[batch.rows] for name, tensor in self.expert_features.items()}
        return features or self.consult(self.experts, batch)

    def inherit(self, tensors: Tensors, data: dict[str, Any]) -> Tensors:
        """Experts and their gate belong to the clients of one run."""
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(EXPERTS)}
        return kept | self.mixture.state_dict(prefix="mixture.")

    def extras(self) -> Tensors:
        return {f"{EXPERTS}{number}.{name}": t for number, expert in self.experts.items() for name, t in expert.items()}

    def load_extras(self, tensors: Tensors) -> None:
        self.experts, self.expert_features = {}, {}
        for name, tensor in tensors.items():
            number, _, inner = name.removeprefix(EXPERTS).partition(".")
            self.experts.setdefault(int(number), {})[inner] = tensor


def _mean_of(values: Tensor, chosen: Tensor) -> Tensor:
    return (values.float() * chosen).sum() / chosen.sum().clamp(min=1)
