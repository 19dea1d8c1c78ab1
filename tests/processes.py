"""The command in processes of its own. They are forked, which spares each the imports."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from fedcv.cli import main

PATIENCE = 120


class Command:
    """``prepare`` runs first, in the new process."""

    def __init__(self, folder, *arguments, prepare=None):
        self.folder, self._arguments = Path(folder).absolute(), [str(argument) for argument in arguments]
        self.folder.mkdir(exist_ok=True)
        self.start(prepare)

    def start(self, prepare=None):
        (self.folder / "log").write_text("")
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=(prepare,))
        self.process.start()

    def _run(self, prepare):
        os.chdir(self.folder)
        sys.stdout = sys.stderr = Path("log").open("w", buffering=1)  # noqa: SIM115
        logging.getLogger().handlers.clear()  # those of pytest
        if prepare:
            prepare()
        sys.exit(main(self._arguments))

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def until(self, condition):
        """Wait for some text in the log, or for a function to be true."""
        deadline = time.monotonic() + PATIENCE
        while True:
            alive = self.process.is_alive()
            if condition in self.log if isinstance(condition, str) else condition():
                return
            assert alive and time.monotonic() < deadline, self.log
            time.sleep(0.01)

    def status(self):
        self.process.join(PATIENCE)
        assert "Traceback" not in self.log and self.process.exitcode is not None, self.log
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()


def after(owner, method, then):
    """A ``prepare`` that has ``then`` called with a method's arguments, whenever that has done its work."""

    def prepare():
        original = getattr(owner, method)

        def followed(*arguments):
            result = original(*arguments)
            then(*arguments)
            return result

        setattr(owner, method, followed)

    return prepare


def die_after(owner, method, when):
    return after(owner, method, lambda *arguments: when(*arguments) and os.kill(os.getpid(), signal.SIGKILL))


def stop_all():
    for process in multiprocessing.active_children():
        process.kill()
        process.join()
