"""Encoders of motion, which have no weights."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import require, require_positive
from fedcv.system.devices import choose_device
from fedcv.video.encoders.base import Encoder

_FLAT = 1e-3  # where the squared gradient is far below this, the flow is taken as 0
_CHANGE_GAIN = 8  # brings frame differences to about the size of the flow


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
