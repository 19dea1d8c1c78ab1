"""Random changes to cached latents [B, tokens, dimensions], so that no clip is decoded twice."""

import torch
from torch import Tensor


def crop_in_time(latents: Tensor, shortest: float) -> Tensor:
    """A random stretch of each clip, at least ``shortest`` of its length, interpolated back to as many tokens."""
    count, tokens, _ = latents.shape
    share, place = torch.rand(2, count, 1, device=latents.device).unbind()
    length, steps = shortest + (1 - shortest) * share, torch.arange(tokens, device=latents.device)
    times = place * (1 - length) * (tokens - 1) + length * steps
    with torch.autocast(latents.device.type, enabled=False):
        return (1 - (times[..., None] - steps).abs()).clamp(min=0) @ latents


def mirror_half(latents: Tensor, order: Tensor) -> Tensor:
    """Mirror each clip with a chance of a half. ``order`` is the encoder's ``mirror_order``."""
    return torch.where(torch.rand(len(latents), 1, 1, device=latents.device) < 0.5, latents[..., order], latents)
