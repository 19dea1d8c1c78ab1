"""Dividing clips into training, validation and test sets, and among clients. A split that leaks is refused."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedcv.engine.seeds import derive_seed
from fedcv.errors import FedCVError, listing, require, suggestion
from fedcv.video.latents import Latents
from fedcv.video.manifest import Clip, distinct

Names = list[str | int] | str | int | None
"""Cameras or subjects as users give them: a list, one name, or names joined by commas. 36-70 is a range."""


@dataclass(frozen=True)
class Split:
    train: list[Clip]
    val: list[Clip]
    test: list[Clip]
    unseen_cameras: list[str]
    spare: list[Clip]
    """Clips that would have trained, had their cameras not been unseen."""

    def only(self, clips: Container[Clip]) -> "Split":
        train, val, test, spare = (
            [c for c in part if c in clips] for part in (self.train, self.val, self.test, self.spare)
        )
        require(train, "No readable clip is left to train on.")
        return Split(train, val, test, self.unseen_cameras, spare)


def split_clips(
    clips: Sequence[Clip], unseen_cameras: Names, test_subjects: Names, val_subjects: Names, test_fraction: float
) -> Split:
    """``ClipDataModule`` gives the rules. The run's seed plays no part, so all runs are scored on the same clips."""
    cameras, subjects = distinct(c.camera for c in clips), distinct(c.subject for c in clips)
    unseen = _resolve(unseen_cameras, cameras, "unseen_cameras", "camera")
    tested = _resolve(test_subjects, subjects, "test_subjects", "subject")
    validated = _resolve(val_subjects, subjects, "val_subjects", "subject")
    require(any(clip.label for clip in clips), "No clip has a label. Some must, so that there are classes to learn.")
    require(set(cameras) - set(unseen), "data.unseen_cameras names every camera, which leaves none to train on.")
    both = set(tested) & set(validated)
    require(not both, f"The split leaks: {listing(sorted(both))} is in both data.test_subjects and data.val_subjects.")
    marked = any(clip.split for clip in clips)
    by_subject = bool(subjects) and test_subjects != []
    for clip in clips:
        require(clip.split or not clip.label or not marked, f"{clip} has no split, though other clips have one.")
        require(
            clip.subject or not (tested or validated or (by_subject and not marked)),
            f"{clip} has no subject, so it could show someone who is held out. Fill the subject in.",
        )

    if by_subject and not tested and not marked:
        free = sorted({clip.subject for clip in clips if clip.label} - set(validated), key=derive_seed)
        require(len(free) > 1, "There are too few subjects to hold one out. Set data.test_subjects to [].")
        tested = free[: min(len(free) - 1, math.ceil(test_fraction * len(free)))]
    rest = [clip for clip in clips if clip.label and clip.camera not in unseen and clip.subject not in validated]
    drawn = set() if tested or marked else _draw(rest, test_fraction)

    def role(clip: Clip) -> str:
        if clip.subject in tested:
            require(
                clip.split != "train" or clip.camera in unseen,
                f"The split leaks: {clip.subject} is in data.test_subjects, but {clip} is marked train.",
            )
            return "test"
        if clip.subject in validated:
            require(clip.split != "test", f"{clip.subject} is in data.val_subjects, but {clip} is marked test.")
            return "val"
        if marked:
            return clip.split or "train"
        return "test" if clip in drawn or (clip.camera in unseen and not tested) else "train"

    roles: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        roles[role(clip)].append(clip)
    train, spare = ([clip for clip in roles["train"] if (clip.camera in unseen) == held] for held in (False, True))
    val, test = ([clip for clip in roles[name] if clip.label] for name in ("val", "test"))
    spare += [clip for clip in roles["test"] if not (clip.label or clip.split or tested)]
    split = Split(train, val, test, unseen, spare)
    require(split.train, "No clip is left to train on. Check data.unseen_cameras, the subjects and the split column.")
    for camera in unseen:
        require(
            any(clip.camera == camera for clip in split.test + split.val),
            f"data.unseen_cameras: camera {camera} has no labelled test or validation clip to be scored on.",
        )
    _refuse_shared_footage(split)
    if by_subject:
        _refuse_shared_subjects(split)
    return split


def hide_labels(split: Split, cameras: Names, skip: bool) -> Split:
    """Empty the labels of these cameras' training clips. With ``skip``, drop all training clips that have none."""
    hidden = _resolve(cameras, distinct(clip.camera for clip in split.train), "unlabelled_cameras", "training camera")
    train = [replace(clip, label="") if clip.camera in hidden else clip for clip in split.train]
    require(any(clip.label for clip in train), "No training clip has a label. At least one training camera needs some.")
    if not skip:
        return replace(split, train=train)
    # A camera that is left out must not be scored as an unseen one, or the two runs could not be compared.
    kept = {clip.camera for clip in train if clip.label}
    gone = {clip.camera for clip in train} - kept
    val, test = ([clip for clip in part if clip.camera not in gone] for part in (split.val, split.test))
    return replace(split, train=[clip for clip in train if clip.label], val=val, test=test)


def refuse_copies(split: Split, latents: Latents) -> None:
    """Refuse a held-out clip that is a training clip under another name."""
    trained = {latents.checksums[clip]: clip for clip in split.train}
    for clip in split.val + split.test:
        twin, latent = trained.get(latents.checksums[clip]), latents.values[clip]
        # Clips in which nothing moves may have equal latents without being copies.
        if twin is not None and latent.min() != latent.max():
            raise FedCVError(f"The split leaks: held-out {clip} has the same content as training clip {twin}.")


def deal_clients(train: Sequence[Clip], num_clients: int | None, by_label: bool = False) -> dict[str, list[list[Clip]]]:
    """By camera, its clients' clips. Clients are spread evenly over cameras, and a camera's clips over its clients.

    With ``by_label``, a camera's clips of one label stay together.
    """
    lots: dict[str, dict[object, list[Clip]]] = {camera: {} for camera in distinct(c.camera for c in train)}
    for number, clip in enumerate(train):
        lots[clip.camera].setdefault(clip.label if by_label else number, []).append(clip)
    by_camera = {camera: list(found.values()) for camera, found in lots.items()}
    total = len(by_camera) if num_clients is None else num_clients
    require(
        total >= len(by_camera),
        f"data.num_clients is {total}, but each of the {len(by_camera)} training cameras needs a client. "
        "To train on pooled data, add --config method/centralized.",
    )
    most, unit = sum(map(len, by_camera.values())), "pairs of camera and identity" if by_label else "training clips"
    require(total <= most, f"data.num_clients is {total}, but there are only {most} {unit}.")
    counts = dict.fromkeys(by_camera, 0)
    for _ in range(total):
        with_room = (camera for camera, clips in by_camera.items() if counts[camera] < len(clips))
        counts[min(with_room, key=lambda camera: (counts[camera], -len(by_camera[camera])))] += 1
    for camera, clips in by_camera.items():
        random.Random(derive_seed("deal", camera)).shuffle(clips)
    return {
        camera: [[clip for lot in found[i :: counts[camera]] for clip in lot] for i in range(counts[camera])]
        for camera, found in by_camera.items()
    }


def _resolve(given: Names, known: list[str], option: str, column: str) -> list[str]:
    if given is None:
        return []
    if not isinstance(given, list):
        given = [given] if str(given) in known else [part.strip() for part in str(given).split(",")]
    found = []
    for name in map(str, given):
        require(known, f"data.{option} names {name}, but the manifest has no {column}s.")
        if name not in known and (ends := re.fullmatch(r"(\d+)-(\d+)", name)):
            inside = [k for k in known if k.isdecimal() and int(ends[1]) <= int(k) <= int(ends[2])]
            require(inside, f"data.{option}: no {column} is in {name}. The {column}s are {listing(known)}.")
            found += inside
            continue
        # 4 also names a camera that the manifest spells 04 or 4.0.
        matches = (
            [name] if name in known else [k for k in known if name.isdigit() and re.fullmatch(rf"0*{name}(\.0+)?", k)]
        )
        require(
            len(matches) == 1,
            f"data.{option}: there is no {column} {name}.{suggestion(name, known)} The {column}s are {listing(known)}.",
        )
        found += matches
    return distinct(found)


def _draw(clips: list[Clip], fraction: float) -> set[Clip]:
    """A fixed share of the clips of each camera and label. The last of them always stays."""
    cells: dict[tuple[str, str], list[Clip]] = defaultdict(list)
    for clip in clips:
        cells[clip.camera, clip.label].append(clip)
    return {
        clip
        for cell, members in cells.items()
        for clip in random.Random(derive_seed(*cell)).sample(
            members, min(len(members) - 1, round(fraction * len(members)))
        )
    }


def _refuse_shared_footage(split: Split) -> None:
    uses: dict[Path, list[tuple[float, float, str, Clip]]] = defaultdict(list)
    for role, clips in (("training", split.train), ("validation", split.val), ("test", split.test)):
        for clip in clips:
            uses[clip.path.resolve()].append((clip.start or 0.0, clip.end or math.inf, role, clip))
    for segments in uses.values():
        furthest: dict[str, tuple[float, Clip]] = {}
        for start, end, role, clip in sorted(segments, key=lambda segment: segment[0]):
            for other_role, (other_end, other) in furthest.items():
                if other_role != role and start < other_end:
                    raise FedCVError(
                        f"The split leaks: {role} clip {clip} shares footage with {other_role} clip {other}."
                    )
            if role not in furthest or end > furthest[role][0]:
                furthest[role] = (end, clip)


def _refuse_shared_subjects(split: Split) -> None:
    trained = {clip.subject: clip for clip in split.train if clip.subject}
    for clip in split.test:
        if clip.subject in trained:
            raise FedCVError(
                f"The split leaks: subject {clip.subject} trains in {trained[clip.subject]} and is tested in "
                f"{clip}. If the same people are meant to be in both, set data.test_subjects to []."
            )
