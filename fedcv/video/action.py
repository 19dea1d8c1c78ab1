"""The action recognition client."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from fedcv import losses
from fedcv.errors import require, require_choice, require_non_negative, require_positive, require_rate
from fedcv.module import ClientModule
from fedcv.video.transformer import Norm, VideoTransformer, check_architecture

Batch = tuple[Tensor, Tensor]


class ActionClient(ClientModule):
    """A Transformer and a linear head on frozen latents. It takes its input shape and classes from the data.

    Args:
        width: The size of a token and of the embedding.
        depth: The number of blocks.
        heads: Attention heads in a block.
        mlp_ratio: The width of a block's MLP, over ``width``.
        dropout: The share of latent values dropped in training.
        norm: The type of the normalisation layers.
        optimizer: AdamW, or SGD.
        lr: The learning rate, before trainer.lr_schedule scales it.
        weight_decay: Weight decay, for the linear layers' matrices.
        momentum: SGD's momentum.
        label_smoothing: The share of each label spread over all classes.
        loss_weights: Weights by term: cross_entropy, and a callback's terms such as cv_align. The default is 1.
    """

    terms = ("cross_entropy",)
    headline_scores = ("unseen/top1", "seen/top1")

    def __init__(
        self,
        width: int = 48,
        depth: int = 12,
        heads: int = 4,
        mlp_ratio: float = 4.0,
        dropout: float = 0.2,
        norm: Norm = "layer",
        optimizer: Literal["adamw", "sgd"] = "adamw",
        lr: float = 2e-3,
        weight_decay: float = 0.05,
        momentum: float = 0.0,
        label_smoothing: float = 0.0,
        loss_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__(loss_weights)
        check_architecture(width, depth, heads, mlp_ratio, dropout, norm)
        require_choice("model", "optimizer", optimizer, ("adamw", "sgd"))
        require_positive("model", lr=lr)
        require_non_negative("model", weight_decay=weight_decay)
        require_rate("model", momentum=momentum, label_smoothing=label_smoothing)
        require(optimizer == "sgd" or not momentum, "model.momentum is for model.optimizer sgd.")
        self.save_hyperparameters()
        self.embedding_dim = width
        self.classes: list[str] = []

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def build(self, data: dict[str, Any]) -> None:
        require("latent_shape" in data, "ActionClient needs clips: start from --config clips, or a ClipDataModule.")
        self.classes, latent_shape = list(data["classes"]), data["latent_shape"]
        require(len(self.classes) > 1, f"Training needs at least two labels, and the data has only {self.classes}.")
        shape = {name: self.hparams[name] for name in ("width", "depth", "heads", "mlp_ratio", "dropout", "norm")}
        self.backbone = VideoTransformer(latent_shape[0], latent_shape[1], **shape)
        self.head = nn.Linear(self.embedding_dim, self.num_classes)
        self.top1, self.top5 = (
            MulticlassAccuracy(self.num_classes, top_k=min(k, self.num_classes), average="micro", validate_args=False)
            for k in (1, 5)
        )

    def forward(self, latents: Tensor) -> Tensor:
        """Logits [B, classes]."""
        return self.head(self.backbone(latents))

    def embed(self, batch: Batch) -> Batch:
        return self.backbone(batch[0]), batch[1]

    def loss_terms(self, batch: Batch, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"cross_entropy": losses.cross_entropy(self.head(embedding), labels, self.hparams["label_smoothing"])}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        logits = self(batch[0]).float()
        for name, metric in (("top1", self.top1), ("top5", self.top5)):
            metric.update(logits, batch[1])
            self.log(name, metric)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        matrices = {layer.weight: None for layer in self.modules() if isinstance(layer, nn.Linear)}
        groups: list[dict[str, Any]] = [
            {"params": list(matrices), "weight_decay": self.hparams["weight_decay"]},
            {"params": [p for p in self.parameters() if p not in matrices], "weight_decay": 0.0},
        ]
        if self.hparams["optimizer"] == "sgd":
            return torch.optim.SGD(groups, lr=self.hparams["lr"], momentum=self.hparams["momentum"], fused=True)
        return torch.optim.AdamW(groups, lr=self.hparams["lr"], fused=True)
