"""Which clips each site of a run holds: the clients, and the cameras that only score."""

from collections.abc import Iterator
from typing import NamedTuple

from fedcv.video.data.splits import Split
from fedcv.video.io.manifest import Clip, distinct


class Holding(NamedTuple):
    """One site's clips.

    Attributes:
        kind: seen, unseen or uncalibrated.
        calibrating: The clips that its camera's statistics come from, under calibration.
    """

    name: str
    camera: str
    kind: str
    train: list[Clip]
    val: list[Clip]
    test: list[Clip]
    calibrating: list[Clip]


def holdings(
    split: Split, clients: dict[str, list[list[Clip]]], calibration: str | None, on_pixels: bool
) -> Iterator[Holding]:
    """The clients, and then the cameras that do not train: as they calibrate, and as they would be without.

    A camera's held-out clips are dealt among its clients, so each is scored once, by one of that camera's models.

    Args:
        clients: For each training camera, its clients' training clips.
    """
    for camera in dict.fromkeys([*clients, *distinct(clip.camera for clip in split.val + split.test)]):
        trained, val, test, spare = (
            [clip for clip in part if clip.camera == camera]
            for part in (split.train, split.val, split.test, split.spare)
        )
        name, shares = f"camera {camera}", clients.get(camera, [])
        for number, train in enumerate(shares):
            client = f"{name}, client {number + 1}" if len(shares) > 1 else name
            dealt = slice(number, None, len(shares))
            # The BatchNorm statistics of a few people would make a camera's clients' embeddings incomparable.
            yield Holding(client, camera, "seen", train, val[dealt], test[dealt], trained if on_pixels else train)
        if shares:
            continue
        own = {"test": val or test, "others": spare}.get(calibration or "", [])
        if val and own is val:  # so that validation scores owe nothing to test clips
            yield Holding(name, camera, "unseen", [], val, [], val)
            yield Holding(f"{name}, test", camera, "unseen", [], [], test, test)
        else:
            yield Holding(name, camera, "unseen", [], val, test, own)
        if own:
            yield Holding(f"{name}, uncalibrated", camera, "uncalibrated", [], val, test, [])
