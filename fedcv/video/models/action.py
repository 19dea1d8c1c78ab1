"""The action recognition client."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy

from fedcv import limits, losses
from fedcv.engine.seeds import derive_seed
from fedcv.errors import require, require_positive, require_rate
from fedcv.module import Exportable
from fedcv.video.io.addresses import is_live
from fedcv.video.io.live import Camera
from fedcv.video.models.augment import crop_in_time, mirror_half
from fedcv.video.models.client import ClipClient
from fedcv.video.models.kernel import KernelFeatures
from fedcv.video.models.unknown import UNKNOWN, with_unknown
from fedcv.video.serving.evaluation import Scoring, action_scores
from fedcv.video.serving.exported import exportable
from fedcv.video.serving.timeline.recordings import Timeline, find_events
from fedcv.video.serving.timeline.stream import Labeller
from fedcv.video.serving.timeline.watch import watch

Batch = tuple[Tensor, Tensor]


class ActionClient(ClipClient):
    """A Transformer and a linear head on frozen latents. It takes its input shape and classes from the data.

    A labelled clip trains with cross-entropy, and with CV-Align if that callback is there. A clip without a label
    trains with H²-FedMVC's two terms, on two random crops in time. The contrastive term draws the crops together. The
    leader term pulls both to the class prototype that is nearest their mean, if that is clearly the nearest. The
    prototypes are CV-Align's, which only labelled clips shape, or else the rows of the head. In ``loss_weights``, the
    terms are named cross_entropy, contrastive and leader.

    Args:
        crop: A training clip is a random stretch of at least this share of its length.
        mirror: Mirror half the training clips. It needs an encoder that can, and classes without a left or a right.
        temperature: Divides the cosines in the contrastive and leader terms.
        confidence: The share of the softmax over prototypes that the nearest needs, for the leader term.
        random_features: How many Fourier features the backbone fixed has. With 0, the model is linear in the latents.
    """

    terms = ("cross_entropy", "contrastive", "leader")
    headline_scores = ("unseen/top1", "seen/top1")
    CLASS_MEANS = ("class_means.values", "class_means.counts")
    class_rows = ("head.weight", "head.bias", *CLASS_MEANS)
    class_means: tuple[Tensor, ...] = ()
    """If ridge regression made the model: each class's mean features [K, D], and how many clips it had [K]."""
    UNKNOWN_RULE = "unknown.rule"
    unknown_rule: Tensor | None = None
    """If the model can answer unknown, the ``rule`` of ``with_unknown``."""
    prototypes: Tensor
    mirror_order: Tensor

    def __init__(
        self,
        *,
        crop: float = 0.7,
        mirror: bool = False,
        temperature: float = 0.2,
        confidence: float = 0.7,
        random_features: int = 2048,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(0 < crop <= 1, f"model: crop must be above 0 and at most 1, not {crop}.")
        require_positive("model", temperature=temperature)
        require_rate("model", confidence=confidence)
        even = random_features >= 0 and random_features % 2 == 0
        require(even, f"model: random_features must be even and at least 0, not {random_features}.")

    def build(self, data: dict[str, Any]) -> None:
        require("protocol" not in data, "The data is for re-identification: use --model fedcv.video.ReIDClient.")
        self.build_backbone(data, ordered=True)
        require(
            "mirror_order" in data or self.on_pixels or not self.hparams["mirror"],
            "model.mirror needs an encoder with a mirror_order, such as FlowEncoder. Set it to false.",
        )
        if self.hparams["backbone"] == "fixed":
            self._fix_backbone(data)
        self.head = nn.Linear(self.embedding_dim, self.num_classes)
        self.register_buffer("mirror_order", torch.tensor(data.get("mirror_order", [0])), persistent=False)
        self.register_buffer("prototypes", torch.zeros(self.num_classes, self.embedding_dim), persistent=False)
        self.top1, self.top5 = (
            MulticlassAccuracy(self.num_classes, top_k=min(k, self.num_classes), average="micro", validate_args=False)
            for k in (1, 5)
        )

    def _fix_backbone(self, data: dict[str, Any]) -> None:
        count, (tokens, dimensions) = self.hparams["random_features"], data["latent_shape"]
        what = "model.random_features and the latents' width, times the classes"
        limits.HEAD_WEIGHTS.check(what, (count + dimensions if count else tokens * dimensions) * self.num_classes)
        order = data["mirror_order"] if self.hparams["mirror"] else None
        how = count, self.hparams["crop"], order, data.get("parts"), data.get("groups")
        self.backbone = KernelFeatures(data["latent_shape"], *how)
        self.embedding_dim = sum(self.backbone.widths)

    def architecture(self) -> tuple[str, ...]:
        fixed = ("random_features", "crop", "mirror") if self.hparams["backbone"] == "fixed" else ()
        return (*super().architecture(), *fixed)

    def extras(self) -> dict[str, Tensor]:
        rule = {} if self.unknown_rule is None else {self.UNKNOWN_RULE: self.unknown_rule}
        return super().extras() | dict(zip(self.CLASS_MEANS, self.class_means, strict=False)) | rule

    def load_extras(self, tensors: dict[str, Tensor]) -> None:
        super().load_extras(tensors)
        self.class_means = tuple(tensors[name] for name in self.CLASS_MEANS if name in tensors)
        self.unknown_rule = tensors.get(self.UNKNOWN_RULE)

    def new_rows(self, name: str, known: Tensor) -> Tensor:
        """In a regression, zero. Otherwise the known classes' mean, moved in a direction that follows from its name.

        The move is twice as long as theirs are from that mean. Without it, the backbone is slow to give the class room.
        """
        mean = known.mean(0).expand(self.num_classes, *known.shape[1:])
        if self.hparams["backbone"] == "fixed" or known.ndim == 1:
            return mean * (self.hparams["backbone"] != "fixed")
        generators = (torch.Generator().manual_seed(derive_seed(label)) for label in self.classes)
        directions = F.normalize(torch.stack([torch.randn(known.shape[1], generator=g) for g in generators]), dim=1)
        return mean + 2 * (known - mean[0]).norm(dim=1).mean() * directions

    @property
    def kernel(self) -> KernelFeatures:
        """The backbone, if it is fixed."""
        assert isinstance(self.backbone, KernelFeatures)
        return self.backbone

    def forward(self, latents: Tensor) -> Tensor:
        """Logits [B, classes]."""
        return self.head(self.backbone(self.camera_norm(latents)))

    @property
    def answers(self) -> list[str]:
        """The classes, and then unknown if the model can say so."""
        return self.classes + [UNKNOWN] * (self.unknown_rule is not None)

    def answer(self, latents: Tensor) -> Tensor:
        """Logits [B, answers]."""
        if self.unknown_rule is None:
            return self(latents)
        features = self.backbone(self.camera_norm(latents))
        logits = self.head(features).float()
        stored = (part.to(features) for part in (*self.class_means, self.unknown_rule))
        with torch.autocast(features.device.type, enabled=False):
            return with_unknown(features[:, : self.kernel.widths[0]], logits, *stored)

    def embed(self, batch: Batch) -> Batch:
        return self.backbone(self.camera_norm(batch[0])), batch[1]

    def take_prototypes(self, prototypes: Tensor) -> None:
        self.prototypes.copy_(prototypes)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        latents, labels = batch
        # Every client takes the same path, with masks, so that labelled and unlabelled ones can be stacked.
        copies = 2 if self.description.get("unlabelled") else 1
        embedding, *second = self.backbone(self._augmented(self.camera_norm(latents).repeat(copies, 1, 1))).chunk(
            copies
        )
        terms = self.loss_terms(batch, embedding, labels)
        terms |= self._unlabelled_terms(embedding, second[0], labels < 0) if second else {}
        return {"loss": self.weigh_terms(terms, len(labels)), "embedding": embedding, "labels": labels}

    def loss_terms(self, batch: Batch, embedding: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"cross_entropy": losses.cross_entropy(self.head(embedding), labels, self.hparams["label_smoothing"])}

    def _augmented(self, latents: Tensor) -> Tensor:
        if self.on_pixels:  # the backbone does it
            return latents
        latents = crop_in_time(latents, self.hparams["crop"]) if self.hparams["crop"] < 1 else latents
        return mirror_half(latents, self.mirror_order) if self.hparams["mirror"] else latents

    def _unlabelled_terms(self, one: Tensor, other: Tensor, unlabelled: Tensor) -> dict[str, Tensor]:
        temperature = self.hparams["temperature"]
        with torch.no_grad():
            centres = torch.where(self.prototypes.any(), self.prototypes, self.head.weight)
            cosines = F.normalize((one + other).float(), dim=1) @ F.normalize(centres, dim=1).T
            share, nearest = (cosines / temperature).softmax(1).max(1)
        sure = (unlabelled & (share > self.hparams["confidence"])).float()
        return {
            "contrastive": losses.contrastive(one, other, temperature, weights=unlabelled.float()),
            "leader": losses.leader(torch.cat([one, other]), centres, temperature, nearest.repeat(2), sure.repeat(2)),
        }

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
        self,
        path: str | os.PathLike,
        top: int = 1,
        camera: str | None = None,
        skip_unreadable: bool | None = None,
        unknown: bool = True,
    ) -> dict[str, list[Any]]:
        """Each clip's ``top`` likeliest labels, a row for each, with their shares of the softmax.

        A blank or motionless clip gets the empty label, with the confidence 0. Without ``unknown``, a clip that is far
        from all classes still gets the likeliest of them.
        """
        require_positive("predict", top=top)
        footage, top = self.read(path, camera, skip_unreadable, tolerated=1), min(top, self.num_classes)
        confidence, chosen = self.apply_to(footage, self.answer if unknown else self).softmax(1).topk(top)
        names = [*self.answers, ""]
        empty = list(footage.unanswered([names[number] for number in chosen[:, 0].tolist()]))
        confidence[empty], chosen[empty] = 0, len(self.answers)
        return {
            **footage.columns([row for row in range(len(chosen)) for _ in range(top)]),
            "rank": list(range(1, top + 1)) * len(chosen),
            "label": [names[number] for number in chosen.flatten().tolist()],
            "confidence": [round(value, 4) for value in confidence.flatten().tolist()],
        }

    def timeline(
        self,
        path: str | os.PathLike,
        windows: Sequence[float] | None = None,
        threshold: float | None = None,
        camera: str | None = None,
        frame_rate: float | None = None,
        **options: Any,
    ) -> Timeline:
        """The events in untrimmed recordings. A file that cannot be read is named in the result's ``faults``.

        The result also has ``columns()``, with a row for each event, and ``draw(file)``. A private model has noted no
        windows or threshold, nor has the server's copy from real sites. A model of features cannot make a timeline.

        Args:
            path: A recording, a folder of them, or a manifest.
            windows: The windows' lengths in seconds. By default, those below which 10, 50 and 90% of the training clips
                lie; or else 1.5, 2.5 and 4.
            threshold: The least confidence of a window. By default, what 95% of the rightly labelled validation clips
                reach, or else one over the root of the number of classes; but at most 0.5.
            camera: The camera of all the recordings, for a calibrated model.
            frame_rate: Frames a second, for folders of frames.
            options: ``unknown``, ``by_track`` and ``detector``, as for ``fedcv predict``.
        """
        require(not is_live(path), "timeline is for recordings. For a stream or a device, use watch.")
        return find_events(Labeller(self, windows, threshold, **options), Path(path).expanduser(), camera, frame_rate)

    def watch(
        self, address: str, seconds: float | None = None, camera: str | None = None, **options: Any
    ) -> Iterator[dict[str, Any]]:
        """The events of a stream or a device as they end, with its gaps and dropped frames, as JSON values.

        A camera that cannot be reached at the start is an error. Later, a break or five seconds of silence makes it
        connect again until that works. It stops after ``seconds``, if those are given. The other arguments are those of
        ``timeline``.
        """
        require_positive("predict", seconds=seconds)
        source, labeller = Camera(address), Labeller(self, **options)
        with self.at_camera(str(camera or "")):
            yield from watch(labeller, source, seconds)

    def evaluate(
        self, path: str | os.PathLike, run_dir: str | os.PathLike | None = None, **options: Any
    ) -> dict[str, Any]:
        """The scores on labelled clips, as ``fedcv evaluate --json`` prints them.

        They are ``top1``, ``top5``, ``clips`` and, if the model can say so, the share ``called_unknown``; the same in
        ``by_class`` and ``by_camera``; the ``unknown_labels`` with their counts; and any ``empty`` clips.

        Args:
            path: Any layout that ``fit`` reads, or label/clip folders.
            run_dir: The model's run. With it, clips are scored as that run scored its own, under ``seen/`` and
                ``unseen/`` too. If the run calibrated unseen cameras on their test clips, so does this.
            options: ``camera``, ``split``, ``subjects``, ``calibrate`` and ``skip_unreadable``, as for the command.
        """
        return action_scores(Scoring(self, path, run_dir, **options))

    def exportable(
        self, camera: str | None = None, with_encoder: bool | None = None, unknown: bool = True
    ) -> Exportable:
        return exportable(self, self.answers if unknown else self.classes, camera, with_encoder)
