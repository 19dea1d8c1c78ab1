"""Clip manifests: a CSV with path, camera and label, and optionally subject, split, start and end."""

import math
import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import av
import numpy as np

from fedcv.data.tables import find_tables, natural_key, read_table, spelling_key
from fedcv.errors import FedCVError, listing, require
from fedcv.video.io.containers import opened, rough_seconds
from fedcv.video.io.times import read_segments

_SPLITS = {
    "": "",
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "query", "gallery"), "test"),
}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}


@dataclass(frozen=True)
class Clip:
    """One clip of a data set.

    Attributes:
        start, end: Seconds in a video, and frame indices in other sources.
        line: Its line in the manifest, if there is one.
        role: For a test clip in re-identification: "query", "gallery" or "both", if the data set says.
        frames: If its frames share a folder with those of other clips, their names. ``path`` is then the first.
    """

    path: Path
    camera: str
    label: str
    subject: str = ""
    split: str = ""
    start: float | None = None
    end: float | None = None
    line: int = field(default=0, compare=False)
    role: str = ""
    frames: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.path} (line {self.line})" if self.line else str(self.path)


def distinct(names: Iterable[str]) -> list[str]:
    """The names that occur, in natural order, without the empty one."""
    return sorted(set(names) - {""}, key=natural_key)


def find_manifest(path: Path) -> Path:
    """``path`` itself, or the manifest in that folder: clips.csv, or else its only CSV."""
    require(path.exists(), f"{path} does not exist.")
    if not path.is_dir():
        return path
    tables = find_tables(path)
    tables = [table for table in tables if table.name.lower() == "clips.csv"] or tables
    require(tables, f"{path} holds no manifest: a CSV with the columns path, camera and label.")
    require(len(tables) == 1, f"{path} holds several tables ({listing(t.name for t in tables)}). Name the manifest.")
    return tables[0]


def read_manifest(path: Path, labelled: bool = True) -> list[Clip]:
    """The manifest's clips. Their paths are relative to its folder, and are not checked here.

    Unless ``labelled``, only the path column is needed.
    """
    manifest = find_manifest(path)
    folder, clips = manifest.absolute().parent, []
    columns, needed = ("path", "camera", "label", "subject", "split", "start", "end"), 3 if labelled else 1
    table = read_table(manifest, columns[:needed], columns[needed:], others=True)
    require(table, f"{manifest} lists no clips.")
    others, lengths = [name for name in table[0][1] if name not in columns], cache(_lengths)
    segments = read_segments(manifest, table, others, lambda row: lengths(_locate(folder, row["path"])))
    for (line, row), (start, end) in zip(table, segments, strict=True):
        where = f"{manifest}, line {line}"
        for column in ("path", "camera")[:needed]:
            require(row[column], f"{where}: the {column} is empty.")
        split = row.get("split", "").casefold()
        require(
            split in _SPLITS, f"{where}: split must be train, val, test, query or gallery, not {row.get('split')!r}."
        )
        camera, label, subject = (" ".join(row.get(column, "").split()) for column in ("camera", "label", "subject"))
        source, role = _locate(folder, row["path"]), split if split in ("query", "gallery") else ""
        frames = _matching(source) if "*" in source.name and not source.exists() else ()
        source = source.with_name(frames[0]) if frames else source
        clips.append(Clip(source, camera, label, subject, _SPLITS[split], start, end, line, role, frames))
    for column in ("camera", "label", "subject"):
        _refuse_respellings(manifest, clips, column)
    return clips


def require_sources(clips: Iterable[Clip]) -> None:
    missing = [clip for clip in clips if not clip.path.exists()]
    require(
        not missing,
        f"{len(missing)} clips do not exist (paths start from the manifest's folder): {listing(missing, 5)}",
    )


def _matching(pattern: Path) -> tuple[str, ...]:
    """The names of the frames that a path such as clip/img_*.jpg stands for."""
    found = (file.name for file in pattern.parent.glob(pattern.name) if file.suffix.lower() in IMAGE_SUFFIXES)
    return tuple(sorted((name for name in found if not name.startswith(".")), key=natural_key))


def _lengths(source: Path) -> tuple[float, float] | None:
    """Its seconds, which only a video has, and its frames; as far as a header or a listing tells."""
    with suppress(OSError, ValueError, EOFError, TypeError, av.FFmpegError):
        if source.suffix.lower() == ".npy":
            return 0, len(np.load(source, mmap_mode="r", allow_pickle=False))
        if source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES:
            names = _matching(source / "*" if source.is_dir() else source)
            return 0, len([name for name in names if "flow" not in name.lower()] or names)
        with opened(source) as stream:
            seconds = rough_seconds(stream) or math.nan
            return seconds, stream.frames or seconds * float(stream.average_rate or 0)
    return None


def _locate(folder: Path, text: str) -> Path:
    """The file that a cell means, though it may have been typed on Windows, or named on macOS."""
    forward = text.replace("\\", "/")
    texts = dict.fromkeys((forward, text, unicodedata.normalize("NFD", forward)))
    spellings = [folder / os.path.expanduser(spelling) for spelling in texts]  # noqa: PTH111
    return next((path for path in spellings if os.path.exists(path)), spellings[0])  # noqa: PTH110


def _refuse_respellings(manifest: Path, clips: list[Clip], column: str) -> None:
    """Walk beside walk, or 1 beside 1.0, would silently make two classes, cameras or people out of one."""
    first: dict[str, Clip] = {}
    for clip in clips:
        name = getattr(clip, column)
        other = first.setdefault(spelling_key(name), clip)
        if getattr(other, column) != name:
            raise FedCVError(
                f"{manifest}: the {column} is {getattr(other, column)!r} on line {other.line} and {name!r} on line "
                f"{clip.line}. Spell them alike if they are the same, or make them differ more."
            )
