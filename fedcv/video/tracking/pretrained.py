"""An object detector of transformers, as a detector of people."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedcv.errors import require
from fedcv.video.encoders.pretrained import Pretrained, normalised
from fedcv.video.io.decode import Size
from fedcv.video.tracking.people import Person, shared_area, sides

_LEAST = 0.3  # the confidence of a box
_SAME = 0.7  # two boxes with more IoU are one person
_SMALLEST = 480  # pixels on a frame's shorter side
_FROM_TIMM = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{rf"model\.layer{n + 1}\.": f"model.encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}
"""DETR's published weights name a ResNet-50 of timm. It is the same network as that of transformers."""


class PretrainedDetector(Pretrained):
    """``name`` is a model with the class person, such as DETR, on the Hugging Face hub or in a folder."""

    option, preview = "--detector", 0.0

    def __init__(self, name: str, device: str | None = None) -> None:
        super().__init__(name, 1, (1, 1), 1, device)
        with self._loading("transformers") as transformers:
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            people = [number for number, label in config.id2label.items() if label.lower() == "person"]
            require(people, f"--detector: {name} has no class person. Give a model that detects objects, or motion.")
            options: dict[str, Any] = {"config": config}
            if getattr(getattr(config, "backbone_config", None), "backbone", "") == "resnet50" and not config.dilation:
                config.backbone_config = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
                options["key_mapping"] = _FROM_TIMM
            model, self._settings = self._load(
                transformers, "preprocessor_config.json", "AutoModelForObjectDetection", **options
            )
        self._model, self._person = model.eval().to(self._device), people[0]

    def frame_size(self, height: int, width: int) -> Size:
        """A model's fixed size; or else the frame's own, within the sizes that the model takes."""
        wanted = self._settings.get("size")
        wanted = wanted if isinstance(wanted, dict) else {"shortest_edge": wanted or 800}
        if "height" in wanted:
            return wanted["height"], wanted["width"]
        short = min(max(min(height, width), _SMALLEST), wanted.get("shortest_edge", 800))
        scale = min(short / min(height, width), wanted.get("longest_edge", 1333) / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def start(self, frames: Sequence[np.ndarray]) -> None:
        pass

    @torch.no_grad()
    def detect(self, frame: np.ndarray, time: float, people: Sequence[Person]) -> np.ndarray:
        pixels = normalised(torch.tensor(frame, device=self._device), self._settings)
        output = self._model(pixel_values=pixels[None].permute(0, 3, 1, 2))
        logits = output.logits[0]
        has_none = logits.shape[1] > self._model.config.num_labels  # a class for no object, under a softmax
        confidences = (logits.softmax(1) if has_none else logits.sigmoid())[:, self._person].cpu().numpy()
        middles, lengths = output.pred_boxes[0].cpu().numpy().reshape(-1, 2, 2).swapaxes(0, 1)
        boxes = np.hstack([middles - lengths / 2, middles + lengths / 2]).clip(0, 1) * np.tile(frame.shape[1::-1], 2)
        found = np.zeros((0, 5))
        for row in np.argsort(-confidences)[: np.count_nonzero(confidences >= _LEAST)]:
            shared, area = shared_area(boxes[row], found), sides(boxes[row]).prod()
            if area >= 1 and (shared <= _SAME * (area + sides(found).prod(1) - shared)).all():
                found = np.vstack([found, [*boxes[row], confidences[row]]])
        return found
