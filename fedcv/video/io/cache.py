"""The latent cache, so that a clip is decoded once.

Each encoder setting has a folder of shards. A shard is a .npy of latents, which is memory-mapped, and a .json that
lists each row's clip and checksum. The .json is written last, and shards never change, so readers need no lock.
"""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fedcv.errors import FedCVError
from fedcv.storage.digests import digest
from fedcv.storage.files import PARTIAL, replacing, write_text
from fedcv.video.io.decode import frame_files
from fedcv.video.io.manifest import Clip

FORMAT_VERSION = 1
READER = 2
"""It rises when some clips come to be decoded otherwise. Shards without it are of 1, or without made_with of 0."""
_log = logging.getLogger("fedcv")


def default_cache_dir() -> Path:
    if chosen := os.environ.get("FEDCV_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedcv"


def clip_key(clip: Clip) -> str:
    """Identifies a clip's footage. It changes whenever a file of the clip is written or replaced."""
    source = clip.path.resolve()
    stamps = [
        (
            f.name if clip.frames else (source if f == clip.path else f.resolve()).name,
            (s := f.stat()).st_size,
            s.st_mtime_ns,
            s.st_ctime_ns,
        )
        for f in frame_files(clip)
    ]
    return digest([str(source), clip.start or 0, clip.end, stamps])


def record_of(clip: Clip) -> str:
    """Identifies a clip by its content, wherever its files lie, and whatever its label. Privacy budgets go by it."""
    parts: list[Any] = [float(clip.start or 0), clip.end and float(clip.end)]
    with suppress(OSError, FedCVError):  # it cannot be read, and so does not train
        files = frame_files(clip)
        for path in files[:1] + files[1:][-1:]:
            with path.open("rb") as file:
                parts += [path.stat().st_size, hashlib.sha256(file.read(2**18)).hexdigest()]
    return digest(parts)


def lot_of(key: str) -> str:
    """One of sixteen parts of the work of encoding."""
    return key[0]


class LatentCache:
    """The latents of one encoder's settings.

    Args:
        made_with: What else they depend on, such as a library's version. Shards that say otherwise are not used.
        outdated: From a key and the earlier ``READER`` that wrote it, whether its latent would now differ.
    """

    def __init__(
        self,
        root: Path,
        settings: dict[str, Any],
        made_with: dict[str, Any] | None = None,
        outdated: Callable[[str, int], bool] = lambda key, reader: False,
    ) -> None:
        self._settings, self._made_with, self._outdated = settings, made_with or {}, outdated
        self.folder = root / f"latents-v{FORMAT_VERSION}" / digest(settings)
        self._rows: dict[str, tuple[np.ndarray, int]] = {}
        self.checksums: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._rows

    def __getitem__(self, key: str) -> np.ndarray:
        shard, row = self._rows[key]
        return shard[row]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Inside, a failure to write here, as on a full disk, says how to go on."""
        try:
            yield
        except OSError as error:
            if not Path(error.filename or "").is_relative_to(self.folder):
                raise
            raise FedCVError(
                f"Cannot write to the cache in {self.folder}: {error.strerror}. Free some space there, or name another "
                "folder with data.cache_dir or FEDCV_CACHE. The clips that are cached so far are kept."
            ) from error

    def lock(self, lot: str) -> FileLock:
        """Held while encoding a lot, so that processes which start together share the work and do it once."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / f".lock-{lot}")

    def open(self, keys: Iterable[str]) -> None:
        """Map the shards that hold any of these clips. Damaged rows are left out, and so get encoded again."""
        wanted, damaged = set(keys) - self._rows.keys(), set()
        for index in sorted(self.folder.glob("*.json")):
            try:
                listed = json.loads(index.read_bytes())
                rows = [(row, key, checksum) for row, (key, checksum) in enumerate(listed["rows"]) if key in wanted]
            except (OSError, ValueError, KeyError, TypeError):
                continue
            if listed.get("made_with", self._made_with) != self._made_with:
                continue
            if (reader := listed.get("reader", int("made_with" in listed))) < READER:
                rows = [(row, key, checksum) for row, key, checksum in rows if not self._outdated(key, reader)]
            if not rows:
                continue
            shard = _map(index.with_suffix(".npy"))
            for row, key, checksum in rows:
                if row < len(shard) and digest(shard[row]) == checksum:
                    self._rows[key], self.checksums[key] = (shard, row), checksum
                    wanted.discard(key)
                else:
                    damaged.add(key)
        if damaged := damaged & wanted:
            _log.warning("The cached latents of %d clips in %s are damaged.", len(damaged), self.folder)

    def add(self, latents: dict[str, np.ndarray]) -> None:
        """Write latents of one shape and lot as a new shard. The caller holds that lot's lock."""
        lot = lot_of(next(iter(latents)))
        for leftover in self.folder.glob(f".{lot}*{PARTIAL}"):
            leftover.unlink()
        path = self.folder / f"{lot}{uuid.uuid4().hex}.npy"
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, np.stack(list(latents.values())), allow_pickle=False)
        rows = [(key, digest(latent)) for key, latent in latents.items()]
        index = {
            "format_version": FORMAT_VERSION,
            "settings": self._settings,
            "made_with": self._made_with,
            "reader": READER,
            "rows": rows,
        }
        write_text(path.with_suffix(".json"), json.dumps(index))
        shard = _map(path)
        for row, (key, checksum) in enumerate(rows):
            self._rows[key], self.checksums[key] = (shard, row), checksum


def _map(path: Path) -> np.ndarray:
    """The shard's rows, or none if it cannot be read."""
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        return np.empty(0)
