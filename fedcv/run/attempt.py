"""What a command changes in its run's folder, so that a refusal can take it back."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from fedcv.errors import FedCVError
from fedcv.storage.files import free_path, link_copy, remove, remove_if_empty
from fedcv.storage.run_folder import RunFolder
from fedcv.system.console import say


class Attempt:
    """A context for one ``fit`` in a folder that it has claimed. The run that was there lasts until this one finishes.

    Args:
        continues: Whether it resumes the folder's run, which is then copied and not moved.
        exports: The names of the data module's files.
        with_ledger: Whether the ledger belongs to the run that is replaced. That of a resumed run is never turned back.

    Attributes:
        has_progress: Tells whether the new rounds are worth more than a clean folder.
    """

    def __init__(self, folder: RunFolder, continues: bool, exports: Iterable[str], with_ledger: bool) -> None:
        self._folder, self._continues = folder, continues
        self._others = [folder.path / name for name in exports] + [folder.ledger] * with_ledger + [folder.config]
        self._earlier: Path | None = None
        self._known = set(self._subfolders())
        self.has_progress: Callable[[], bool] = lambda: False

    def begin(self) -> None:
        """Before the first change."""
        folder = self._folder
        if self._earlier is None and not self._continues:
            self._earlier = folder.set_aside(folder.files(self._others))
        elif self._earlier is None:
            for path in folder.files(self._others):
                link_copy(path, folder.spill / "before" / path.relative_to(folder.path))
            self._earlier = folder.spill / "before"
            folder.summary.unlink(missing_ok=True)

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        folder, earlier, refused = self._folder, self._earlier, isinstance(error, FedCVError)
        if earlier is None:
            return
        if folder.summary.exists():
            shutil.rmtree(folder.replaced, ignore_errors=True)
        elif not self.has_progress() and (refused or (not self._continues and folder.has_replaced_a_run())):
            self._undo(earlier)
        elif not self._continues and RunFolder(earlier).holds_results():
            if refused:
                folder.move(folder.files(self._others), failed := free_path(folder.path, "failed-"))
                folder.put_back(earlier)
                say(f"The earlier run is still in {folder.path}. This one's rounds are in {failed}.")
            else:
                say(f"The earlier run stays in {earlier} until this one has finished.")

    def _undo(self, earlier: Path) -> None:
        for path in self._folder.files(self._others):
            remove(path)
        for path in self._subfolders():
            if path not in self._known:
                remove(path) if path.name.startswith("version_") else remove_if_empty(path)
        self._folder.put_back(earlier)

    def _subfolders(self) -> list[Path]:
        """Those that a run may make, innermost first."""
        logs, checkpoints = self._folder.logs, self._folder.checkpoints
        return [path for path in (*logs.glob("*/version_*"), *logs.glob("*"), logs, checkpoints) if path.is_dir()]
