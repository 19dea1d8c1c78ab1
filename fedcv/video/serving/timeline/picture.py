"""A timeline as a picture: a panel for each recording, with a lane for each label, and for each track's."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fedcv.errors import listing, require
from fedcv.storage.files import replacing

if TYPE_CHECKING:
    from fedcv.video.serving.timeline.recordings import Recording

_log = logging.getLogger("fedcv")
_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PANELS = 24
_LANE, _MARGIN = 0.22, 0.9  # inches


def check_suffix(path: Path) -> None:
    require(path.suffix.lower() in _SUFFIXES, f"The picture {path} must end in one of {listing(_SUFFIXES)}.")


def draw(recordings: Sequence["Recording"], classes: Sequence[str], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    check_suffix(path)
    if len(recordings) > _MOST_PANELS:
        _log.warning("The picture shows the first %d of the %d recordings.", _MOST_PANELS, len(recordings))
    shown = recordings[:_MOST_PANELS]
    lanes = [sorted({(event.track or 0, event.label) for event in found.events}) for found in shown]
    heights = [_LANE * max(1, len(labels)) + _MARGIN for labels in lanes]
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((9, sum(heights)), layout="constrained")
        panels = figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0]
        for axes, found, labels in zip(panels, shown, lanes, strict=True):
            for lane, label in enumerate(labels):
                own = [event for event in found.events if (event.track or 0, event.label) == label]
                colours = [(0.0, 0.447, 0.698, 0.2 + 0.8 * event.confidence) for event in own]
                axes.broken_barh([(e.start, e.end - e.start) for e in own], (lane - 0.35, 0.7), facecolors=colours)
            remark = " (not read to its end)" if found.fault else "" if labels else " (no events)"
            axes.set_title(found.clip.path.name + remark, loc="left", fontsize=10)
            axes.set_yticks(range(len(labels)), [f"track {n}: " * bool(n) + classes[k] for n, k in labels])
            axes.set(xlim=(found.start, max(found.end, found.start + 1)), ylim=(max(1, len(labels)) - 0.5, -0.5))
            axes.spines[["top", "right"]].set_visible(False)
        panels[-1].set_xlabel("Seconds. Darker events have a higher confidence.")
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower())
