"""Checkpoints: a folder with the server's state and a file for each client that keeps any.

The folder gets its name only once it is complete, so a crash leaves the previous checkpoint in force.
Frozen weights have a file of their own, which is written once. Later checkpoints hold it by hard link.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from fedcv.errors import FedCVError, require
from fedcv.storage.client_states import ClientStates
from fedcv.storage.digests import digest
from fedcv.storage.files import PARTIAL, flush, link_copy
from fedcv.storage.tensors import load_tensors_file, load_tree, save_tensors, save_tree
from fedcv.storage.upgrades import upgrade_checkpoint

FORMAT_VERSION = 2
"""In format 1, the frozen weights are among the others."""
BEST = "best"
"""Under ``trainer.monitor``, a checkpoint holds that of the best round so far, in a folder of this name."""
_SERVER = "server.safetensors"


def list_checkpoints(folder: Path) -> list[Path]:
    """The complete checkpoints in a folder, oldest first."""
    found = [
        path for path in folder.glob("round-*") if re.fullmatch(r"round-\d+", path.name) and (path / _SERVER).exists()
    ]
    return sorted(found, key=lambda path: int(path.name.removeprefix("round-")))


def find_checkpoint(path: Path) -> Path:
    """The checkpoint that a user means by a checkpoint's folder, a folder of them, or a run folder."""
    if (path / _SERVER).exists():
        return path
    found = list_checkpoints(path) or list_checkpoints(path / "checkpoints")
    require(found, f"ckpt_path: there is no checkpoint in {path}. Give 'last', a run folder or a checkpoint's folder.")
    return found[-1]


def of_the_model(checkpoint: Path) -> Path:
    """The checkpoint of the round that a run's model is from, if this is its last."""
    return checkpoint / BEST if (checkpoint / BEST).is_dir() else checkpoint


def remove_checkpoints(folder: Path, keep: int = 0) -> None:
    found = list_checkpoints(folder)
    for path in found[: max(0, len(found) - keep)]:
        shutil.rmtree(path.with_suffix(PARTIAL), ignore_errors=True)
        path.rename(path.with_suffix(PARTIAL))  # half a checkpoint must never bear a checkpoint's name
    for path in folder.glob(f"round-{'[0-9]' * 5}*{PARTIAL}"):
        shutil.rmtree(path)


def save_checkpoint(
    folder: Path,
    round: int,
    state: dict[str, Any],
    clients: ClientStates,
    best: Path | None = None,
    earlier: Iterable[Path | None] = (),
) -> Path:
    """``earlier`` are checkpoints that this run has written or resumed, and which so have its frozen weights."""
    path = folder / f"round-{round:05d}"
    partial = path.with_suffix(PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        state = _without_frozen(state, partial, earlier)
        save_tree(partial / _SERVER, {"format_version": FORMAT_VERSION, "clients": clients.export(partial), **state})
        if best is not None:
            link_copy(best, partial / BEST)
            flush(partial / BEST)
        flush(partial)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    flush(folder)
    return path


def _without_frozen(state: dict[str, Any], path: Path, earlier: Iterable[Path | None]) -> dict[str, Any]:
    """Put the frozen weights in their file, and return the rest of the state."""
    catalogue = state["server"]["catalogue"]
    weights = dict(catalogue["weights"])
    if frozen := {name: weights.pop(name) for name in catalogue["frozen"]}:
        file = _frozen_file(catalogue)
        if source := next((each / file for each in earlier if each and (each / file).exists()), None):
            link_copy(source, path / file)
            flush(path / file)
        else:
            save_tensors(path / file, frozen, {"format_version": str(FORMAT_VERSION)})
    return state | {"server": state["server"] | {"catalogue": catalogue | {"weights": weights}}}


def _frozen_file(catalogue: dict[str, Any]) -> str:
    """Within a run their names say what they are, since one that changes is no longer frozen."""
    return f"frozen-{digest(catalogue['frozen'])}.safetensors"


def read_weights(path: Path, state: dict[str, Any]) -> dict[str, Tensor]:
    """All global tensors of the checkpoint that has this server's state."""
    catalogue = state["server"]["catalogue"]
    apart = set(catalogue["frozen"]) - catalogue["weights"].keys()
    return catalogue["weights"] | (load_tensors_file(path / _frozen_file(catalogue))[0] if apart else {})


def read_server_state(path: Path) -> dict[str, Any]:
    """It may lack the frozen weights; see ``read_weights``."""
    state = load_tree(path / _SERVER)
    version = state.get("format_version") if isinstance(state, dict) else None
    require(
        version in (1, FORMAT_VERSION),
        f"{path} has checkpoint format {version}; this fedcv reads up to {FORMAT_VERSION}. Upgrade fedcv to open it.",
    )
    return upgrade_checkpoint(state)


def load_checkpoint(path: Path, identity: dict[str, Any], clients: ClientStates) -> dict[str, Any]:
    """Read a checkpoint, and put its client state in ``clients``. Refuse it if it came from a different set-up."""
    state = read_server_state(path)
    for what, now in identity.items():
        if (then := state["identity"][what]) != now:
            raise FedCVError(
                f"{path} was made with different {what}: {difference(then, now)}. "
                "Use that run's config.yaml and data, or start a new run."
            )
    state["server"]["catalogue"]["weights"] = read_weights(path, state)
    clients.adopt(path, state["clients"])
    return state


def difference(then: Any, now: Any) -> str:
    if isinstance(then, dict) and isinstance(now, dict):
        key = next(key for key in (*then, *now) if then.get(key) != now.get(key))
        return f"{key} was {then.get(key, 'absent')}, and is now {now.get(key, 'absent')}"
    return f"{then} then, {now} now"
