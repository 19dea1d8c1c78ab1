"""Running the command from a benchmark."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from fedcv import cli


def fit(options: str, data: Path) -> dict[str, Any]:
    """The summary of a run that leaves no folder."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if cli.main(["fit", *options.split(), "--report=false", f"--data.path={data}", f"--trainer.run_dir={folder}"]):
            sys.exit(1)
        return json.loads(Path(folder, "summary.json").read_text())
