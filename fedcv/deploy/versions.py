"""A real site's client state on its disk, in versions. The server says which one counts."""

import re
import secrets
from collections.abc import Container
from pathlib import Path

from fedcv.engine.message import Message
from fedcv.errors import require
from fedcv.storage.files import flush, require_format
from fedcv.storage.tensors import load_tree, save_tree

FORMAT_VERSION = 1


class Versions:
    """The empty version is the state before the first round."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def load(self, client_id: int, version: str) -> Message:
        if not version:
            return {}
        path = self._folder / f"client-{client_id}-{version}.safetensors"
        require(
            re.fullmatch(r"[0-9a-f]+", version) and path.exists(),
            f"This site lacks the state that the server's run continues from, {path}. Start it in the folder, and "
            "with the trainer.run_dir, that it had before.",
        )
        stored = load_tree(path)
        require_format(path, stored["format_version"], FORMAT_VERSION)
        return stored["state"]

    def save(self, client_id: int, state: Message) -> str:
        version = secrets.token_hex(8)
        path = self._folder / f"client-{client_id}-{version}.safetensors"
        save_tree(path, {"format_version": FORMAT_VERSION, "state": state})
        flush(self._folder)
        return version

    def keep_only(self, client_id: int, versions: Container[str]) -> None:
        for path in self._folder.glob(f"*client-{client_id}-*"):  # with what a killed write has left
            if path.stem.rpartition("-")[2] not in versions:
                path.unlink()
