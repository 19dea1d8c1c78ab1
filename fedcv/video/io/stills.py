"""Which images of a folder are a clip's frames, and images of more than 8 bits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from fedcv.data.tables import natural_key
from fedcv.errors import listing, require
from fedcv.video.io.manifest import IMAGE_SUFFIXES

FLOW = re.compile(r"(?i)(^|[\W_\d])(optical_?|tvl1_?)?flows?([\W_\d]|[xyuv]|$)|^(tvl1|[uvxy])([\W_\d]|$)")
"""In the name of a file or a folder."""
_SAMPLED = 8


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


def levels_of(files: list[Path]) -> tuple[float, float]:
    """The values that become black and white in a clip's deep images. One range serves all, lest they flicker.

    It is the range that some of its frames use, or that of 16 bits if they use half of that or more.
    """
    chosen: Iterable[int] = np.unique(np.linspace(0, len(files) - 1, _SAMPLED).round().astype(int))
    sampled = [_values(files[index]) for index in chosen if is_deep(files[index])]
    if not (finite := [part for values in sampled if (part := values[np.isfinite(values)]).size]):
        return 0.0, 65536.0
    low, high = min(float(part.min()) for part in finite), max(float(part.max()) for part in finite)
    if finite[0].dtype.kind != "f" and low >= 0 and high < 65536 and not 0 < high - low < 32768:
        return 0.0, 65536.0
    return (low, high + (high - low) / 255) if high > low else (0.0, max(1.0, high))


def read_rgb(path: Path, levels: Callable[[], tuple[float, float]]) -> Image.Image:
    with Image.open(path) as image:
        if not _is_deep(image):
            return ImageOps.exif_transpose(image).convert("RGB")
    low, high = levels()
    scaled = np.nan_to_num((_values(path).astype(float) - low) * (256 / (high - low)))
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8)).convert("RGB")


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
