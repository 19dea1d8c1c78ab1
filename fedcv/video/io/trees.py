"""Trees whose folders name the cameras, the labels and perhaps the splits."""

import logging
import re
from collections import Counter
from pathlib import Path

from fedcv.errors import listing, require
from fedcv.video.io.manifest import Clip
from fedcv.video.io.stills import FLOW, images_in

MANIFEST_ADVICE = (
    "List the clips in a CSV file with the columns path,camera,label, and give that. Optional columns are subject and "
    "split. A clip is a video, a folder of frames or a .npy."
)
ONE_CAMERA = "1"
_FOLDERS_READ = 64
_SPLIT = re.compile(
    r"(?i)(?:(?:bbox|bounding_box|videos?|clips|frames)_)?(train|val|dev|eval|test|query|gallery)(?:ing|id|idation|uation)?"
    r"(?:[ _-]?(?:set|data|split|videos?|clips|frames|images|\d+))?"
)
_CAMERA = re.compile(r"(?i)(cam(era)?|view)([ _-]?\d+|[ _-][a-z])")
_CAMERA_OF_STILL = re.compile(r"(?i)(?<![a-z])(?:c|cam|camera|view)_?(\d{1,3})(?!\d)")
_PICTURES = re.compile(r"(?i)rgb.*|.*rgb|frames?|raw_?frames|images?|imgs?|jpegs?(_\d+)?|videos?")
_log = logging.getLogger("fedcv")

Parts = dict[Path, tuple[str, ...]]
"""By clip, the names from the root down to it."""


def split_named(name: str) -> str:
    return match[1].lower() if (match := _SPLIT.fullmatch(name)) else ""


def marks_of(name: str) -> tuple[str, str]:
    """The split and the role that a folder's name stands for."""
    kind = split_named(name)
    return ("test", kind) if kind in ("query", "gallery") else ({"dev": "val", "eval": "val"}.get(kind, kind), "")


def without_flow(root: Path, sources: list[Path]) -> Parts:
    """Where a folder of pictures has one of optical flow beside it, the flow is left out, and so is that level."""
    parts = {source: source.relative_to(root).parts for source in sources}
    levels = {own[: number + 1] for own in parts.values() for number in range(len(own))}
    flows = {level for level in levels if FLOW.search(level[-1]) and root.joinpath(*level).is_dir()}
    beside = {level[:-1] for level in flows}
    pictures = {level for level in levels - flows if level[:-1] in beside and _PICTURES.fullmatch(level[-1])}
    flows = {level for level in flows if level[:-1] in {other[:-1] for other in pictures}} if pictures else set()
    return {
        source: tuple(name for number, name in enumerate(own) if own[: number + 1] not in pictures)
        for source, own in parts.items()
        if not any(own[: number + 1] in flows for number in range(len(own)))
    }


def read_tree(root: Path, parts: Parts) -> tuple[str, list[Clip]]:
    """The name of the layout, and its clips. A tree that fits none is refused, with what was seen."""
    depths = Counter(map(len, parts.values()))
    depth = depths.most_common(1)[0][0]
    stray = [source for source, own in parts.items() if len(own) != depth]
    start = f"{root} has no manifest, and no layout fits it"
    require(
        not stray, f"{start}: most clips lie {depth - 1} folders down, but not {listing(stray, 3)}. {MANIFEST_ADVICE}"
    )
    levels = [sorted({own[number] for own in parts.values()}) for number in range(depth - 1)]
    roles = ["split" if _are_splits(names, root, number == 0) else "" for number, names in enumerate(levels)]
    had_flow = any(len(source.relative_to(root).parts) > depth for source in parts)
    free = [number for number, role in enumerate(roles) if not role]
    cameras = [number for number in free if all(map(_CAMERA.fullmatch, levels[number]))]
    if len(free) == 2:
        order = free[::-1] if cameras == free[1:] else free
        roles[order[0]], roles[order[1]] = "camera", "label"
    elif len(free) == 1 and ("split" in roles or had_flow) and not cameras:
        roles[free[0]] = "label"
    seen = "; then ".join(listing(names, 4) for names in levels)
    require(
        roles and all(roles) and "label" in roles and roles.count("split") < 2,
        f"{start}: {f'its folders are {seen}' if seen else 'its clips lie loose'}. A tree must be camera/label/clip, "
        f"split/label/clip or split/camera/label/clip. {MANIFEST_ADVICE}",
    )
    if all(source.is_dir() for source in parts):
        _refuse_people(root, list(parts), levels[0] if roles[0] == "label" else [])
    clips = []
    for source, own in parts.items():
        named = dict(zip(roles, own, strict=False))
        split, role = marks_of(named.get("split", ""))
        clips.append(Clip(source, named.get("camera", ONE_CAMERA), named["label"], split=split, role=role))
    return "/".join([*roles, "clip"]), clips


def _refuse_people(root: Path, folders: list[Path], top_labels: list[str]) -> None:
    """A folder with the stills of one person looks like a clip's frames, and a data set's own folder like a label."""
    advice = "If each folder has the stills of one person, give each still a row, with the person as its label."
    require(
        len(top_labels) != 1,
        f"{root} has no manifest, and no layout fits it: all its folders of images lie in {listing(top_labels)}, which "
        f"would be the only label. {MANIFEST_ADVICE} {advice}",
    )
    for folder in folders[:: -(-len(folders) // _FOLDERS_READ)]:
        cameras = {int(match[1]) for image in images_in(folder) if (match := _CAMERA_OF_STILL.search(image.stem))}
        require(
            len(cameras) < 2,
            f"{folder} holds stills from cameras {listing(sorted(cameras))}, by their names, so it is not one clip. "
            f"{MANIFEST_ADVICE} {advice}",
        )


def _are_splits(names: list[str], root: Path, top: bool) -> bool:
    """A class or a camera may be called train too, but not with val or test beside it."""
    splits = [name for name in names if split_named(name)]
    kinds = set(map(split_named, splits))
    if len(splits) == len(names) and (len(kinds) > 1 or len(names) == 1):
        require(
            len(kinds) == len(names), f"{root} has several folders for one split: {listing(names)}. {MANIFEST_ADVICE}"
        )
        return True
    require(
        len(kinds) < 2 or not (top or 2 * len(splits) >= len(names)),
        f"In {root}, {listing(splits)} look like splits, but {listing(sorted(set(names) - set(splits)))} beside them "
        f"do not. {MANIFEST_ADVICE}",
    )
    if splits and top:
        _log.warning("In %s, the folder %s is not taken as a split, as those beside it are not.", root, splits[0])
    return False
