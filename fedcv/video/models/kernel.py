"""Fixed features of a clip, on which a linear head is a Gaussian kernel machine."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedcv.video.models.augment import stretch_of

_SHARPNESS = 1.5  # γ, times the mean squared distance between two clips
_STILL = 0.5  # how much of what stays the same throughout a clip is taken out of the kernel's input
_LINEAR_SHARE = 0.1  # the variance of the linear features; the Fourier features have at most 1
_OUTLIER = 10.0
_FEWEST_TO_STANDARDISE = 16  # with fewer values, a clip's own mean and deviation are too much of what it says
_VALUES_AT_ONCE = 2**22


class KernelFeatures(nn.Module):
    """From latents [B, tokens, D] to features [B, count + D]. Nothing in it is trained.

    Each dimension is standardised with ``mean`` and ``gain``, which a callback sets from sums over the training clips.
    The first features are cos ωᵀx and sin ωᵀx for the kernel exp(−γ‖x − x′‖²), averaged over crops in time and mirror
    images. x is the crop, less half its mean over time, standardised as a whole. The last D features are that mean
    over time, which keeps what the kernel's input has lost.

    The ω are structured orthogonal random features (Yu et al., 2016): three Hadamard transforms with random signs, so
    no matrix is stored or sent. The signs come from NumPy's frozen generator, and are the same in every version.

    Args:
        shape: Tokens and dimensions.
        count: How many Fourier features. With 0, the features are the standardised latents, flattened.
        crop: Crops have about this share of a clip's length. With 1, there are none.
        mirror_order: The encoder's, if mirror images count.
        parts: The widths of joined encoders. Each is standardised by itself, and counts as much as any other.
        groups: In place of parts, the widths of groups. Only the first is treated as above. Each other one adds its
            mean over time to the features. A group's features are multiplied by its entry in ``factors``.

    Attributes:
        widths: How many features each group has.
    """

    mean: Tensor
    gain: Tensor
    signs: Tensor
    rows: Tensor
    columns: Tensor
    crops: Tensor
    factors: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        count: int,
        crop: float,
        mirror_order: list[int] | None,
        parts: list[int] | None,
        groups: list[int] | None = None,
    ) -> None:
        super().__init__()
        tokens, dimensions = shape
        self._frequencies, self._order, self._groups = count // 2, mirror_order, groups or [dimensions]
        first, *others = self._groups
        self._parts = parts if parts and not groups else [first]
        self.widths = [count + first if count else tokens * first, *others]
        self.register_buffer("mean", torch.zeros(dimensions))
        self.register_buffer("gain", torch.ones(dimensions))
        if groups:
            self.register_buffer("factors", torch.tensor([1.0, *[_LINEAR_SHARE**0.5] * len(others)]))

        bits = max(8, math.ceil(math.log2(tokens * first)))
        signs = np.random.RandomState(0).randint(0, 2, (3, math.ceil(self._frequencies / 2**bits), 2**bits)) * 2 - 1
        fixed = {"signs": torch.tensor(signs)}
        for name, size in (("rows", 2 ** (bits // 2)), ("columns", 2 ** (bits - bits // 2))):
            fixed[name] = torch.tensor(scipy.linalg.hadamard(size)) / size**0.5
        long, short = 1 - (1 - crop) * 2 / 3, max(0.1, 1 - (1 - crop) * 4 / 3)
        crops = [(0, 1), (0, long), (1, long), (0, short), (0.5, short), (1, short)]
        fixed["crops"] = torch.tensor(crops if crop < 1 and tokens > 1 else crops[:1])
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor.float(), persistent=False)

    def mirrored(self, latents: Tensor) -> Tensor:
        """[B, 2, tokens, D]: each clip and its mirror image; or [B, 1, tokens, D], if those do not count."""
        return torch.stack([latents, latents[..., self._order]] if self._order else [latents], 1)

    def forward(self, latents: Tensor) -> Tensor:
        at_once = max(1, _VALUES_AT_ONCE // (2 * len(self.crops) * max(1, self.signs[0].numel())))
        with torch.autocast(latents.device.type, enabled=False):
            parts = [latents] if torch.compiler.is_exporting() else latents.split(at_once)
            return torch.cat([self._features(part.float()) for part in parts])

    def _features(self, latents: Tensor) -> Tensor:
        clips = ((self.mirrored(latents) - self.mean) * self.gain).clamp(-_OUTLIER, _OUTLIER)
        if len(self._groups) == 1:
            return self._of_first(clips)
        first, *others = clips.split(self._groups, -1)
        features = [self._of_first(first), *(group.mean((1, 2)) / group.shape[-1] ** 0.5 for group in others)]
        return torch.cat([part * self.factors[number] for number, part in enumerate(features)], 1)

    def _of_first(self, clips: Tensor) -> Tensor:
        if not self._frequencies:
            return self._balanced(clips.mean(1)).flatten(1) / clips.shape[2] ** 0.5
        place, length = self.crops[:, :, None].unbind(1)
        views = stretch_of(clips[:, :, None], place, length).flatten(1, 2)
        if views.shape[2] > 1:
            views = views - _STILL * views.mean(2, keepdim=True)
        parts = [
            F.layer_norm(part, part.shape[2:]) if part[0, 0].numel() >= _FEWEST_TO_STANDARDISE else part
            for part in views.split(self._parts, -1)
        ]
        angles = self._projected(self._balanced(torch.cat(parts, -1)).flatten(2) * (_SHARPNESS / views.shape[2]) ** 0.5)
        waves = torch.cat([angles.cos().mean(1), angles.sin().mean(1)], 1) / self._frequencies**0.5
        return torch.cat([waves, self._balanced(clips.mean((1, 2))) * _LINEAR_SHARE**0.5], 1)

    def _balanced(self, tokens: Tensor) -> Tensor:
        """Standardised tokens [..., D], scaled to a mean squared length of 1."""
        parts = tokens.split(self._parts, -1)
        return torch.cat([part / (part.shape[-1] * len(parts)) ** 0.5 for part in parts], -1)

    def _projected(self, x: Tensor) -> Tensor:
        """ωᵀx [..., frequencies], where each ω is about as a standard normal vector would be."""
        size = self.signs.shape[2]
        x = F.pad(x, (0, size - x.shape[-1]))[..., None, :]
        for signs in self.signs:
            x = (self.rows @ (x * signs).unflatten(-1, (len(self.rows), -1)) @ self.columns).flatten(-2)
        return x.flatten(-2)[..., : self._frequencies] * size**0.5
