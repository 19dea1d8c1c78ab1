"""The layouts in which data sets are published. Each reader gives no clips unless the names fit its layout."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from fedcv.data.tables import read_text
from fedcv.errors import FedCVError, listing, require
from fedcv.video.io.files import entries, is_image
from fedcv.video.io.manifest import Clip
from fedcv.video.io.stills import images_in
from fedcv.video.io.trees import marks_of, split_named

_MCAD = re.compile(r"(ID\d+)_[A-Za-z]_((?:Cam|PTZ)\d+)_(A\d+)_S\d+")
_NTU = re.compile(r"S\d{3}C(\d{3})P(\d{3})R\d{3}(A\d{3})")
_DUKE = re.compile(r"(\d+)_?C(\d+)_?F\d+_?X\d+")
_MSMT = re.compile(r"(\d{4})_\d{3}_(\d\d)_\d{4}[a-z]+_")
_PRID_SHARED = 200
"""In PRID 2011, a higher number stands for different people on the two cameras."""
_WARD = re.compile(r"(\d{4})(\d{4})\d{4}")
_MARKET = re.compile(r"(-1|\d+)_c(\d+)(?:s\d+)?_")
_MARKET_FOLDERS = {
    "bounding_box_train": ("train", ""),
    "query": ("test", "query"),
    "bounding_box_test": ("test", "gallery"),
}


def _tracklet(folder: Path, names: list[str], camera: int, label: int, split: str = "", role: str = "") -> Clip:
    return Clip(folder / names[0], str(camera), str(label), split=split, role=role, frames=tuple(names))


def mars(root: Path) -> list[Clip]:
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


def ward(root: Path) -> list[Clip]:
    """Frames named by person, camera and frame, in the folder or one below it."""
    held = entries(root)
    folders = [entry for entry in held if not is_image(entry) and entry.is_dir()]
    for folder in (root, *(folders if len(folders) <= 2 else ())):
        images = [entry for entry in entries(folder) if is_image(entry)]
        tracklets: dict[tuple[int, int], list[str]] = defaultdict(list)
        for image in images:
            if (match := _WARD.fullmatch(image.stem)) and 0 < int(match[2]) < 100:
                tracklets[int(match[2]), int(match[1])].append(image.name)
        if tracklets and sum(map(len, tracklets.values())) == len(images):
            return [_tracklet(folder, names, *key) for key, names in tracklets.items()]
    return []


def market(root: Path) -> list[Clip]:
    """Stills in Market-1501's three folders, or all in one."""
    folders = {root / name: marks for name, marks in _MARKET_FOLDERS.items() if (root / name).is_dir()}
    clips, others = [], []
    for folder, marks in (folders or {root: ("", "")}).items():
        for image in filter(is_image, entries(folder)):
            if match := _MARKET.match(image.name):
                clips.append(_tracklet(folder, [image.name], int(match[2]), int(match[1]), *marks))
            else:
                others.append(image)
    require(not (clips and others), f"These are not named like 0002_c1s1_000451_03.jpg: {listing(others, 5)}")
    return clips


def mcad(root: Path, sources: list[Path]) -> list[Clip]:
    found = _all_named(sources, _MCAD, "ID0030_D_Cam04_A09_S03")
    return [Clip(source, match[2], match[3], match[1]) for source, match in found.items()]


def ntu(root: Path, sources: list[Path]) -> list[Clip]:
    """Beside the RGB videos, the depth and infrared ones are left out. The user's own camera/label folders win."""
    if not any(_NTU.match(source.name) for source in sources):
        return []
    found = _all_named([s for s in sources if "_rgb" in s.name] or sources, _NTU, "S001C002P003R002A013_rgb.avi")
    places = {source: source.relative_to(root).parts for source in found}
    cameras = {(places[source][0], match[1]) for source, match in found.items()}
    if {len(parts) for parts in places.values()} == {3} and len(cameras) == len(dict(cameras)) > 1:
        return []
    return [
        Clip(source, str(int(match[1])), match[3], str(int(match[2])), _marks(places[source])[0])
        for source, match in found.items()
    ]


def duke(root: Path, sources: list[Path]) -> list[Clip]:
    """split/person/tracklet, with frames that are named by person and camera."""
    if not any(_DUKE.match(image.name) for source in sources[:1] if source.is_dir() for image in images_in(source)):
        return []
    clips = []
    for source in sources:
        frames = _all_named(images_in(source) if source.is_dir() else [source], _DUKE, "0001_C6_F0001_X30823.jpg", True)
        named = {(int(match[1]), int(match[2])) for match in frames.values()}
        require(len(named) == 1, f"{source} holds frames of more than one person or camera.")
        (person, camera), (split, role) = named.pop(), _marks(source.relative_to(root).parts)
        clips.append(Clip(source, str(camera), str(person), split=split, role=role))
    return clips


def msmt(root: Path, sources: list[Path]) -> list[Clip]:
    """split/person/still, with lists beside the splits that say which test stills are queries.

    Training and test people are each numbered from 0. Those of list_val.txt are training people, so they train.
    """
    if not any(_MSMT.match(image.name) for source in sources[:1] if source.is_dir() for image in images_in(source)):
        return []
    stills = [image for source in sources for image in (images_in(source) if source.is_dir() else [source])]
    homes = {still.parents[2] for still in stills}
    require(len(homes) == 1, f"{root} holds several copies of MSMT17. Give one of {listing(sorted(homes), 3)}.")
    listed = homes.pop() / "list_query.txt"
    queries = {Path(word).name for word in read_text(listed).split()} if listed.exists() else set()
    clips = []
    for still, match in _all_named(stills, _MSMT, "0000_000_01_0303morning_0015_0.jpg").items():
        folder = still.parents[1].name.lower()
        split = next((name for name in ("train", "test") if name in folder), "")
        role = ("query" if still.name in queries else "gallery") if queries and split == "test" else ""
        person = f"{'test ' * (split == 'test')}{int(match[1])}"
        clips.append(Clip(still, str(int(match[2])), person, split=split, role=role, frames=(still.name,)))
    return clips


def ilids(root: Path, sources: list[Path]) -> list[Clip]:
    found = _people(root, sources, r"cam(\d)", r"person(\d+)", "sequences")
    return [Clip(source, camera, str(person)) for source, camera, person in found]


def prid(root: Path, sources: list[Path]) -> list[Clip]:
    found = _people(root, sources, r"cam_([a-z])", r"person_(\d+)", "multi_shot")
    return [Clip(source, c, f"{person}{c * (person > _PRID_SHARED)}") for source, c, person in found]


def _people(root: Path, sources: list[Path], camera: str, person: str, moving: str) -> list[tuple[Path, str, int]]:
    """A folder of frames for each camera and person. Those outside the folder ``moving`` are single shots."""
    sources = [source for source in sources if moving in source.relative_to(root).parts] or sources
    found = [(s, re.fullmatch(camera, s.parent.name), re.fullmatch(person, s.name)) for s in sources]
    fitting = [(source, one[1], int(other[1])) for source, one, other in found if one and other]
    return fitting if len(fitting) == len(found) else []


def _marks(parts: tuple[str, ...]) -> tuple[str, str]:
    return next((marks_of(part) for part in parts[:-1] if split_named(part)), ("", ""))


def _all_named(paths: list[Path], pattern: re.Pattern, example: str, always: bool = False) -> dict[Path, re.Match]:
    """If any has such a name, all must."""
    found = {path: match for path in paths if (match := pattern.match(path.name))}
    others = [path for path in paths if path not in found]
    require(not ((found or always) and others), f"These are not named like {example}: {listing(others, 5)}")
    return found
