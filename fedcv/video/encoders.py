"""Frozen encoders, which turn a clip's frames into a short sequence of tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import require, require_positive


class Encoder:
    """The interface of a frozen encoder. It is never trained, so its output is cached."""

    frames: int
    """How many frames it takes, spread evenly over the clip."""

    size: tuple[int, int]
    """The height and width that frames are resized to."""

    batch_size: int = 16

    def encode(self, clips: Tensor) -> Tensor:
        """Map RGB bytes [B, frames, height, width, 3] to latents [B, tokens, dimensions]."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """Everything that the output depends on, as JSON values. It keys the cache.

        By default these are the public attributes that are numbers, strings, or lists and dicts of them.
        """
        plain = (bool, int, float, str, tuple, list, dict, type(None))
        found = {name: value for name, value in vars(self).items() if name[0] != "_" and isinstance(value, plain)}
        found.pop("batch_size", None)
        return {**found, "frames": self.frames, "size": self.size}


class MotionEncoder(Encoder):
    """Where and when the picture changes. It has no weights, and suits a fixed camera with the actor in the middle.

    A token is the square root of the mean absolute difference between successive grey frames, over one stretch of the
    clip and each cell of a grid.

    Args:
        tokens: The number of stretches.
        differences: The number of frame differences in each.
        grid: Rows and columns of cells.
        size: The height and width that frames are resized to.
    """

    def __init__(
        self, tokens: int = 8, differences: int = 4, grid: tuple[int, int] = (8, 6), size: tuple[int, int] = (64, 48)
    ) -> None:
        require_positive("MotionEncoder", tokens=tokens, differences=differences, grid=min(grid))
        require(grid[0] <= size[0] and grid[1] <= size[1], f"MotionEncoder: grid {grid} is finer than size {size}.")
        self.tokens, self.differences, self.grid, self.size = tokens, differences, grid, size
        self.frames = tokens * differences + 1

    def encode(self, clips: Tensor) -> Tensor:
        grey = sum((clips[..., c] * (share / 255) for c, share in enumerate((0.299, 0.587, 0.114))), torch.zeros(()))
        change = grey.diff(dim=1).abs().unflatten(1, (self.tokens, self.differences)).mean(2)
        return F.adaptive_avg_pool2d(change, self.grid).sqrt().flatten(2)
