"""Lightning's loggers, by object or by short name."""

from collections.abc import Sequence
from pathlib import Path

from lightning.fabric.loggers import CSVLogger, Logger, TensorBoardLogger

from fedcv.errors import FedCVError, require, require_choice

_BY_NAME: dict[str, type[CSVLogger] | type[TensorBoardLogger]] = {"csv": CSVLogger, "tensorboard": TensorBoardLogger}


def check_loggers(loggers: Sequence[str | Logger], has_folder: bool) -> None:
    for name in loggers:
        if isinstance(name, str):
            require_choice("trainer", "logger", name, _BY_NAME)
            require(has_folder, f"trainer.logger {name} writes into the run folder: set trainer.run_dir.")


def make_logger(logger: str | Logger, folder: Path) -> Logger:
    if not isinstance(logger, str):
        return logger
    try:
        return _BY_NAME[logger](folder, name=logger)
    except ModuleNotFoundError as error:
        raise FedCVError("trainer.logger tensorboard needs the extra: pip install '.[tensorboard]'.") from error
