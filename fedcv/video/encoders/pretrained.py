"""Pretrained frozen encoders: 3D VAEs through diffusers, and video and image models through transformers.

A model is loaded only when a clip needs encoding, only from safetensors, and never with code from its repository.
"""

import hashlib
import importlib
import inspect
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import FedCVError, listing, require, require_positive
from fedcv.system.devices import choose_device
from fedcv.video.encoders.basic import Encoder

_VAES = ("AutoencoderKLWan", "AutoencoderKLCogVideoX")
_PROCESSORS = {"xclip": "preprocessor_config.json", "vjepa2": "video_preprocessor_config.json"}
_OTHER_COLOURS = ("do_flip_channel_order", "do_flip_channels", "rescale_offset", "include_top")
_IMAGES_AT_ONCE = 64


class _Pretrained(Encoder):
    def __init__(self, name: str, frames: int, size: tuple[int, int], batch_size: int, device: str | None) -> None:
        require_positive(type(self).__name__, frames=frames, size=min(size), batch_size=batch_size)
        folder = Path(name).expanduser()
        self.name = str(folder.resolve()) if folder.is_dir() else name
        self.frames, self.size, self.batch_size = frames, size, batch_size
        self._device = choose_device(device or "auto", f"{type(self).__name__}: device")

    def settings(self) -> dict[str, Any]:
        """A local model is also known by its files' contents, so that replacing them does not reuse old latents."""
        folder, digest = Path(self.name), hashlib.blake2b(digest_size=12)
        if not folder.is_dir():
            return super().settings()
        folder = folder / "vae" if (folder / "vae").is_dir() else folder
        for path in sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")]):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "blake2b").digest())
        return {**super().settings(), "contents": digest.hexdigest()}

    def _load(self, transformers: Any, processor: str) -> tuple[Any, dict[str, Any]]:
        """A model, and its processor's settings. Those are read as JSON, because its class needs torchvision."""
        options = {"use_safetensors": True, "trust_remote_code": False, "dtype": torch.float32}
        model = transformers.AutoModel.from_pretrained(self.name, **options)
        find = partial(transformers.utils.cached_file, self.name, _raise_exceptions_for_missing_entries=False)
        if own := find(processor):
            return model, json.loads(Path(own).read_bytes())
        whole = find("processor_config.json")  # as a processor of several parts saves it
        parts = json.loads(Path(whole).read_bytes()) if whole else {}
        settings: Any = parts.get("video_processor" if "video" in processor else "image_processor") or parts.get(
            "image_processor"
        )
        require(settings, f"data.encoder: {self.name} has no {processor}, which says how its pixels are scaled.")
        return model, settings

    @contextmanager
    def _loading(self, library: str) -> Iterator[Any]:
        try:
            module = importlib.import_module(library)
        except ModuleNotFoundError as error:
            raise FedCVError(f"{type(self).__name__} needs the extra: pip install '.[encoders]'.") from error
        try:
            yield module
        except FedCVError:
            raise
        except Exception as error:  # the hub and both libraries have many types for a model that is not there
            reason = " ".join(str(error).split())[:400]
            raise FedCVError(
                f"data.encoder: cannot load {self.name}. Give a model's name on the Hugging Face hub, or a folder with "
                f"its config and safetensors weights. ({reason})"
            ) from error


class VideoVAE(_Pretrained):
    """The encoder of a video diffusion model's 3D VAE: Wan 2.1 or CogVideoX. A token is one latent frame.

    It takes the mean of the latent distribution, scaled as that model's own pipeline scales it.

    Args:
        name: A name on the Hugging Face hub, or a folder: a whole pipeline, or just its vae.
        frames: One more than a multiple of the model's compression in time, which is 4 for both.
        size: Height and width, as multiples of its compression in space, which is 8 for both.
        grid: Rows and columns that a latent frame is averaged down to. With null it stays whole.
        batch_size: Clips encoded at once.
        device: By default CUDA if there is one, or else the CPU.
    """

    def __init__(
        self,
        name: str = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        frames: int = 17,
        size: tuple[int, int] = (128, 128),
        grid: tuple[int, int] | None = (8, 8),
        batch_size: int = 2,
        device: str | None = None,
    ) -> None:
        super().__init__(name, frames, size, batch_size, device)
        require_positive("VideoVAE", grid=grid and min(grid))
        self.grid = grid

    @cached_property
    def _model(self) -> Any:
        with self._loading("diffusers") as diffusers:
            local, reader = Path(self.name), diffusers.AutoencoderKLWan.load_config
            subfolder = None if local.is_dir() and not (local / "vae").is_dir() else "vae"
            try:
                config = reader(self.name, subfolder=subfolder)
            except OSError:  # a repository that holds only the VAE
                config, subfolder = reader(self.name), None
            kind = config.get("_class_name")
            require(kind in _VAES, f"data.encoder: {self.name} is a {kind}. VideoVAE reads {listing(_VAES)}.")
            self._check_shape(config)
            options = {"subfolder": subfolder, "use_safetensors": True, "low_cpu_mem_usage": False}
            return getattr(diffusers, kind).from_pretrained(self.name, **options).eval().to(self._device)

    def _check_shape(self, config: dict[str, Any]) -> None:
        if "temperal_downsample" in config:  # Wan's own spelling
            in_time = 2 ** sum(config["temperal_downsample"])
            in_space = 2 ** len(config["temperal_downsample"]) * (config.get("patch_size") or 1)
        else:
            in_time, in_space = int(config["temporal_compression_ratio"]), 2 ** (len(config["block_out_channels"]) - 1)
        require(
            (self.frames - 1) % in_time == 0,
            f"data.encoder: {self.name} takes one frame more than a multiple of {in_time}, not {self.frames}.",
        )
        require(
            all(side % in_space == 0 for side in self.size),
            f"data.encoder: {self.name} takes sizes that are multiples of {in_space}, not {self.size}.",
        )

    def encode(self, clips: Tensor) -> Tensor:
        model, config = self._model, self._model.config
        pixels = clips.to(self._device).permute(0, 4, 1, 2, 3).to(model.dtype) / 127.5 - 1
        latents = model.encode(pixels).latent_dist.mode().float()  # [B, channels, time, height, width]
        if config.get("latents_mean") and config.get("latents_std"):
            mean, std = (
                latents.new_tensor(config[key])[:, None, None, None] for key in ("latents_mean", "latents_std")
            )
            latents = (latents - mean) / std
        if factor := config.get("scaling_factor"):
            latents = latents / factor if config.get("invert_scale_latents") else latents * factor
        if self.grid:
            latents = F.adaptive_avg_pool3d(latents, (latents.shape[2], *self.grid))
        return latents.transpose(1, 2).flatten(2)


class VideoEncoder(_Pretrained):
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
            require(tuple(self.size) == (side, side), f"{where} takes the size [{side}, {side}], not {self.size}.")
            model, settings = self._load(transformers, _PROCESSORS[kind])
        return getattr(model, "vision_model", model).eval().to(self._device), settings

    def centre_crop(self) -> float | None:
        if self.stretch:
            return None
        resized = self._model[1].get("size", self.size[0])
        return self.size[0] / (resized.get("shortest_edge", self.size[0]) if isinstance(resized, dict) else resized)

    def encode(self, clips: Tensor) -> Tensor:
        model, settings = self._model
        pixels = _normalised(clips.to(self._device), settings).permute(0, 1, 4, 2, 3)
        if model.config.model_type == "vjepa2":
            patches = model(pixels, skip_predictor=True).last_hidden_state
            return patches.unflatten(1, (self.frames // model.config.tubelet_size, -1)).mean(2)
        return model(pixels.flatten(0, 1)).pooler_output.unflatten(0, clips.shape[:2])


class ImageEncoder(_Pretrained):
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
        require(model.main_input_name == "pixel_values", f"data.encoder: {self.name} is not an image model.")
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
                    f"data.encoder: {self.name} asks for {listing(unknown)}, and names no processor that does it.",
                )
                found = _normalised(pure, settings)
            else:
                images = [Image.new("RGB", (64, 64), tuple(colour)) for colour in pure.int().tolist()]
                pixels = kind.from_dict(settings)(images, return_tensors="pt")["pixel_values"]
                found = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2].float()
        return torch.cat([found[:1], found[1:] - found[0]]).to(self._device)

    def differs_from_first_release(self) -> bool:
        with suppress(FedCVError):  # without the model there are only those latents
            model, settings = self._model
            orange = torch.tensor([255.0, 128, 0])
            same = torch.allclose(self._scaled(orange).cpu(), _normalised(orange, settings), atol=1e-3)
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
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if resizable else {}
        if model.config.model_type == "vit_mae":  # it orders its patches by this, and otherwise at random
            patches = math.prod(side // model.config.patch_size for side in self.size)
            options["noise"] = torch.arange(patches, device=self._device).float().expand(len(images), -1)
        try:
            output = model(pixels, output_hidden_states=True, **options)
        except (ValueError, RuntimeError) as error:
            raise FedCVError(f"data.encoder: {self.name} failed on frames of size {self.size}: {error}") from error
        states = [*output.hidden_states, output.last_hidden_state]
        require(
            all(-1 <= layer < len(states) - 1 for layer in self.layers),
            f"data.encoder: the layers of {self.name} are 0 to {len(states) - 2}, and −1, not {listing(self.layers)}.",
        )
        return torch.cat([self._pool(states[layer]) for layer in self.layers], 1)

    def _pool(self, state: Tensor) -> Tensor:
        """From a feature map [N, C, h, w], or from tokens [N, extra + h · w, C]."""
        if state.ndim == 3:
            rows, columns = self._patch_grid(state.shape[1])
            if self.pooling == "cls" and state.shape[1] > rows * columns:
                return state[:, 0]
            state = state[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))
        require(self.pooling != "cls", f"data.encoder: {self.name} has no class token. Pool with [1, 1].")
        return F.adaptive_avg_pool2d(state, self.pooling).flatten(1)  # type: ignore[arg-type]

    def _patch_grid(self, tokens: int) -> tuple[int, int]:
        """A plain ViT cuts whole patches. A hierarchical model pads them, and halves the grid at each stage."""
        patch = getattr(self._model[0].config, "patch_size", None)
        require(isinstance(patch, int), f"data.encoder: cannot tell how the tokens of {self.name} lie in a frame.")
        assert isinstance(patch, int)
        for halvings in range(6):
            rows, columns = (math.ceil(side / patch / 2**halvings) for side in self.size)
            if rows * columns == tokens:
                return rows, columns
        rows, columns = (side // patch for side in self.size)
        require(
            0 < rows * columns <= tokens, f"data.encoder: size {self.size} does not fit the patches of {self.name}."
        )
        return rows, columns


def _normalised(pixels: Tensor, settings: dict[str, Any]) -> Tensor:
    """RGB bytes [..., 3], as a processor with these settings scales them."""
    if not settings.get("do_normalize", True):
        return pixels / 255
    mean, std = (torch.tensor(settings.get(key, 0.5), device=pixels.device) for key in ("image_mean", "image_std"))
    return (pixels / 255 - mean) / std
