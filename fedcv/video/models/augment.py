"""Changes to cached latents [B, tokens, dimensions], so that no clip is decoded twice."""

import torch
from torch import Tensor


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
