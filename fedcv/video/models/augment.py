"""Random changes to cached latents [B, tokens, dimensions] and frames, so that no clip is decoded twice."""

import torch
from torch import Tensor

_ERASED_AREA, _ERASED_ASPECT = (0.02, 0.4), 3.0


def crop_in_time(latents: Tensor, shortest: float) -> Tensor:
    """A random stretch of each clip, at least ``shortest`` of its length, interpolated back to as many tokens."""
    share, place = torch.rand(2, len(latents), 1, device=latents.device).unbind()
    return stretch_of(latents, place, shortest + (1 - shortest) * share)


def stretch_of(latents: Tensor, place: Tensor, length: Tensor) -> Tensor:
    """Stretches of these shares of the length [N, 1], from the clip's start (a place of 0) to its end (1)."""
    tokens = latents.shape[-2]
    steps = torch.arange(tokens, device=latents.device)
    times = place * (1 - length) * (tokens - 1) + length * steps
    with torch.autocast(latents.device.type, enabled=False):
        return (1 - (times[..., None] - steps).abs()).clamp(min=0) @ latents


def mirror_half(latents: Tensor, order: Tensor) -> Tensor:
    """Mirror each clip with a chance of a half. ``order`` is the encoder's ``mirror_order``."""
    return torch.where(torch.rand(len(latents), 1, 1, device=latents.device) < 0.5, latents[..., order], latents)


def mirror_and_shift(frames: Tensor, mirror: bool, shift: float) -> Tensor:
    """A random crop of frames [B, T, height, width, 3] whose edges are drawn out. All of a clip's move alike."""
    count, device, places = len(frames), frames.device, []
    for side in frames.shape[2:4]:
        most = round(shift * side)
        moves = torch.randint(-most, most + 1, (count, 1), device=device)
        places.append((torch.arange(side, device=device) + moves).clamp(0, side - 1))
    rows, columns = places
    if mirror:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    clips = torch.arange(count, device=device)[:, None, None]
    return frames[clips, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2, 4).contiguous()


def relight(frames: Tensor, amount: float) -> Tensor:
    """Scale each clip [B, T, height, width, 3] by up to this share, and each colour by up to a quarter of it."""
    draws = 2 * torch.rand(len(frames), 1, 1, 1, 4, device=frames.device) - 1
    return (frames * (1 + amount * (draws[..., :1] + draws[..., 1:] / 4))).clamp(max=255)


def erase(frames: Tensor, share: float) -> Tensor:
    """Zero a random rectangle in this share of the clips [B, T, height, width, 3] (Zhong et al., 2020)."""
    chance, area, aspect, *starts = torch.rand(5, len(frames), 1, device=frames.device)
    area, aspect = _ERASED_AREA[0] + area * (_ERASED_AREA[1] - _ERASED_AREA[0]), _ERASED_ASPECT ** (2 * aspect - 1)
    inside = []
    for side, start, length in zip(frames.shape[2:4], starts, (area * aspect, area / aspect), strict=True):
        length = length.sqrt().clamp(max=1)
        past = (torch.arange(side, device=frames.device) + 0.5) / side - start * (1 - length)
        inside.append((past >= 0) & (past < length) & (chance < share))
    return frames.masked_fill(inside[0][:, None, :, None, None] & inside[1][:, None, None, :, None], 0)
