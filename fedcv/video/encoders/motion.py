"""Encoders of motion, which have no weights."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import require, require_positive
from fedcv.system.devices import choose_device
from fedcv.video.encoders.base import Encoder

_FLAT = 1e-3  # where the squared gradient is far below this, the flow is taken as 0
_CHANGE_GAIN = 8  # brings frame differences to about the size of the flow
_MAPS, _STRONGEST = 11, (0.002, 0.01, 0.04, 0.25)
_FAINT = 3e-4  # of the range of grey, or of a pixel: less than this is as good as none
_SUMMARY_GAIN = 0.1  # brings the logarithms to about the size of the flow
_PIXELS_AT_ONCE = 2**18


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
        u, v, _ = _flow(F.avg_pool2d(grey, 2), lambda x: F.avg_pool2d(x, 3, 1, 1))
        change = _CHANGE_GAIN * F.avg_pool2d(grey.diff(dim=1).abs(), 2)
        return self._tokens(torch.stack([change, u, -u, v, -v], 2).relu_())

    def mirror_order(self) -> list[int]:
        cells = super().mirror_order()
        return [kind * len(cells) + cell for kind in (0, 2, 1, 3, 4) for cell in cells]


class FlowSummaryEncoder(FlowEncoder):
    """FlowEncoder's token, and a summary of the motion that does not depend on where it is. It has no weights.

    The first suits one actor in the middle, and the second whole scenes. Ridge regression weighs the two groups.

    The summary has eleven maps for each stretch, at the full size. They say how much the picture changes, how fast
    things move and turn, and how much of that is orderly: the same for neighbours, steady in time, and explained by
    the flow at all. Each map gives the logarithms of its mean over its strongest 0.2, 1, 4 and 25% of the pixels.

    Args:
        tokens: The number of stretches.
        differences: The number of frame differences in each.
        grid: Rows and columns of cells.
        size: The height and width that frames are resized to.
        device: Where it works, such as cuda.
    """

    def encode(self, clips: Tensor) -> Tensor:
        at_once = max(1, _PIXELS_AT_ONCE // (self.frames * self.size[0] * self.size[1]))
        parts = [clips] if torch.compiler.is_exporting() else clips.split(at_once)
        summaries = torch.cat([self._summary(_grey(part.to(self._device))) for part in parts])
        return torch.cat([super().encode(clips), summaries], 2)

    def groups(self) -> list[int]:
        return [len(super().mirror_order()), _MAPS * len(_STRONGEST)]

    def mirror_order(self) -> list[int]:
        return [*super().mirror_order(), *range(self.groups()[0], sum(self.groups()))]

    def _summary(self, grey: Tensor) -> Tensor:
        def mean(x: Tensor) -> Tensor:
            return x.unflatten(1, (self.tokens, self.differences)).mean(2)

        u, v, unexplained = _flow(grey, lambda x: _blurred(x, 3))
        change, net_u, net_v = grey.diff(dim=1), mean(u), mean(v)
        by_frame = [change, _blurred(change, 5), unexplained, u, v]
        by_frame += [_length(_blurred(u, 5), _blurred(v, 5)), _length(_step(u), _step(v))]
        by_stretch = [net_u.abs(), net_v.abs(), _length(net_u, net_v), _length(_step(net_u), _step(net_v))]
        maps = torch.stack([*(mean(x.abs()) for x in by_frame), *by_stretch], 2).flatten(3)
        counts = [max(1, int(share * maps.shape[3])) for share in _STRONGEST]
        strongest = maps.topk(counts[-1]).values
        means = torch.stack([strongest[..., :count].mean(3) for count in counts], 3).flatten(2)
        return (1 + means / _FAINT).log() * _SUMMARY_GAIN


def _flow(grey: Tensor, blurred: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Lucas and Kanade's flow to the right and down, and the change that it leaves; each [B, frames − 1, H, W]."""
    between, later = (grey[:, 1:] + grey[:, :-1]) / 2, grey.diff(dim=1)
    down, across = _slope(between.mT).mT.contiguous(), _slope(between)
    pairs = ((across, across), (down, down), (across, down), (across, later), (down, later))
    xx, yy, xy, xt, yt = (blurred(one * other) for one, other in pairs)
    xx, yy = xx + _FLAT, yy + _FLAT
    u, v = (part / (xx * yy - xy * xy) for part in (xy * yt - yy * xt, xy * xt - xx * yt))
    return u, v, later + across * u + down * v


def _blurred(x: Tensor, side: int) -> Tensor:
    """The mean over squares. On pictures this small, two products with band matrices are faster than pooling."""
    rows, columns = (torch.arange(length, device=x.device) for length in x.shape[-2:])
    down, across = (((places[:, None] - places).abs() <= side // 2) / side for places in (rows, columns))
    return down @ x @ across


def _step(x: Tensor) -> Tensor:
    """The change since the time before, on axis 1. The first time has the second's."""
    return x - x[:, [min(1, x.shape[1] - 1), *range(x.shape[1] - 1)]]


def _length(u: Tensor, v: Tensor) -> Tensor:
    return (u * u + v * v).sqrt()


def _slope(x: Tensor) -> Tensor:
    """``torch.gradient`` along the last axis. That function would fix the batch size of an exported model."""
    return torch.cat([x[..., 1:2] - x[..., :1], (x[..., 2:] - x[..., :-2]) / 2, x[..., -1:] - x[..., -2:-1]], -1)


def _grey(clips: Tensor) -> Tensor:
    return sum((clips[..., c] * (share / 255) for c, share in enumerate((0.299, 0.587, 0.114))), torch.zeros(()))
