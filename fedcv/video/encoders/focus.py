"""Zooming in on the busiest part of a scene."""

import torch
from torch import Tensor
from torch.nn import functional as F

_CELL = 8  # pixels
_SIDES = (0.6, 0.7, 0.85, 1.0)  # of the frame's shorter side
_ENOUGH = 0.9  # of the motion
_NOISE = 4.0  # grey levels


def busiest_square(clip: Tensor) -> tuple[int, int, int]:
    """The top, left and side of the smallest square with most of the motion in RGB bytes [frames, height, width, 3]."""
    grey = F.avg_pool2d(clip.float().mean(3), _CELL // 2)
    change = F.avg_pool2d((grey.diff(dim=0).abs() - _NOISE).relu().mean(0, keepdim=True), 2)[0]
    motion = (change - change.median()).relu().square()
    if not motion.any():
        side = min(clip.shape[1:3])
        return (clip.shape[1] - side) // 2, (clip.shape[2] - side) // 2, side
    for share in _SIDES:
        side = round(share * min(motion.shape))
        inside = motion.unfold(0, side, 1).sum(-1).unfold(1, side, 1).sum(-1)
        if inside.max() >= _ENOUGH * motion.sum():
            break
    top, left = divmod(int(inside.argmax()), inside.shape[1])
    held, places = motion[top : top + side, left : left + side], torch.arange(side, device=clip.device) + 0.5
    # Many squares hold the same motion. This one has it in the middle.
    top, left = (
        min(max(round(start + float(places @ weights / weights.sum()) - side / 2), 0), length - side)
        for start, weights, length in zip((top, left), (held.sum(1), held.sum(0)), motion.shape, strict=True)
    )
    return top * _CELL, left * _CELL, side * _CELL


def zoomed(clip: Tensor, side: int) -> Tensor:
    """That square of each frame [frames, side, side, 3]."""
    top, left, length = busiest_square(clip)
    square = clip[:, top : top + length, left : left + length].permute(0, 3, 1, 2).float()
    return F.interpolate(square, (side, side), mode="bilinear", antialias=True).permute(0, 2, 3, 1)
