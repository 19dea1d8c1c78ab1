"""Finding clips of features whose values are finite, but too far from all others to be true."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedcv.video.io.manifest import Clip

_FAR, _ABSURD = 20, 1000  # times the usual distance, or size
_ENOUGH, _FEWEST, _SAMPLED = 8, 3, 128  # clips
_USUAL = 0.75  # a quantile, so up to a quarter of a camera's clips can be found


def find_outliers(latents: Mapping[Clip, np.ndarray], largest: float | None = None) -> dict[Clip, str]:
    """The clips that lie far from the rest of their camera's, with the reason.

    So a real site finds the same ones as a simulation. Clips that are far together with most of their label's are a
    class of their own. Those of a camera with few clips are held against all at hand, and must be absurdly far.

    Args:
        largest: The size of the values that a model trained on. No clip that is near that is an outlier, and one that
            is absurdly above it needs no others to be compared with.
    """
    cameras: dict[str, list[Clip]] = {}
    for clip in latents:
        cameras.setdefault(clip.camera, []).append(clip)
    found, among_all = dict[Clip, float](), None
    for clips in cameras.values():
        if len(clips) >= _ENOUGH:
            distances = _distances({clip: latents[clip] for clip in clips})
            far, labels = [clip for clip in clips if distances[clip] > _FAR], Counter(clip.label for clip in clips)
            classes = {name for name, count in Counter(c.label for c in far).items() if 2 * count > labels[name] > 1}
            found |= {c: distances[c] for c in far if c.label not in classes or distances[c] > _ABSURD}
        elif largest:
            found |= {clip: ratio for clip in clips if (ratio := size_of(latents[clip]) / largest) > _ABSURD}
        elif len(latents) >= _FEWEST:
            among_all = among_all or _distances(latents)
            found |= {clip: among_all[clip] for clip in clips if among_all[clip] > _ABSURD}
    return {
        clip: f"its features are {ratio:.3g} times as far out as is usual, and reach {size_of(latents[clip]):.3g}"
        for clip, ratio in found.items()
        if not largest or size_of(latents[clip]) > largest
    }


def size_of(latent: np.ndarray) -> float:
    return float(np.abs(latent).max())


def _distances(latents: Mapping[Clip, np.ndarray]) -> dict[Clip, float]:
    """Each clip's distance from the median token, as a multiple of the usual one.

    A dimension counts in units of its own spread, lest wide ones hide the others; but a narrow one in the median's.
    """
    values = list(latents.values())
    sample = np.stack(values[:: -(-len(values) // _SAMPLED)])
    centre = np.quantile(sample, 0.5, axis=(0, 1), method="lower").astype(np.float64)
    spread = np.quantile([np.abs(clip - centre).max(0) for clip in sample], _USUAL, axis=0, method="lower")
    spread = np.maximum(spread, np.median(spread[spread > 0]) if spread.any() else size_of(centre) or 1)
    distances = np.array([np.sqrt(np.square((value - centre) / spread).mean()) for value in values])
    usual = np.quantile(distances, _USUAL, method="lower") or 1
    return dict(zip(latents, (distances / usual).tolist(), strict=True))
