"""``fedcv inspect``: what a data set holds, or what has left a real site."""

import json
import pkgutil
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from fedcv.cli.options.serving import LAYOUT_OPTIONS
from fedcv.data.tables import HEADER_WITHIN, find_tables, read_text
from fedcv.deploy import audit
from fedcv.errors import listing, require
from fedcv.video.io.decode import is_features, is_frames
from fedcv.video.io.layouts import survey
from fedcv.video.io.manifest import distinct, require_sources

_MULTI_VIEW = (".mat", ".npz", ".xlsx", ".xlsm", ".parquet", ".pq")


def given_options(options: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if options[name] is not None}


def run(options: Namespace) -> None:
    path = Path(options.path).expanduser()
    layout = given_options(options, LAYOUT_OPTIONS)
    if log := audit.find_log(path):
        found, lines = audit.summarise(*log)
    elif is_multi_view(path):
        # By name, as a config would: nothing in fedcv imports fedclust.
        found, lines = pkgutil.resolve_name("fedclust.data.inspection.inspect")(path, **layout)
    else:
        require(not layout, f"--{next(iter(layout), '')} is for multi-view data, and {path} holds clips.")
        found, lines = _inspect_clips(path)
    print(json.dumps(found) if options.json else "\n  ".join(lines))


def is_multi_view(path: Path) -> bool:
    """True for .mat and .npz files, and for tables of which none looks like a manifest."""
    files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path] * path.exists()
    tables = [file for file in find_tables(path) if file.is_file()]
    for table in tables:
        top = "\n".join(read_text(table).split("\n", HEADER_WITHIN)[:HEADER_WITHIN])
        if re.search(r"""(^|[,;\t|])[ "]*(path|camera)s?[ "]*([,;\t|]|$)""", top, re.IGNORECASE | re.MULTILINE):
            return False
    if not tables and any(folder.is_dir() for folder in (path.iterdir() if path.is_dir() else ())):
        return any(file.suffix.lower() in (".mat", ".npz") for file in files)  # a workbook may lie beside clips
    return bool(tables) or any(file.suffix.lower() in _MULTI_VIEW for file in files)


def _inspect_clips(path: Path) -> tuple[dict[str, Any], list[str]]:
    layout, clips = (surveyed := survey(path)).layout, surveyed.clips
    require_sources(clips)
    counts = {}
    for column in ("camera", "label", "subject", "split", "role"):
        tally = Counter(getattr(clip, column) for clip in clips)
        counts[column] = {name: tally[name] for name in distinct(tally)}
    counts["source"] = dict(
        Counter("frames" if is_frames(clip) else "features" if is_features(clip) else "video" for clip in clips)
    )
    found = {
        "samples": len(clips),
        "classes": len(counts["label"]),
        "cameras": len(counts["camera"]),
        "subjects": len(counts["subject"]),
        "unlabelled": sum(not clip.label for clip in clips),
        "segments": sum(clip.start is not None or clip.end is not None for clip in clips),
    }
    lines = [f"{path} ({layout}): " + ", ".join(f"{count} {name}" for name, count in found.items() if count)]
    for column, tally_by_name in counts.items():
        if tally_by_name:
            lines.append(f"by {column}: " + listing((f"{name} ({count})" for name, count in tally_by_name.items()), 40))
    omitted = {reason: len(files) for reason, files in surveyed.left_out.items()}
    return {**found, "layout": layout, "clips_by": counts, "left_out": omitted}, [*lines, *surveyed.omissions()]
