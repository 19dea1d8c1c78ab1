"""Video models of transformers."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedcv.errors import listing, require
from fedcv.video.encoders.focus import zoomed
from fedcv.video.encoders.pretrained import Pretrained, normalised

_PROCESSORS = {"xclip": "preprocessor_config.json", "vjepa2": "video_preprocessor_config.json"}


class VideoEncoder(Pretrained):
    """A video model of transformers, X-CLIP or V-JEPA 2, on frames prepared as its own processor prepares them.

    A token is X-CLIP's class token for one frame, which has attended to the other frames; or the mean of V-JEPA 2's
    patches for one pair of frames.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        frames: Frames taken from a clip. X-CLIP takes as many as it was trained on, and V-JEPA 2 any even number.
        size: The height and width that the model was trained on.
        stretch: Stretch the whole frame to that size, in place of the model's own centre crop.
        batch_size: Clips encoded at once.
        device: By default CUDA if there is one, or else the CPU.
    """

    libraries = ("transformers",)

    def __init__(
        self,
        name: str = "microsoft/xclip-base-patch32",
        frames: int = 8,
        size: tuple[int, int] = (224, 224),
        stretch: bool = False,
        batch_size: int = 4,
        device: str | None = None,
    ) -> None:
        super().__init__(name, frames, size, batch_size, device)
        self.stretch = stretch

    @cached_property
    def _model(self) -> tuple[Any, dict[str, Any]]:
        """The model's visual part, and its processor's settings."""
        with self._loading("transformers") as transformers:
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
            kind, where = config.model_type, f"data.encoder: {self.name}"
            require(kind in _PROCESSORS, f"{where} is a {kind}. VideoEncoder reads {listing(_PROCESSORS)}.")
            if kind == "xclip":
                side, wanted = config.vision_config.image_size, config.vision_config.num_frames
                require(self.frames == wanted, f"{where} takes {wanted} frames, not {self.frames}.")
            else:
                side, step = config.crop_size, config.tubelet_size
                require(self.frames % step == 0, f"{where} takes a multiple of {step} frames, not {self.frames}.")
            self._check_size(side)
            model, settings = self._load(transformers, _PROCESSORS[kind])
        return getattr(model, "vision_model", model).eval().to(self._device), settings

    def _check_size(self, side: int) -> None:
        wanted = f"data.encoder: {self.name} takes the size [{side}, {side}]"
        require(tuple(self.size) == (side, side), f"{wanted}, not {self.size}.")

    def centre_crop(self) -> float | None:
        if self.stretch:
            return None
        resized = self._model[1].get("size", self.size[0])
        return self.size[0] / (resized.get("shortest_edge", self.size[0]) if isinstance(resized, dict) else resized)

    def encode(self, clips: Tensor) -> Tensor:
        model, settings = self._model
        pixels = normalised(clips.to(self._device), settings).permute(0, 1, 4, 2, 3)
        if model.config.model_type == "vjepa2":
            patches = model(pixels, skip_predictor=True).last_hidden_state
            return patches.unflatten(1, (self.frames // model.config.tubelet_size, -1)).mean(2)
        return model(pixels.flatten(0, 1)).pooler_output.unflatten(0, clips.shape[:2])


class ZoomEncoder(VideoEncoder):
    """A video model on the square of a scene in which most moves. People are small in a whole frame.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        frames: Frames taken from a clip. X-CLIP takes as many as it was trained on, and V-JEPA 2 any even number.
        size: The height and width that whole frames are resized to, before the square is cut out.
        batch_size: Clips encoded at once.
        device: By default CUDA if there is one, or else the CPU.
    """

    def __init__(
        self,
        name: str = "microsoft/xclip-base-patch32",
        frames: int = 8,
        size: tuple[int, int] = (360, 576),
        batch_size: int = 4,
        device: str | None = None,
    ) -> None:
        super().__init__(name, frames, size, True, batch_size, device)
        require(min(size) >= 32, f"ZoomEncoder: size must be at least 32, not {size}.")

    def _check_size(self, side: int) -> None:
        """The square is resized to it, so any will do."""

    def encode(self, clips: Tensor) -> Tensor:
        config = self._model[0].config
        side = config.crop_size if config.model_type == "vjepa2" else config.image_size
        return super().encode(torch.stack([zoomed(clip, side) for clip in clips.to(self._device)]))
