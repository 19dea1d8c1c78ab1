"""``fedcv inspect``: what a data set holds."""

import json
from collections import Counter
from pathlib import Path

from fedcv.errors import listing
from fedcv.video.decode import is_features
from fedcv.video.manifest import distinct, find_manifest, read_manifest, require_sources


def inspect(path: Path, as_json: bool) -> None:
    manifest = find_manifest(path)
    clips = read_manifest(manifest)
    require_sources(clips)
    counts = {}
    for column in ("camera", "label", "subject", "split"):
        tally = Counter(getattr(clip, column) for clip in clips)
        counts[column] = {name: tally[name] for name in distinct(tally)}
    counts["source"] = dict(
        Counter(
            "frame folder" if clip.path.is_dir() else "features" if is_features(clip) else "video" for clip in clips
        )
    )
    found = {
        "samples": len(clips),
        "classes": len(counts["label"]),
        "cameras": len(counts["camera"]),
        "subjects": len(counts["subject"]),
        "unlabelled": sum(not clip.label for clip in clips),
        "segments": sum(clip.start is not None or clip.end is not None for clip in clips),
    }
    if as_json:
        print(json.dumps({**found, "clips_by": counts}))
        return
    print(f"{manifest}: " + ", ".join(f"{count} {name}" for name, count in found.items() if count))
    for column, tally_by_name in counts.items():
        if tally_by_name:
            print(f"  by {column}: " + listing((f"{name} ({count})" for name, count in tally_by_name.items()), 40))
