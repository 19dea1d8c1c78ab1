"""Searching raw recordings for the person in a picture."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedcv.errors import require, require_positive
from fedcv.video.encoders.base import leaves_of
from fedcv.video.io.decode import sample_indices
from fedcv.video.io.layouts import read_and_say
from fedcv.video.io.motion import cut_out
from fedcv.video.models.client import ClipClient
from fedcv.video.tracking.follower import RATE, choose_detector
from fedcv.video.tracking.people import SURE, sides
from fedcv.video.tracking.tracks import Tracks, find_tracks

_log = logging.getLogger("fedcv")
_MOMENTS = 8  # of a track
_PLACE = ("path", "camera", "track", "start", "end", "time", "x", "y", "width", "height")


def find_sightings(
    model: ClipClient,
    path: str | os.PathLike,
    gallery: str | os.PathLike,
    top: int = 10,
    camera: str | None = None,
    skip_unreadable: bool | None = None,
    detector: str | None = None,
    frame_rate: float | None = None,
) -> dict[str, list[Any]]:
    """For each picture or clip in ``path``, the ``top`` tracks in the recordings of ``gallery`` that look most like it.

    A track's embedding is the mean over a few of its moments. The time and the box are those of the most similar one.
    A recording that names no camera has its file's name for one.
    """
    require_positive("predict", top=top, frame_rate=frame_rate)
    recordings = read_and_say(Path(gallery).expanduser(), labelled=False)[1]
    queries = model.read(path, camera, skip_unreadable, tolerated=1)
    asked, blank = model.apply_to(queries, model), queries.unanswered()
    require(len(blank) < len(asked), f"{path} holds only blank clips, which show no one to search for.")
    finder, best = choose_detector(detector, str(model.device)), [list[tuple[float, tuple]]() for _ in asked]
    for clip in recordings:
        tracks, name = find_tracks(clip, finder, RATE, frame_rate), clip.camera or clip.path.stem
        if tracks.fault:
            require(skip_unreadable is not False, f"{clip}: {tracks.fault}.")
            _log.warning("%s was not searched to its end: %s.", clip, tracks.fault)
        with model.at_camera(name):
            embedded = _embedded(model, tracks)
        for number, (frames, embeddings) in embedded.items():
            track, alike = tracks.by_number[number], asked @ F.normalize(embeddings.mean(0), dim=0)
            span = tracks.times[track.first], tracks.times[track.first + len(track.boxes) - 1]
            for query, moment in enumerate((asked @ embeddings.T).argmax(1).tolist()):
                box, times = track.boxes[frames[moment] - track.first], [*span, tracks.times[frames[moment]]]
                place = *np.round(times, 3).tolist(), *np.round([*box[:2], *sides(box)], 1).tolist()
                best[query].append((float(alike[query]), (str(clip.path), name, number, *place)))
        best = [sorted(found, key=lambda match: -match[0])[:top] for found in best]
    rows = [(q, rank, *match) for q, found in enumerate(best) if q not in blank for rank, match in enumerate(found, 1)]
    require(rows, f"No one was found in {gallery}. With --by_track it must hold recordings, and not single pictures.")
    return {
        **queries.columns([row[0] for row in rows]),
        "rank": [row[1] for row in rows],
        **{f"match_{name}": [row[3][place] for row in rows] for place, name in enumerate(_PLACE)},
        "similarity": [round(row[2], 4) for row in rows],
    }


@torch.no_grad()
def _embedded(model: ClipClient, tracks: Tracks) -> dict[int, tuple[list[int], Tensor]]:
    """By track, some of the frames in which its person is plain to see, and their embeddings."""
    moments: dict[int, list[int]] = {}
    for number, track in tracks.by_number.items():
        plain = np.flatnonzero(track.boxes[:, 4] >= min(SURE, track.boxes[:, 4].max()))
        moments[number] = np.unique(track.first + plain[sample_indices(len(plain), _MOMENTS + 2)[1:-1]]).tolist()
    found: dict[int, list[Tensor]] = {number: [] for number in moments}
    for frame, (_, picture, boxes) in enumerate(tracks.again("Frames compared") if moments else ()):
        for number in (number for number in boxes if frame in moments[number]):
            whole, latents = picture(tracks.size, None), []
            for encoder in leaves_of(model.encoder):
                still = torch.tensor(cut_out(whole, boxes[number], encoder.size))
                latents.append(encoder.encode(still.repeat(1, encoder.frames, 1, 1, 1)).to(model.device))
            found[number].append(model(torch.cat(latents, 2)).float().cpu())
    return {number: (moments[number], torch.cat(found[number])) for number in moments}
