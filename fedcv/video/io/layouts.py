"""Data sets of clips as they come: MARS, MCAD, WARD, Market-1501, and camera/label/clip trees."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fedcv.data.tables import find_tables, natural_key, read_text
from fedcv.errors import FedCVError, listing, require
from fedcv.video.io.manifest import IMAGE_SUFFIXES, Clip, read_manifest

JUNK = "-1"
"""In re-identification, the label of a detection that no ranking counts."""

_VIDEO_SUFFIXES = {
    ".mp4",
    ".avi",
    ".mov",
    ".mkv",
    ".webm",
    ".mpg",
    ".mpeg",
    ".m4v",
    ".wmv",
    ".flv",
    ".ts",
    ".mts",
    ".gif",
}
_MCAD = re.compile(r"(ID\d+)_[A-Za-z]_((?:Cam|PTZ)\d+)_(A\d+)_S\d+")
_WARD = re.compile(r"(\d{4})(\d{4})\d{4}")
_MARKET = re.compile(r"(-1|\d+)_c(\d+)(?:s\d+)?_")
_MARKET_FOLDERS = {
    "bounding_box_train": ("train", ""),
    "query": ("test", "query"),
    "bounding_box_test": ("test", "gallery"),
}


def read_clips(path: Path, labelled: bool = True) -> tuple[str, list[Clip]]:
    """The name of the layout, and its clips. Unless ``labelled``, they need no label or camera, and may lie loose."""
    require(path.exists(), f"{path} does not exist.")
    path = path.absolute()
    if _is_source(path) and path.is_file():
        require(not labelled, f"{path} is one clip. Training needs a manifest or a folder of clips.")
        return "one clip", [Clip(path, "", "")]
    if path.is_file() or find_tables(path):
        return "manifest", read_manifest(path, labelled)
    readers: dict[str, Callable[[Path], list[Clip]]] = {
        "MARS": _mars,
        "WARD": _ward,
        "Market-1501": _market,
        "MCAD": _mcad,
    }
    for name, reader in readers.items():
        if clips := reader(path):
            return name, clips
    found = list(_sources(path))
    require(found, f"{path} holds no manifest (a CSV with path, camera and label), and no videos or frames.")
    stray = [source for source in found if len(source.relative_to(path).parts) != 3]
    if not stray:
        return "camera/label/clip", [Clip(source, source.parents[1].name, source.parent.name) for source in found]
    require(
        not labelled,
        f"{path} has no manifest, so its clips must lie in camera/label/clip, and these do not: {listing(stray, 3)}. "
        "A clip is a video, a folder of frames or a .npy.",
    )
    return "loose clips", [Clip(source, "", "") for source in found]


def _entries(folder: Path) -> list[Path]:
    names = [name for name in os.listdir(folder) if not name.startswith(".") and name != "__MACOSX"]  # noqa: PTH208
    return [folder / name for name in sorted(names, key=natural_key)]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_source(path: Path) -> bool:
    return _is_image(path) or path.suffix.lower() in (*_VIDEO_SUFFIXES, ".npy")


def _sources(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Videos, features, and folders that hold only frames, at any depth. Images beside a clip are thumbnails."""
    if folder.resolve() in above:  # a link back to a folder above
        return
    entries, found = _entries(folder), False
    for entry in entries:
        if _is_image(entry):
            continue
        for source in _sources(entry, above | {folder.resolve()}) if entry.is_dir() else [entry] * _is_source(entry):
            found = True
            yield source
    if not found and any(map(_is_image, entries)):
        yield folder


def _tracklet(folder: Path, names: list[str], camera: int, label: int, split: str = "", role: str = "") -> Clip:
    return Clip(folder / names[0], str(camera), str(label), split=split, role=role, frames=tuple(names))


def _mars(root: Path) -> list[Clip]:
    if not (root / "info" / "tracks_train_info.mat").exists():
        return []
    queries, clips = set(_read_matrix(root / "info" / "query_IDX.mat").ravel().tolist()), []
    for split in ("train", "test"):
        listed = root / "info" / f"{split}_name.txt"
        names, tracks = read_text(listed).split(), _read_matrix(root / "info" / f"tracks_{split}_info.mat")
        require(
            tracks.shape[1] == 4 and tracks[:, 0].min() >= 1 and tracks[:, 1].max() <= len(names),
            f"{listed} has {len(names)} frames, which do not fit tracks_{split}_info.mat.",
        )
        for row, (first, last, identity, camera) in enumerate(tracks.tolist(), 1):
            frames = names[first - 1 : last]
            role = "" if split == "train" else "both" if row in queries else "gallery"
            clips.append(_tracklet(root / f"bbox_{split}" / frames[0][:4], frames, camera, identity, split, role))
    return clips


def _read_matrix(path: Path) -> np.ndarray:
    import scipy.io

    try:
        (matrix,) = (value for name, value in scipy.io.loadmat(path).items() if not name.startswith("__"))
        return matrix.astype(np.int64)
    except Exception as error:  # scipy raises many types for a damaged file
        raise FedCVError(f"{path} is missing or damaged: {error}.") from error


def _ward(root: Path) -> list[Clip]:
    """Frames named by person, camera and frame, in the folder or one below it."""
    entries = _entries(root)
    folders = [entry for entry in entries if not _is_image(entry) and entry.is_dir()]
    for folder in (root, *(folders if len(folders) <= 2 else ())):
        images = [entry for entry in _entries(folder) if _is_image(entry)]
        tracklets: dict[tuple[int, int], list[str]] = defaultdict(list)
        for image in images:
            if (match := _WARD.fullmatch(image.stem)) and 0 < int(match[2]) < 100:
                tracklets[int(match[2]), int(match[1])].append(image.name)
        if tracklets and sum(map(len, tracklets.values())) == len(images):
            return [_tracklet(folder, names, *key) for key, names in tracklets.items()]
    return []


def _market(root: Path) -> list[Clip]:
    """Stills in Market-1501's three folders, or all in one."""
    folders = {root / name: marks for name, marks in _MARKET_FOLDERS.items() if (root / name).is_dir()}
    clips, others = [], []
    for folder, marks in (folders or {root: ("", "")}).items():
        for image in filter(_is_image, _entries(folder)):
            if match := _MARKET.match(image.name):
                clips.append(_tracklet(folder, [image.name], int(match[2]), int(match[1]), *marks))
            else:
                others.append(image)
    require(not (clips and others), f"These are not named like 0002_c1s1_000451_03.jpg: {listing(others, 5)}")
    return clips


def _mcad(root: Path) -> list[Clip]:
    found = [(source, _MCAD.match(source.name)) for source in _sources(root)]
    clips = [Clip(source, match[2], match[3], match[1]) for source, match in found if match]
    others = [source for source, match in found if not match]
    require(not (clips and others), f"These are not named like ID0030_D_Cam04_A09_S03: {listing(others, 5)}")
    return clips
