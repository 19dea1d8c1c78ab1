"""Image models of transformers, frame by frame."""

import inspect
import math
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import FedCVError, listing, require
from fedcv.video.encoders.pretrained import Pretrained, normalised

_OTHER_COLOURS = ("do_flip_channel_order", "do_flip_channels", "rescale_offset", "include_top")
_IMAGES_AT_ONCE = 64


class ImageEncoder(Pretrained):
    """Any image model of transformers, frame by frame. A token is one frame.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        layers: Whose outputs are joined: 0 is the patch embedding, n is block n, and −1 the model's final output.
        pooling: Rows and columns that a frame's patches are averaged down to, or cls for the class token.
        frames: Frames taken from a clip.
        size: The height and width that they are resized to.
        batch_size: Clips encoded at once.
        device: By default CUDA if there is one, or else the CPU.
    """

    libraries = ("transformers",)

    def __init__(
        self,
        name: str = "facebook/dinov2-small",
        layers: tuple[int, ...] = (-1,),
        pooling: tuple[int, int] | Literal["cls"] = (1, 1),
        frames: int = 8,
        size: tuple[int, int] = (224, 224),
        batch_size: int = 8,
        device: str | None = None,
    ) -> None:
        super().__init__(name, frames, size, batch_size, device)
        require(layers, "ImageEncoder: layers is empty.")
        require(pooling == "cls" or min(pooling) > 0, f"ImageEncoder: pooling must be above 0, not {pooling}.")
        self.layers, self.pooling = layers, pooling

    @cached_property
    def _model(self) -> tuple[Any, dict[str, Any]]:
        """The model, and its processor's settings."""
        with self._loading("transformers") as transformers:
            model, settings = self._load(transformers, "preprocessor_config.json")
        model = getattr(model, "vision_model", model)
        require(model.main_input_name == "pixel_values", f"{self.option}: {self.name} is not an image model.")
        if model.config.model_type == "vit_mae":
            model.config.mask_ratio = 0.0
        if model.config.model_type == "resnet" and 0 <= min(self.layers) <= max(self.layers) <= len(
            model.config.depths
        ):
            del model.encoder.stages[max(self.layers) :]  # nothing reads them
        return model.eval().to(self._device), settings

    @cached_property
    def _colours(self) -> Tensor:
        """[4, 3]: what the model's own processor makes of black, and what a full red, green and blue each add to that.

        Processors scale, shift and reorder channels, so that says all that they do to a colour.
        """
        pure, settings = 255 * torch.cat([torch.zeros(1, 3), torch.eye(3)]), self._model[1]
        name = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
        name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")
        with self._loading("transformers") as transformers:
            if (kind := getattr(transformers, f"{name}Pil", None)) is None:  # any other needs torchvision
                unknown = [key for key in _OTHER_COLOURS if settings.get(key)]
                require(
                    not unknown,
                    f"{self.option}: {self.name} asks for {listing(unknown)}, and names no processor that does it.",
                )
                found = normalised(pure, settings)
            else:
                images = [Image.new("RGB", (64, 64), tuple(colour)) for colour in pure.int().tolist()]
                pixels = kind.from_dict(settings)(images, return_tensors="pt")["pixel_values"]
                found = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].float()
        return torch.cat([found[:1], found[1:] - found[0]]).to(self._device)

    def whole(self) -> tuple[Any, Tensor]:
        """The model and its colours, for a backbone that starts from them."""
        return self._model[0], self._colours

    def differs_from_first_release(self) -> bool:
        with suppress(FedCVError):  # without the model there are only those latents
            model, settings = self._model
            orange = torch.tensor([255.0, 128, 0])
            same = torch.allclose(self._scaled(orange).cpu(), normalised(orange, settings), atol=1e-3)
            return model.config.model_type == "vit_mae" or not same
        return False

    def _scaled(self, pixels: Tensor) -> Tensor:
        return self._colours[0] + (pixels.to(self._device) / 255) @ self._colours[1:]

    def encode(self, clips: Tensor) -> Tensor:
        images = clips.flatten(0, 1)
        new = F.pad((images[1:] != images[:-1]).flatten(1).any(1), (1, 0), value=True)  # a short clip repeats frames
        features = torch.cat([self._encode(part) for part in images[new].split(_IMAGES_AT_ONCE)])
        return features[new.cumsum(0) - 1].unflatten(0, clips.shape[:2])

    def _encode(self, images: Tensor) -> Tensor:
        model, pixels = self._model[0], self._scaled(images).permute(0, 3, 1, 2)
        try:
            output = model(pixels, output_hidden_states=True, **call_options(model, images))
        except (ValueError, RuntimeError) as error:
            raise FedCVError(f"data.encoder: {self.name} failed on frames of size {self.size}: {error}") from error
        states = [*output.hidden_states, output.last_hidden_state]
        require(
            all(-1 <= layer < len(states) - 1 for layer in self.layers),
            f"data.encoder: the layers of {self.name} are 0 to {len(states) - 2}, and −1, not {listing(self.layers)}.",
        )
        return torch.cat([self._pool(states[layer]) for layer in self.layers], 1)

    def _pool(self, state: Tensor) -> Tensor:
        places = feature_map(state, self._model[0], self.size, f"data.encoder: {self.name}")
        if self.pooling != "cls":
            return F.adaptive_avg_pool2d(places, self.pooling).flatten(1)
        require(places.numel() < state.numel(), f"data.encoder: {self.name} has no class token. Pool with [1, 1].")
        return state[:, 0]


def feature_map(state: Tensor, model: Any, size: tuple[int, int], who: str) -> Tensor:
    """A layer's output as [N, C, h, w], whether it is that already, or tokens [N, extra + h · w, C]."""
    if state.ndim == 4:
        return state
    rows, columns = _patch_grid(getattr(model.config, "patch_size", None), size, state.shape[1], who)
    return state[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))


def _patch_grid(patch: object, size: tuple[int, int], tokens: int, who: str) -> tuple[int, int]:
    """A plain ViT cuts whole patches. A hierarchical model pads them, and halves the grid at each stage."""
    require(isinstance(patch, int), f"{who} does not say how its tokens lie in a frame.")
    assert isinstance(patch, int)
    for halvings in range(6):
        rows, columns = (math.ceil(side / patch / 2**halvings) for side in size)
        if rows * columns == tokens:
            return rows, columns
    rows, columns = (side // patch for side in size)
    require(0 < rows * columns <= tokens, f"{who} has patches that do not fit the size {size}.")
    return rows, columns


def call_options(model: Any, images: Tensor) -> dict[str, Any]:
    """What a model must be told to take images [N, height, width, 3] of any size, and to treat them alike each time."""
    resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    options: dict[str, Any] = {"interpolate_pos_encoding": True} if resizable else {}
    if model.config.model_type == "vit_mae":  # it orders its patches by this, and otherwise at random
        patches = math.prod(side // model.config.patch_size for side in images.shape[1:3])
        options["noise"] = torch.arange(patches, device=model.device).float().expand(images.shape[0], -1)
    return options
