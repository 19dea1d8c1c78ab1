"""The person re-identification client."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedcv import limits, losses
from fedcv.errors import require, require_non_negative, require_positive
from fedcv.module import Exportable
from fedcv.video.models.client import ClipClient
from fedcv.video.models.memory import classify, remember
from fedcv.video.retrieval import RANKINGS, ReIDScores
from fedcv.video.serving.evaluation import Scoring, reid_scores
from fedcv.video.serving.exported import exportable

_QUERIES_AT_ONCE = 256
_MOST_DIRECTIONS = 256


class ReIDClient(ClipClient):
    """Embeds a tracklet so that the same person is near, whatever the camera.

    It trains with a cosine classifier over the training identities, which all clients share, and with batch-hard
    triplets. The softmax covers only the identities in the batch, so a client leaves alone those that it never sees.

    By default the embedding builds on the frozen features, which suits a good encoder and few identities. It is
    x − A Aᵀ x plus a correction from the Transformer, where x is the features' mean. The correction starts at zero. The
    term compactness, the variance of x − A Aᵀ x within an identity, turns A to what changes while the person does not.

    With the backbone fixed, the embedding is a linear map of x. It is as wide as x, or has 256 dimensions if there are
    more training identities than that.

    With an image model as the backbone, the embedding is the features of its last layer, and half the training clips
    are mirrored. The classifier is then each client's own: running means of its people's embeddings, which stay there.

    Args:
        embedding_dim: Set it to have only the Transformer and a linear head make an embedding of this width, as
            FedCVU does. That suits hundreds of identities or more.
        nuisance_rank: The number of columns in A.
        correction: Scales the Transformer's correction.
        temperature: Divides the classifier's cosines.
        margin: The triplet loss's margin, in cosine distance.
        batch_softmax: False puts all training identities in the softmax, as FedCVU's equation 6 does.
        discriminant: Rank by a linear map of all of an image model's layers, which Discriminant finds after training.
    """

    terms = ("cross_entropy", "triplet", "compactness")
    headline_scores = ("unseen/mAP", "seen/mAP")
    class_rows = ("identities",)
    centre: Tensor
    identities: Tensor

    def __init__(
        self,
        *,
        embedding_dim: int | None = None,
        nuisance_rank: int = 64,
        correction: float = 0.02,
        temperature: float = 0.1,
        margin: float = 0.3,
        batch_softmax: bool = True,
        discriminant: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive("model", embedding_dim=embedding_dim, nuisance_rank=nuisance_rank, temperature=temperature)
        require_non_negative("model", margin=margin, correction=correction)
        require(self.on_pixels or not discriminant, "model.discriminant needs an image model as model.backbone.")
        if not self.on_pixels:
            del self.hparams["discriminant"]
        self.solves_head = discriminant or self.hparams["backbone"] == "fixed"

    def build(self, data: dict[str, Any]) -> None:
        require("protocol" in data, "ReIDClient needs a ReIDDataModule: start from --config reid.")
        require(
            self.hparams["batch_softmax"] or "identities" not in data,
            "With data.identities local, one person is several classes, which a softmax over all would push apart. "
            "Set model.batch_softmax to true.",
        )
        self.build_backbone(data, ordered=False)
        self.nuisance: Tensor | None = None
        if self.on_pixels:
            self._build_on_pixels()
        else:
            self._build_on_latents(data["latent_shape"][1])
        self.scores = ReIDScores("trapezoid" if data["protocol"] == "official" else "plain", sets=RANKINGS)

    def _build_on_latents(self, dimensions: int) -> None:
        features, asked = self.embedding_dim, self.hparams["embedding_dim"]
        if self.solves_head:
            self.embedding_dim = width = self._build_solved_head(dimensions, "data.encoder")
        else:
            self.embedding_dim = width = asked or dimensions
            self.head: nn.Module = nn.Linear(features, width, bias=False)
        if not (asked or self.solves_head):
            nn.init.zeros_(self.head.get_parameter("weight"))
            rank = max(1, min(self.hparams["nuisance_rank"], width // 4))
            self.nuisance = nn.Parameter(0.1 * torch.randn(width, rank) / width**0.5)
        self.identities = nn.Parameter(0.01 * torch.randn(self.num_classes, width))

    def _build_on_pixels(self) -> None:
        backbone: Any = self.backbone
        features, self.embedding_dim, self.head = backbone.width, backbone.widths[-1], nn.Identity()
        if self.solves_head:
            self._build_solved_head(features, "model.backbone")
            self.needs = (*self.needs, "discriminant analysis")
        elif width := self.hparams["embedding_dim"]:
            self.embedding_dim, self.head = width, nn.Linear(self.embedding_dim, width, bias=False)
        self.register_buffer("identities", torch.zeros(self.num_classes, self.embedding_dim))
        self.local_tensors = ("identities",)

    def _build_solved_head(self, features: int, source: str) -> int:
        limits.SCATTER_WIDTH.check(f"{source} (pool it further, or take fewer layers)", features)
        usual = _MOST_DIRECTIONS if self.num_classes > _MOST_DIRECTIONS else features
        width = min(features, self.hparams["embedding_dim"] or usual)
        self.register_buffer("centre", torch.zeros(features))
        self.head = nn.Linear(features, width, bias=False)
        return width

    def architecture(self) -> tuple[str, ...]:
        return (*super().architecture(), "embedding_dim")

    def forward(self, latents: Tensor) -> Tensor:
        """Unit embeddings to rank by, from any number of tokens."""
        if not self.solves_head:
            return self._trained(latents)
        features = self.backbone(latents) if self.on_pixels else self.camera_norm(latents).mean(1)
        return F.normalize(self.head(features - self.centre).float(), dim=1)

    def _trained(self, latents: Tensor) -> Tensor:
        """The unit embeddings [B, embedding_dim] that the losses act on."""
        backbone: Any = self.backbone
        features = backbone(latents := self.camera_norm(latents))
        if self.on_pixels:
            features = features[:, -backbone.widths[-1] :]
        embedding = (features if self.solves_head else self.head(features)).float()
        if self.nuisance is not None:
            embedding = self._cleaned(latents) + self.hparams["correction"] * embedding
        return F.normalize(embedding, dim=1)

    def _cleaned(self, latents: Tensor) -> Tensor:
        assert self.nuisance is not None
        features = F.normalize(latents.mean(1), dim=1) * self.embedding_dim**0.5
        return features - features @ self.nuisance @ self.nuisance.T

    def embed(self, batch: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return self._trained(batch[0]) if self.on_pixels else self(batch[0]), batch[1]

    def _cross_entropy(self, embedding: Tensor, labels: Tensor) -> Tensor:
        temperature, smoothing = self.hparams["temperature"], self.hparams["label_smoothing"]
        if self.on_pixels:
            cosines, targets = classify(self.identities, embedding, labels)
            remember(self.identities, embedding, labels)
            return losses.cross_entropy(cosines / temperature, targets, smoothing)
        in_batch = self.hparams["batch_softmax"]
        identities = F.embedding(labels, self.identities) if in_batch else self.identities
        logits = embedding @ F.normalize(identities, dim=1).T / temperature
        return (losses.cross_entropy_in_batch if in_batch else losses.cross_entropy)(logits, labels, smoothing)

    def loss_terms(self, batch: Any, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        terms = {"cross_entropy": self._cross_entropy(embedding, labels)}
        if self.loss_weights.get("triplet", 1):
            terms["triplet"] = losses.triplet(embedding, labels, self.hparams["margin"])
        if self.nuisance is not None:
            terms["compactness"] = losses.compactness(self._cleaned(self.camera_norm(batch[0])), labels)
        return terms

    def validation_step(self, batch: tuple[Tensor, ...], batch_idx: int) -> None:
        self.scores.update(self(batch[0]), *batch[1:])
        self.log("", self.scores)

    def test_step(self, batch: tuple[Tensor, ...], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def observe(self, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        return {
            "embedding": self(batch[0]),
            **dict(zip(("identities", "cameras", "query", "gallery"), batch[1:], strict=True)),
        }

    def predict(
        self,
        path: str | os.PathLike,
        gallery: str | os.PathLike | None = None,
        top: int = 10,
        camera: str | None = None,
        skip_unreadable: bool | None = None,
    ) -> dict[str, list[Any]]:
        """Each clip's ``top`` nearest clips in ``gallery``, a row for each. A clip is never matched with itself.

        Without a gallery, the clips are searched among themselves. ``camera`` is that of the clips in ``path``.
        A blank clip gets no matches.
        """
        require_positive("predict", top=top)
        queries = self.read(path, camera, skip_unreadable, tolerated=1)
        known = queries if gallery is None else self.read(gallery, None, skip_unreadable, tolerated=1)
        asked = self.apply_to(queries, self)
        held = asked if gallery is None else self.apply_to(known, self)
        places = {(clip.path.resolve(), clip.start, clip.end): row for row, clip in enumerate(known.clips)}
        found, blank = list[tuple[int, int, int, float]](), queries.unanswered()
        for start in range(0, len(asked), _QUERIES_AT_ONCE):
            cosines, rows = (asked[start : start + _QUERIES_AT_ONCE] @ held.T).topk(min(top + 1, len(held)))
            for query, nearest in enumerate(map(zip, rows.tolist(), cosines.tolist()), start):
                clip = queries.clips[query]
                itself = places.get((clip.path.resolve(), clip.start, clip.end))
                matches = [match for match in nearest if match[0] != itself and query not in blank][:top]
                found += [(query, place, *match) for place, match in enumerate(matches, 1)]
        require(len(blank) < len(asked), f"{path} holds only blank clips, which show no one to search for.")
        require(found, "There is nothing to match this clip with. Give the clips to search with --gallery.")
        query_rows, ranks, match_rows, similarity = map(list, zip(*found, strict=True))
        return {
            **queries.columns(query_rows),
            "rank": ranks,
            **known.columns(match_rows, "match_"),
            "match_label": [known.clips[row].label for row in match_rows],
            "similarity": [round(value, 4) for value in similarity],
        }

    def evaluate(
        self, path: str | os.PathLike, run_dir: str | os.PathLike | None = None, **options: Any
    ) -> dict[str, Any]:
        """The scores on labelled clips. The options are those of ``Scoring``.

        They are mAP, cmc1, cmc5, cmc10, queries and skipped, and the same under by_class and by_camera. Unless the data
        marks queries, each clip is searched for among all the others.
        """
        return reid_scores(Scoring(self, path, run_dir, **options), self.scores.average)

    def exportable(self, camera: str | None = None, with_encoder: bool | None = None) -> Exportable:
        return exportable(self, None, camera, with_encoder)
