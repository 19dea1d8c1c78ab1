"""The command's entry point, where mistakes become short messages."""

import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fedcv.cli.usage import screen
from fedcv.cli.user_code import working_folder_imports
from fedcv.errors import FedCVError


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may not fit the terminal's encoding
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        screen(arguments)
        from fedcv.cli.commands import FederatedCLI  # and with it PyTorch

        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        with _terminate_as_interrupt(), working_folder_imports():
            FederatedCLI(arguments)
    except (FedCVError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("FEDCV_DEBUG") or not (message := _explain(error)):
            raise
        print(f"error: {message}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, FedCVError) else 1
    except KeyboardInterrupt as stop:
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    return 0


def _explain(error: Exception) -> str | None:
    """None for a fault in the code, which needs its traceback."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, FedCVError | OSError):
        return str(error)
    if type(error).__name__.endswith("MemoryError") or "can't allocate memory" in str(error):
        return "Out of memory. Lower data.batch_size or trainer.stack_clients, or use a smaller model or encoder."
    return None


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Let SIGTERM, which job schedulers send, end a run as Ctrl-C does."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
