"""Which checkpoint a run starts from, and whether it may use its folder."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcv.errors import FedCVError, listing, require, warn_unused
from fedcv.run.configs import load_yaml, read_config
from fedcv.storage.checkpoint import find_checkpoint, list_checkpoints
from fedcv.storage.files import read_json
from fedcv.storage.run_folder import FORMAT_VERSION, RunFolder
from fedcv.system.console import say


def starting_checkpoint(ckpt_path: str | os.PathLike | None, run_dir: Path | None) -> Path | None:
    if ckpt_path != "last":
        return None if ckpt_path is None else find_checkpoint(Path(ckpt_path).expanduser())
    if run_dir is None:
        raise FedCVError("ckpt_path 'last' needs a run: give its config.yaml, or trainer.run_dir.")
    return next(reversed(list_checkpoints(RunFolder(run_dir).checkpoints)), None)


def claim(
    folder: RunFolder,
    checkpoint: Path | None,
    resuming: bool,
    overwrite: bool,
    exports: Mapping[str, str],
) -> bool:
    """Check that a run may use the folder, and say whether it continues the run there."""
    continues = checkpoint is not None and checkpoint.resolve().parent == folder.checkpoints.resolve()
    foreign = [path for path in folder.foreign(exports) if not (continues and path == folder.config)]
    require(
        not foreign,
        f"The run would replace your {listing(foreign)}, which no run here wrote. "
        + ("Move that away, and resume again." if continues else "Choose another --trainer.run_dir."),
    )
    if checkpoint is not None and continues:
        require(
            checkpoint.name == list_checkpoints(folder.checkpoints)[-1].name,
            f"{folder.path} has later checkpoints than {checkpoint}. Branch off into another trainer.run_dir.",
        )
        return True
    stopped_before_checkpoint = resuming and folder.metrics.exists() and not folder.model.exists()
    if not overwrite and not stopped_before_checkpoint:
        folder.require_unused()
    if resuming:
        say(f"{folder.path} has no checkpoint yet: starting from round 1.")
    return False


def recorded_options(folder: RunFolder, text: str | None = None) -> dict[str, Any]:
    """Those of the run's config.yaml, or of such a text, by names such as model.lr and Quantize.bits."""

    def flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if key == "trainer.callbacks":
            for callback in value or ():
                yield from flat(callback.get("init_args", {}), callback["class_path"].rpartition(".")[2])
        elif isinstance(value, dict):
            for name, item in value.items():
                yield from flat(item, key if name == "init_args" else f"{key}.{name}".lstrip("."))
        else:
            yield key, value

    if text is None and not folder.holds_run_config():
        return {}
    return dict(flat(read_config(folder.config) if text is None else load_yaml(text), ""))


def leave_finished(folder: RunFolder, config: str | None) -> dict[str, Any]:
    """The summary of a run that has no rounds left."""
    then, now = recorded_options(folder), recorded_options(folder, config or "{}")
    ignored = ("trainer.run_dir", "trainer.stack_clients")
    changed = [name for name in now if then.get(name, now[name]) != now[name] and name not in ignored]
    say(f"The run in {folder.path} has finished, and is left as it is. A larger --trainer.rounds extends it.")
    if changed:
        warn_unused(f"The change of {listing(changed)}", "no round is left to run")
    return read_json(folder.summary, FORMAT_VERSION)
