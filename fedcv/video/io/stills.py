"""Which images of a folder are a clip's frames, and reading them, though some be damaged or deep."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from fedcv.data.tables import natural_key
from fedcv.errors import FedCVError, listing, require
from fedcv.video.io.manifest import IMAGE_SUFFIXES

FLOW = re.compile(r"(?i)(^|[\W_\d])(optical_?|tvl1_?)?flows?([\W_\d]|[xyuv]|$)|^(tvl1|[uvxy])([\W_\d]|$)")
"""In the name of a file or a folder."""
_SAMPLED = 8
_DAMAGE = (OSError, SyntaxError, ValueError, av.FFmpegError, Image.DecompressionBombError)  # as Pillow reports it
_log = logging.getLogger("fedcv")


def images_in(folder: Path) -> list[Path]:
    files = (p for p in folder.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and not p.name.startswith("."))
    return sorted(files, key=lambda path: natural_key(path.name))


def frames_in(folder: Path) -> list[Path]:
    """Its images, in order. Optical flow beside the pictures is left out, and so is a cover among numbered frames."""
    files, sequences = images_in(folder), defaultdict[str, dict[tuple[str, ...], Path]](dict)
    for file in files:
        sequences[re.sub(r"\d+", "*", file.name)][tuple(re.findall(r"\d+", file.stem))] = file
    if len(sequences) == 1:
        return files
    pictures = {pattern: frames for pattern, frames in sequences.items() if not FLOW.search(pattern.replace("*", "0"))}
    kept = pictures or sequences
    if any(len(frames) > 1 for frames in kept.values()):
        kept = {pattern: frames for pattern, frames in kept.items() if "*" in pattern}
    long = {pattern: frames for pattern, frames in kept.items() if len(frames) > 1}
    numbers = [number for frames in long.values() for number in frames]
    require(
        len(set(numbers)) == len(numbers),
        f"{folder} holds sequences of frames side by side: {listing(long)}. Choose one in a manifest, with a path such "
        f"as {folder.name}/{next(iter(long), '')}",
    )
    dropped = {file for pattern, frames in sequences.items() if pattern not in kept for file in frames.values()}
    return [file for file in files if file not in dropped]


def is_deep(path: Path) -> bool:
    with Image.open(path) as image:
        return _is_deep(image)


class Stills:
    """A clip's images. The nearest sound one stands in for one that is damaged, unless most are."""

    def __init__(self, files: list[Path]) -> None:
        self.files, self._damaged = files, dict[int, str]()

    def read(self, index: int) -> Image.Image:
        """In RGB, and upright."""
        for distance in range(len(self.files)):
            for near in (index - distance, index + distance):
                if 0 <= near < len(self.files) and near not in self._damaged:
                    try:
                        return self._rgb(self.files[near])
                    except _DAMAGE as error:
                        self._damaged[near] = str(getattr(error, "strerror", None) or error)
            if 2 * len(self._damaged) > len(self.files):
                break
        which = f"most of its frames are damaged, such as {self.files[index].name}: " * (len(self.files) > 1)
        raise FedCVError(f"it cannot be decoded ({which}{self._damaged[index]})")

    def report(self, clip: object) -> None:
        if names := [self.files[index].name for index in sorted(self._damaged)]:
            _log.warning("%s: left out the damaged frames %s.", clip, listing(names, 5))

    def _rgb(self, path: Path) -> Image.Image:
        with Image.open(path) as image:
            if not _is_deep(image):
                return ImageOps.exif_transpose(image).convert("RGB")
        low, high = self._levels
        scaled = np.nan_to_num((_values(path).astype(float) - low) * (256 / (high - low)))
        return Image.fromarray(scaled.clip(0, 255).astype(np.uint8)).convert("RGB")

    @cached_property
    def _levels(self) -> tuple[float, float]:
        """The values that become black and white in deep images. One range serves all, lest they flicker.

        It is the range that some of the frames use, or that of 16 bits if they use half of that or more.
        """
        chosen: Iterable[int] = np.unique(np.linspace(0, len(self.files) - 1, _SAMPLED).round().astype(int))
        sampled = []
        for file in (self.files[index] for index in chosen):
            with suppress(*_DAMAGE):
                sampled += [_values(file)] if is_deep(file) else []
        if not (finite := [part for values in sampled if (part := values[np.isfinite(values)]).size]):
            return 0.0, 65536.0
        low, high = min(float(part.min()) for part in finite), max(float(part.max()) for part in finite)
        if finite[0].dtype.kind != "f" and low >= 0 and high < 65536 and not 0 < high - low < 32768:
            return 0.0, 65536.0
        return (low, high + (high - low) / 255) if high > low else (0.0, max(1.0, high))


def _is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or any(
        re.search(r"^(RGBA?|LA);16", str(tile[3]).strip("('")) for tile in getattr(image, "tile", ())
    )


def _values(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        if image.mode[0] in "IF":
            return np.asarray(ImageOps.exif_transpose(image))
    with path.open("rb") as file, av.open(file, "r") as container:  # Pillow keeps only the top 8 bits of a colour
        return next(container.decode(video=0)).to_ndarray(format="rgb48le")
