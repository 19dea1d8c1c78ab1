"""Writes that survive a crash: a file is either whole or absent."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from fedcv.errors import FedCVError, require

PARTIAL = ".partial"
OUR_JSON = r'\{\s*"format_version": \d'


def flush(path: Path) -> None:
    """Push a file, or a folder's list of entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes ``path``'s place if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    except OSError as error:  # a full disk does not say which file it was
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def link_copy(source: Path, target: Path) -> None:
    """Copy a file or a folder whose files are replaced and never edited, by hard links where there are any."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        for entry in source.iterdir():
            link_copy(entry, target / entry.name)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def free_path(folder: Path, start: str = "") -> Path:
    """The first name in a folder, of those that end in a number, which is not taken."""
    return next(path for number in count(1) if not os.path.lexists(path := folder / f"{start}{number}"))


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def starts_with(path: Path, pattern: str) -> bool:
    """Whether this is a file whose first bytes match a regular expression."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern.encode(), file.read(4096), re.DOTALL) is not None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def read_json(path: Path, *format_versions: int) -> dict[str, Any]:
    """A JSON file that fedcv wrote, in one of these versions of its format, of which the last is the newest."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise FedCVError(f"{path} is damaged, or was not written by fedcv.") from error
    require_format(path, version, version if version in format_versions else format_versions[-1])
    return content


def require_format(path: Path, found: object, known: int) -> None:
    require(found == known, f"{path} has format {found}; this fedcv reads {known}. Upgrade fedcv to open it.")
