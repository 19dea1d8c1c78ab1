"""What a run says of its clips before it trains."""

import logging
from collections import Counter

from fedcv.errors import listing
from fedcv.system.console import say
from fedcv.video.data.agreement import FADING
from fedcv.video.data.splits import Split
from fedcv.video.io.layouts import JUNK
from fedcv.video.io.manifest import Clip, distinct

_log = logging.getLogger("fedcv")


def say_split(split: Split, classes: set[str], known: set[str], whole: bool) -> None:
    """``known`` has the classes of the model that the run starts from. Unless ``whole``, other sites have more."""
    trained, people = set(distinct(c.label for c in split.train)), distinct(c.subject for c in split.test)
    cameras, unlabelled = distinct(c.camera for c in split.train), sum(not clip.label for clip in split.train)
    unseen = sum(clip.camera not in cameras for clip in split.test)
    training = f"{len(split.train)} clips of {len(trained)} classes, from cameras {listing(cameras)}"
    say(
        f"Training: {training if split.train else 'no clips'}. "
        + (f"{unlabelled} of them have no label. " if unlabelled else "")
        + f"Test: {len(split.test) - unseen} clips from those and {unseen} from unseen cameras"
        + (f", of subjects {listing(people)}." if people else ".")
        + (f" Validation: {len(split.val)} clips." if split.val else "")
    )
    if known and (new := trained - known):
        say(f"New classes: {listing(distinct(new))}.")
    if whole and (fading := known - trained):
        _log.warning(FADING, listing(distinct(fading)))
    if whole and (untrained := classes & {c.label for c in split.val + split.test} - trained - known):
        _log.warning("No training clip has the label %s, so it cannot be predicted.", listing(distinct(untrained)))


def say_unused(found: list[Clip], wanted: list[Clip], only_cameras: list[str], split: Split, has_junk: bool) -> None:
    """Count, by reason, the clips that were found and not wanted."""
    used = {(clip.path, clip.line) for clip in wanted}

    def reason(clip: Clip) -> str:
        if only_cameras and clip.camera not in only_cameras:
            return "outside data.only_cameras"
        if clip.label == JUNK and has_junk:
            return "junk"
        if clip.label and clip.camera in split.unseen_cameras:
            return "from unseen cameras, outside the test and validation sets"
        return "on a camera without labels" if clip.label else "without a label"

    if unused := Counter(reason(clip) for clip in found if (clip.path, clip.line) not in used):
        say(f"Clips that are not used: {listing(f'{count} {why}' for why, count in unused.items())}.")
