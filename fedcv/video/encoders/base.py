"""The interface of frozen encoders, which turn a clip's frames into a short sequence of tokens, and joining them."""

import json
from typing import Any, ClassVar

from torch import Tensor

from fedcv.errors import require
from fedcv.storage.names import stored_name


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

    def groups(self) -> list[int] | None:
        """The widths of a token's groups of dimensions, if ridge regression is to weigh those."""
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


def leaves_of(encoder: Encoder) -> list[Encoder]:
    """The encoders that read frames themselves."""
    if isinstance(encoder, JoinedEncoder):
        return [leaf for part in encoder.parts for leaf in leaves_of(part)]
    return [encoder]


def mirror_order_of(encoder: Encoder, widths: tuple[int, ...]) -> list[int] | None:
    """Among joined encoders of these widths, one without an order stands for its own mirror image."""
    if not isinstance(encoder, JoinedEncoder):
        return encoder.mirror_order()
    orders, joined = [part.mirror_order() for part in encoder.parts], list[int]()
    for order, width in zip(orders, widths, strict=True):
        joined += [len(joined) + place for place in order or range(width)]
    return joined if any(orders) else None


def groups_of(encoder: Encoder, widths: tuple[int, ...]) -> list[int] | None:
    """Among joined encoders of these widths, one without groups is a group, if any other has some."""
    if not isinstance(encoder, JoinedEncoder):
        return encoder.groups()
    groups = [part.groups() for part in encoder.parts]
    return [size for own, width in zip(groups, widths, strict=True) for size in own or [width]] if any(groups) else None


def encoder_settings(encoder: Encoder) -> dict[str, Any]:
    settings = {"encoder": stored_name(type(encoder)), **encoder.settings()}
    return json.loads(json.dumps(settings, default=str))
