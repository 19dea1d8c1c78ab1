"""Dividing clips into training, validation and test sets, and among clients. A split that leaks is refused."""

import math
import os
import random
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from fedcv.data.policy import Refusal
from fedcv.engine.seeds import derive_seed
from fedcv.errors import FedCVError, listing, require
from fedcv.video.encoders.latents import Latents
from fedcv.video.io.manifest import Clip, distinct
from fedcv.video.io.names import Names, resolve

NO_LABELS = "No training clip has a label. At least one training camera needs some."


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
        require(train or not self.train, "No readable clip is left to train on.")
        return Split(train, val, test, self.unseen_cameras, spare)


def split_clips(
    clips: Sequence[Clip],
    unseen_cameras: Names,
    test_subjects: Names,
    val_subjects: Names,
    test_fraction: float,
    whole: bool = True,
) -> Split:
    """``ClipDataModule`` gives the rules. The run's seed plays no part, so all runs are scored on the same clips.

    Unless ``whole``, the clips are one real site's, and the options may name cameras and people of other sites.
    """
    cameras, subjects = distinct(c.camera for c in clips), distinct(c.subject for c in clips)
    unseen = resolve(unseen_cameras, cameras, "unseen_cameras", "camera", whole)
    tested = resolve(test_subjects, subjects, "test_subjects", "subject", whole)
    validated = resolve(val_subjects, subjects, "val_subjects", "subject", whole)
    if whole:
        require(any(c.label for c in clips), "No clip has a label. Some must, so that there are classes to learn.")
        require(set(cameras) - set(unseen), "data.unseen_cameras names every camera, which leaves none to train on.")
    both = set(tested) & set(validated)
    require(not both, f"The split leaks: {listing(sorted(both))} is in both data.test_subjects and data.val_subjects.")
    marked = any(clip.split for clip in clips)
    by_subject = bool(subjects) and test_subjects != []
    tests_people = test_subjects not in (None, [])
    for clip in clips:
        require(clip.split or not clip.label or not marked, f"{clip} has no split, though other clips have one.")
        require(
            clip.subject or not (tests_people or validated or (by_subject and not marked)),
            f"{clip} has no subject, so it could show someone who is held out. Fill the subject in.",
        )

    if by_subject and not tests_people and not marked:
        if not whole:
            raise Refusal(
                "Real sites must agree on who is held out: set data.test_subjects (to [] for no one), or give the "
                "manifests a split column."
            )
        tests_people = True
        free = sorted({clip.subject for clip in clips if clip.label} - set(validated), key=derive_seed)
        require(len(free) > 1, "There are too few subjects to hold one out. Set data.test_subjects to [].")
        tested = free[: min(len(free) - 1, math.ceil(test_fraction * len(free)))]
    rest = [clip for clip in clips if clip.label and clip.camera not in unseen and clip.subject not in validated]
    drawn = set() if tests_people or marked else _draw(rest, test_fraction)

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
        return "test" if clip in drawn or (clip.camera in unseen and not tests_people) else "train"

    roles: dict[str, list[Clip]] = defaultdict(list)
    for clip in clips:
        roles[role(clip)].append(clip)
    train, spare = ([clip for clip in roles["train"] if (clip.camera in unseen) == held] for held in (False, True))
    val, test = ([clip for clip in roles[name] if clip.label] for name in ("val", "test"))
    spare += [clip for clip in roles["test"] if not (clip.label or clip.split or tests_people)]
    split = Split(train, val, test, unseen, spare)
    require(
        split.train or (not whole and val + test),
        "No clip is left to train on. Check data.unseen_cameras, the subjects and the split column.",
    )
    for camera in unseen:
        require(
            any(clip.camera == camera for clip in split.test + split.val),
            f"data.unseen_cameras: camera {camera} has no labelled test or validation clip to be scored on.",
        )
    _refuse_shared_footage(split)
    if by_subject:
        _refuse_shared_subjects(split)
    return split


def hide_labels(split: Split, cameras: Names, skip: bool, whole: bool = True) -> Split:
    """Empty the labels of these cameras' training clips. With ``skip``, drop all training clips that have none."""
    hidden = resolve(cameras, distinct(c.camera for c in split.train), "unlabelled_cameras", "training camera", whole)
    train = [replace(clip, label="") if clip.camera in hidden else clip for clip in split.train]
    require(not whole or any(clip.label for clip in train), NO_LABELS)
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


def gather_lots(train: Sequence[Clip], by_label: bool) -> dict[str, list[list[Clip]]]:
    """By camera, what clients are dealt: single clips, or with ``by_label`` all its clips of one label."""
    lots: dict[str, dict[object, list[Clip]]] = {camera: {} for camera in distinct(c.camera for c in train)}
    for number, clip in enumerate(train):
        lots[clip.camera].setdefault(clip.label if by_label else number, []).append(clip)
    return {camera: list(found.values()) for camera, found in lots.items()}


def allot_clients(lots: dict[str, int], num_clients: int | None, by_label: bool) -> dict[str, int]:
    """How many clients each camera has, given how many lots. They are spread evenly."""
    total = len(lots) if num_clients is None else num_clients
    require(
        total >= len(lots),
        f"data.num_clients is {total}, but each of the {len(lots)} training cameras needs a client. "
        "To train on pooled data, add --config method/centralized.",
    )
    most, unit = sum(lots.values()), "pairs of camera and identity" if by_label else "training clips"
    require(total <= most, f"data.num_clients is {total}, but there are only {most} {unit}.")
    counts = dict.fromkeys(lots, 0)
    for _ in range(total):
        with_room = (camera for camera in lots if counts[camera] < lots[camera])
        counts[min(with_room, key=lambda camera: (counts[camera], -lots[camera]))] += 1
    return counts


def deal_clients(
    train: Sequence[Clip], clients: int | dict[str, int] | None, by_label: bool = False
) -> dict[str, list[list[Clip]]]:
    """By camera, its clients' clips. ``clients`` is their number in all, or by camera."""
    by_camera = gather_lots(train, by_label)
    sizes = {camera: len(lots) for camera, lots in by_camera.items()}
    counts = clients if isinstance(clients, dict) else allot_clients(sizes, clients, by_label)
    for camera, lots in by_camera.items():
        random.Random(derive_seed("deal", camera)).shuffle(lots)
    return {
        camera: [[clip for lot in lots[i :: counts[camera]] for clip in lot] for i in range(counts[camera])]
        for camera, lots in by_camera.items()
    }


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
    uses: dict[str, list[tuple[float, float, str, Clip]]] = defaultdict(list)
    for role, clips in (("training", split.train), ("validation", split.val), ("test", split.test)):
        for clip in clips:
            uses[os.path.realpath(clip.path)].append((clip.start or 0.0, clip.end or math.inf, role, clip))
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
