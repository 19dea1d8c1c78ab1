"""The command's entry point, where mistakes become short messages."""

import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedcv.cli.options.sites import FOLDER_COMMANDS
from fedcv.cli.usage import screen
from fedcv.cli.user_code import working_folder_imports
from fedcv.errors import FedCVError
from fedcv.video.io.addresses import hide_secrets


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may not fit the terminal's encoding
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        screen(arguments)
        if arguments[0] in FOLDER_COMMANDS:
            from fedcv.cli import hub_folder

            hub_folder.run(arguments[0], FOLDER_COMMANDS[arguments[0]]().parse_args(arguments[1:]))
            return 0
        from fedcv.cli import deployment  # and with it PyTorch
        from fedcv.cli.commands import FederatedCLI

        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        with _terminate_as_interrupt(), working_folder_imports():
            stays = arguments[0] == "join" and "--stay" in arguments
            deployment.stay(arguments) if stays else FederatedCLI(arguments)
    except (FedCVError, OSError, MemoryError, RuntimeError) as error:
        if os.environ.get("FEDCV_DEBUG") or not (message := _explain(error)):
            raise
        print(f"error: {hide_secrets(message, arguments)}", file=sys.stderr, flush=True)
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

    def unraisable(event: Any) -> None:
        """One that arrives during a finaliser is dropped by Python, so it is sent again."""
        if event.exc_type is not KeyboardInterrupt:
            return usual(event)
        return threading.Timer(0.05, os.kill, (os.getpid(), *(event.exc_value.args or [signal.SIGINT]))).start()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous, usual, sys.unraisablehook = signal.signal(signal.SIGTERM, interrupt), sys.unraisablehook, unraisable
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        sys.unraisablehook = usual
