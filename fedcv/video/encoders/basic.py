"""Frozen encoders, which turn a clip's frames into a short sequence of tokens."""

import json
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import require, require_positive
from fedcv.storage.names import stored_name
from fedcv.system.devices import choose_device

_FLAT = 1e-3  # where the squared gradient is far below this, the flow is taken as 0
_CHANGE_GAIN = 8  # brings frame differences to about the size of the flow


class Encoder:
    """The interface of a frozen encoder. It is never trained, so its output is cached."""

    frames: int
    """How many frames it takes, spread evenly over the clip."""

    size: tuple[int, int]
    """The height and width that frames are resized to."""

    batch_size: int = 16

    libraries: ClassVar[tuple[str, ...]] = ()
    """Installed packages whose major versions its cached latents depend on."""

    def differs_from_first_release(self) -> bool:
        """Whether latents that fedcv 0.1.0 cached under these settings are wrong."""
        return False

    def encode(self, clips: Tensor) -> Tensor:
        """Map RGB bytes [B, frames, height, width, 3] to latents [B, tokens, dimensions]."""
        raise NotImplementedError

    def mirror_order(self) -> list[int] | None:
        """The order in which a token's dimensions are those of the mirrored clip, if there is one."""
        return None

    def centre_crop(self) -> float | None:
        """The share of a frame's middle that it takes, at the frame's own aspect ratio. None stretches the whole."""
        return None

    def settings(self) -> dict[str, Any]:
        """Everything that the output depends on, as JSON values. It keys the cache.

        By default these are the public attributes that are numbers, strings, or lists and dicts of them.
        """
        plain = (bool, int, float, str, tuple, list, dict, type(None))
        found = {name: value for name, value in vars(self).items() if name[0] != "_" and isinstance(value, plain)}
        found.pop("batch_size", None)
        return {**found, "frames": self.frames, "size": self.size}


class JoinedEncoder(Encoder):
    """Several encoders side by side. Each reads the clip in its own way, and has its own cache.

    Args:
        parts: The encoders. They must give the same number of tokens.
    """

    def __init__(self, parts: list[Encoder]) -> None:
        require(len(parts) > 1, "JoinedEncoder: parts needs at least two encoders.")
        self.parts, self.frames, self.size = parts, parts[0].frames, parts[0].size

    def settings(self) -> dict[str, Any]:
        return {"frames": self.frames, "parts": [encoder_settings(part) for part in self.parts]}


def mirror_order_of(encoder: Encoder, widths: tuple[int, ...]) -> list[int] | None:
    """Among joined encoders of these widths, one without an order stands for its own mirror image."""
    if not isinstance(encoder, JoinedEncoder):
        return encoder.mirror_order()
    orders, joined = [part.mirror_order() for part in encoder.parts], list[int]()
    for order, width in zip(orders, widths, strict=True):
        joined += [len(joined) + place for place in order or range(width)]
    return joined if any(orders) else None


def encoder_settings(encoder: Encoder) -> dict[str, Any]:
    settings = {"encoder": stored_name(type(encoder)), **encoder.settings()}
    return json.loads(json.dumps(settings, default=str))


class MotionEncoder(Encoder):
    """Where and when the picture changes. It has no weights, and suits a fixed camera with the actor in the middle.

    A token is the square root of the mean absolute difference between successive grey frames, over one stretch of the
    clip and each cell of a grid.

    Args:
        tokens: The number of stretches.
        differences: The number of frame differences in each.
        grid: Rows and columns of cells.
        size: The height and width that frames are resized to.
        device: Where it works, such as cuda.
    """

    def __init__(
        self,
        tokens: int = 8,
        differences: int = 4,
        grid: tuple[int, int] = (8, 6),
        size: tuple[int, int] = (64, 48),
        device: str = "cpu",
    ) -> None:
        require_positive(name := type(self).__name__, tokens=tokens, differences=differences, grid=min(grid))
        require(grid[0] <= size[0] and grid[1] <= size[1], f"{name}: grid {grid} is finer than size {size}.")
        self.tokens, self.differences, self.grid, self.size = tokens, differences, grid, size
        self.frames, self._device = tokens * differences + 1, choose_device(device, f"{name}: device")

    def encode(self, clips: Tensor) -> Tensor:
        return self._tokens(_grey(clips.to(self._device)).diff(dim=1).abs()[:, :, None])

    def mirror_order(self) -> list[int]:
        return torch.arange(self.grid[0] * self.grid[1]).view(self.grid).flip(1).flatten().tolist()

    def _tokens(self, maps: Tensor) -> Tensor:
        """From maps [B, frames − 1, kinds, height, width]."""
        means = maps.unflatten(1, (self.tokens, self.differences)).mean(2).flatten(1, 2)
        return F.adaptive_avg_pool2d(means, self.grid).sqrt().view(maps.shape[0], self.tokens, -1)


class FlowEncoder(MotionEncoder):
    """Which way things move, as well as where and when. It has no weights, and suits the same footage.

    Beside the frame difference, each cell has the optical flow to the right, to the left, down and up. The flow is
    Lucas and Kanade's, at half the size. Up and down look alike from every side, which helps on a new camera.

    Args:
        tokens: The number of stretches.
        differences: The number of frame differences in each.
        grid: Rows and columns of cells.
        size: The height and width that frames are resized to.
        device: Where it works, such as cuda.
    """

    def __init__(
        self,
        tokens: int = 8,
        differences: int = 4,
        grid: tuple[int, int] = (8, 3),
        size: tuple[int, int] = (64, 48),
        device: str = "cpu",
    ) -> None:
        super().__init__(tokens, differences, grid, size, device)
        require(
            min(size) >= 4 and not any(side % 2 for side in size),
            f"FlowEncoder: size must be even, and at least 4, not {size}.",
        )

    def encode(self, clips: Tensor) -> Tensor:
        grey = _grey(clips.to(self._device))
        small = F.avg_pool2d(grey, 2)
        between, later = (small[:, 1:] + small[:, :-1]) / 2, small.diff(dim=1)
        down, across = _slope(between.mT).mT.contiguous(), _slope(between)
        pairs = ((across, across), (down, down), (across, down), (across, later), (down, later))
        xx, yy, xy, xt, yt = (F.avg_pool2d(one * other, 3, 1, 1) for one, other in pairs)
        xx, yy = xx + _FLAT, yy + _FLAT
        u, v = (part / (xx * yy - xy * xy) for part in (xy * yt - yy * xt, xy * xt - xx * yt))
        change = _CHANGE_GAIN * F.avg_pool2d(grey.diff(dim=1).abs(), 2)
        return self._tokens(torch.stack([change, u, -u, v, -v], 2).relu_())

    def mirror_order(self) -> list[int]:
        cells = super().mirror_order()
        return [kind * len(cells) + cell for kind in (0, 2, 1, 3, 4) for cell in cells]


def _slope(x: Tensor) -> Tensor:
    """``torch.gradient`` along the last axis. That function would fix the batch size of an exported model."""
    return torch.cat([x[..., 1:2] - x[..., :1], (x[..., 2:] - x[..., :-2]) / 2, x[..., -1:] - x[..., -2:-1]], -1)


def _grey(clips: Tensor) -> Tensor:
    return sum((clips[..., c] * (share / 255) for c, share in enumerate((0.299, 0.587, 0.114))), torch.zeros(()))
