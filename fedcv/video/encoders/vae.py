"""The 3D VAEs of video diffusion models, through diffusers."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import listing, require, require_positive
from fedcv.video.encoders.pretrained import Pretrained

_VAES = ("AutoencoderKLWan", "AutoencoderKLCogVideoX")


class VideoVAE(Pretrained):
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
