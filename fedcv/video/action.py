"""The action recognition client."""

import os
from typing import Any

from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from fedcv import losses
from fedcv.errors import require, require_positive
from fedcv.video.client import ClipClient

Batch = tuple[Tensor, Tensor]


class ActionClient(ClipClient):
    """A Transformer and a linear head on frozen latents. It takes its input shape and classes from the data."""

    terms = ("cross_entropy",)
    headline_scores = ("unseen/top1", "seen/top1")

    def build(self, data: dict[str, Any]) -> None:
        require("protocol" not in data, "The data is for re-identification: use --model fedcv.video.ReIDClient.")
        self.build_backbone(data, ordered=True)
        self.head = nn.Linear(self.embedding_dim, self.num_classes)
        self.top1, self.top5 = (
            MulticlassAccuracy(self.num_classes, top_k=min(k, self.num_classes), average="micro", validate_args=False)
            for k in (1, 5)
        )

    def forward(self, latents: Tensor) -> Tensor:
        """Logits [B, classes]."""
        return self.head(self.backbone(self.camera_norm(latents)))

    def embed(self, batch: Batch) -> Batch:
        return self.backbone(self.camera_norm(batch[0])), batch[1]

    def loss_terms(self, batch: Batch, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"cross_entropy": losses.cross_entropy(self.head(embedding), labels, self.hparams["label_smoothing"])}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits = self(batch[0]).float()
        for name, metric in (("top1", self.top1), ("top5", self.top5)):
            metric.update(logits, batch[1])
            self.log(name, metric)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def observe(self, batch: Batch) -> dict[str, Tensor]:
        embedding, labels = self.embed(batch)
        return {"embedding": embedding, "predicted": self.head(embedding).argmax(1), "labels": labels}

    def predict(
        self, path: str | os.PathLike, top: int = 1, camera: str | None = None, skip_unreadable: bool = False
    ) -> dict[str, list[Any]]:
        """Each clip's ``top`` likeliest labels, a row for each, with their shares of the softmax."""
        require_positive("predict", top=top)
        footage, top = self.read(path, camera, skip_unreadable), min(top, self.num_classes)
        confidence, chosen = self.apply_to(footage, self).softmax(1).topk(top)
        return {
            **footage.columns([row for row in range(len(chosen)) for _ in range(top)]),
            "rank": list(range(1, top + 1)) * len(chosen),
            "label": [self.classes[number] for number in chosen.flatten().tolist()],
            "confidence": [round(value, 4) for value in confidence.flatten().tolist()],
        }
