"""Frames as they are, for a backbone that trains."""

from typing import Any

from torch import Tensor

from fedcv.errors import require_positive
from fedcv.storage.names import stored_name
from fedcv.video.encoders.base import Encoder


class Pixels(Encoder):
    """No encoding: a token is one resized frame's RGB bytes. It is for a model.backbone that trains.

    Args:
        frames: Frames taken from a clip.
        size: The height and width that they are resized to.
    """

    def __init__(self, frames: int = 8, size: tuple[int, int] = (112, 112)) -> None:
        require_positive("Pixels", frames=frames, size=min(size))
        self.frames, self.size = frames, size

    def encode(self, clips: Tensor) -> Tensor:
        return clips.flatten(2)


def are_pixels(settings: dict[str, Any]) -> bool:
    """Whether latents with these settings are frames."""
    return settings["encoder"] == stored_name(Pixels)
