"""The commands of docs/methods.md, on synthetic clips."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from fedcv.cli import main
from tests.test_docs import blocks

SMALL_DEMO = "--data.subjects=3 --data.test_subjects=s3 --data.cameras=2 --data.unseen_cameras=2 --data.num_clients=2"


@pytest.mark.slow
def test_each_command_ends_with_scores_or_labels(manifest, capsys):
    shutil.copytree("clips", "new", ignore=shutil.ignore_patterns("*.csv", "[12]*"))
    for line in "".join(blocks("docs/methods.md", "sh")).splitlines():
        _, *words = shlex.split(line)
        if words[0] == "fit" and "method/ridge" not in words:
            words += ["--trainer.rounds=2", "--trainer.local_epochs=1", *(SMALL_DEMO.split() * ("demo" in words))]
        capsys.readouterr()
        assert main(words) == 0, line
        if words[0] == "predict":
            assert len(capsys.readouterr().out.splitlines()) == 1 + len(list(Path("new").iterdir()))
    scores = [json.loads(path.read_text())["metrics"] for path in sorted(Path("runs").glob("*/summary.json"))]
    assert len(scores) == 4 and scores[0]["unseen/top1"] > 0.7 and "alone/seen/top1" in scores[-1]
