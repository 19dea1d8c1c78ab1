"""Which checkpoint a run starts from, and whether it may use its folder."""

import os
from pathlib import Path

from fedcv.console import say
from fedcv.errors import FedCVError, require
from fedcv.storage.checkpoint import find_checkpoint, list_checkpoints
from fedcv.storage.run_folder import RunFolder


def starting_checkpoint(ckpt_path: str | os.PathLike | None, run_dir: Path | None) -> Path | None:
    if ckpt_path != "last":
        return None if ckpt_path is None else find_checkpoint(Path(ckpt_path).expanduser())
    if run_dir is None:
        raise FedCVError("ckpt_path 'last' needs a run: give its config.yaml, or trainer.run_dir.")
    return next(reversed(list_checkpoints(RunFolder(run_dir).checkpoints)), None)


def claim(folder: RunFolder, checkpoint: Path | None, resuming: bool, overwrite: bool, config: str | None) -> bool:
    """Check that a run may use the folder, and say whether it continues the run there."""
    if checkpoint is not None and checkpoint.resolve().parent == folder.checkpoints.resolve():
        require(
            checkpoint.name == list_checkpoints(folder.checkpoints)[-1].name,
            f"{folder.path} has later checkpoints than {checkpoint}. Branch off into another trainer.run_dir.",
        )
        return True
    stopped_before_checkpoint = resuming and folder.metrics.exists() and not folder.model.exists()
    if not overwrite and not stopped_before_checkpoint:
        folder.require_unused()
        folder.write_config(config)  # at once, so that a run killed while it encodes can be resumed
    if resuming:
        say(f"{folder.path} has no checkpoint yet: starting from round 1.")
    return False
