"""What a folder of clips holds, and which of its files no clip uses."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedcv.data.tables import TABLE_SUFFIXES, natural_key
from fedcv.video.io.decode import frame_files
from fedcv.video.io.manifest import IMAGE_SUFFIXES, Clip
from fedcv.video.io.stills import FLOW

_VIDEOS = "mp4 avi mov mkv webm mpg mpeg m4v wmv flv ts mts m2ts m2t gif 3gp 3g2 h264 264 h265 265 hevc asf ogv vob mxf"
_VIDEO_SUFFIXES = {
    f".{name}" for name in f"{_VIDEOS} mjpg mjpeg m1v m2v mpe qt f4v divx dv dav y4m ivf rm rmvb".split()
}


def entries(folder: Path) -> list[Path]:
    names = [name for name in os.listdir(folder) if not name.startswith(".") and name != "__MACOSX"]  # noqa: PTH208
    return [folder / name for name in sorted(names, key=natural_key)]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_source(path: Path) -> bool:
    return is_image(path) or path.suffix.lower() in (*_VIDEO_SUFFIXES, ".npy")


def sources(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Videos, features, and folders that hold only frames, at any depth. Images beside a clip are thumbnails."""
    if folder.resolve() in above:  # a link back to a folder above
        return
    held, found = entries(folder), False
    for entry in held:
        if is_image(entry):
            continue
        for source in sources(entry, above | {folder.resolve()}) if entry.is_dir() else [entry] * is_source(entry):
            found = True
            yield source
    if not found and any(map(is_image, held)):
        yield folder


def left_out(root: Path, clips: list[Clip], listed: bool) -> dict[str, list[Path]]:
    """By reason, the files under a folder that no clip uses. ``listed`` says that the clips are a manifest's."""
    used = {str(file) for clip in clips for file in frame_files(clip)}
    used |= {os.path.normpath(name) for name in used if ".." in name}
    found, seen = defaultdict[str, list[Path]](list), set[str]()
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        for file in (Path(folder, name) for name in sorted(names) if f"{folder}{os.sep}{name}" not in used):
            if not (listed and file.parent == root and file.suffix.lower() in TABLE_SUFFIXES):
                found[_reason(file.relative_to(root), listed)].append(file)
    return dict(found)


def _reason(file: Path, listed: bool) -> str:
    if any(part.startswith(".") or part in ("__MACOSX", "Thumbs.db", "desktop.ini") for part in file.parts):
        return "hidden or system files"
    if not is_source(file):
        return "not a video, an image or a .npy, by their suffix"
    if any(map(FLOW.search, file.parts)):
        return "optical flow"
    if listed:
        return "not in the manifest"
    return "images that are not a clip's frames" if is_image(file) else "outside this layout"
