"""A timeline's windows and threshold: what a run notes of its clips, and what stands in where it could not."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedcv.errors import require
from fedcv.system.console import say
from fedcv.video.io.decode import stated_shape
from fedcv.video.io.manifest import Clip

_USUAL_WINDOWS = (1.5, 2.5, 4.0)
_QUANTILES = (0.1, 0.5, 0.9)
_CLIPS_READ = 48
_SHORTEST, _LONGEST = 0.3, 600.0
_KEPT = 0.95  # of the validation clips that get their right label
_STRICTEST = 0.5


def note_clips(clips: Sequence[Clip]) -> dict[str, Any]:
    """The ``windows`` and the frames' ``aspect``, from the headers of some training clips, if those are videos."""
    shapes = [shape for clip in clips[:: -(-len(clips) // _CLIPS_READ) or 1] if (shape := stated_shape(clip))]
    if not (seconds := [length for length, _ in shapes if length]):
        return {}
    windows = np.quantile(seconds, _QUANTILES).clip(_SHORTEST, _LONGEST).round(1)
    return {"windows": sorted(set(windows.tolist())), "aspect": round(float(np.median([a for _, a in shapes])), 3)}


def note_threshold(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """The confidence that nearly all rightly labelled validation clips reach. Windows are less sure, hence the cap."""
    confidence, predicted = logits.float().softmax(1).max(1)
    right = confidence[predicted == labels]
    return {"threshold": round(min(float(right.quantile(1 - _KEPT)), _STRICTEST), 3)} if len(right) else {}


def choose(
    noted: dict[str, Any], classes: int, windows: Sequence[float] | None, threshold: float | None
) -> tuple[list[float], float]:
    """The user's windows and threshold, or else the run's, or else the usual ones. It says which it took."""
    sources = {"windows": "the training clips", "threshold": "the validation clips"}
    sources = {
        name: f"from {source}" if name in noted else f"a default: see --{name}" for name, source in sources.items()
    }
    sources |= {
        name: "as given" for name, given in (("windows", windows), ("threshold", threshold)) if given is not None
    }
    lengths = sorted(set(noted.get("windows", _USUAL_WINDOWS) if windows is None else windows))
    least = noted.get("threshold", min(classes**-0.5, _STRICTEST)) if threshold is None else threshold
    fitting = lengths and all(_SHORTEST <= length <= _LONGEST for length in lengths)
    require(fitting, f"--windows must be from {_SHORTEST:g} to {_LONGEST:g} seconds each, not {lengths}.")
    require(0 <= least <= 1, f"--threshold is a confidence from 0 to 1, not {least}.")
    shown = ", ".join(f"{length:g}" for length in lengths)
    say(f"Windows of {shown} s ({sources['windows']}). Least confidence {least:.2f} ({sources['threshold']}).")
    return lengths, least
