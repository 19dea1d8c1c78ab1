"""The code in the docs, run as a reader would run it."""

import json
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fedcv
from fedcv.cli import main
from tests.helpers import Quadratic, Quadratics, fit

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def tutorial(monkeypatch):
    """Writes out each block that starts with a file's name."""
    for block in blocks("docs/extending.md", "(?:python|yaml)"):
        if named := re.match(r"# (\w+\.\w+)", block):
            with Path(named[1]).open("a", encoding="utf-8") as file:
                file.write(block)
    monkeypatch.delitem(sys.modules, "fednova", raising=False)


def test_the_tutorials_algorithm_is_right_and_passes_its_check(tutorial, monkeypatch):
    monkeypatch.syspath_prepend(".")
    fednova = runpy.run_path("check_fednova.py")["FedNova"]
    # One step changes w by 4, and three by 7. The weights are 1/4 and 3/4, so the mean number of steps is 2.5.
    run = fit(
        Quadratic(lr=0.5), Quadratics([8, 8], sizes=[1, 3], batch_size=1), rounds=1, callbacks=[fednova()], wire="fp32"
    )
    assert run.model.w.item() == pytest.approx(2.5 * (4 / 4 + 7 / 3 * 3 / 4))


def test_the_tutorials_command(tutorial):
    (command,) = blocks("docs/extending.md", "sh")
    assert main([*command.split()[1:], "--trainer.rounds=2", "--data.subjects=2", "--data.test_subjects=s2"]) == 0
    assert json.loads(Path("runs/1/summary.json").read_text())["bytes_by_kind"]["up/steps"] == 2 * 8


def test_the_table_of_hooks_is_complete():
    hooks = {name for name in vars(fedcv.Callback) if name.startswith("on_")} | {"setup", "loss_terms"}
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+)\(", page, re.MULTILINE)) == hooks


def test_the_readmes_python(manifest):
    (code,) = blocks("README.md", "python")
    scope = {}
    exec(code.replace("[4, 5]", "[3]"), scope)
    assert scope["summary"]["metrics"]["unseen/top1"] > 0.6


def test_the_clustering_pages_python():
    np.savez("blobs.npz", **{name: np.eye(3)[np.arange(90) % 3] for name in "ab"}, y=np.arange(90) % 3)
    for code in blocks("docs/clustering.md", "python"):
        scope = {}
        exec(code.replace("rounds=60", "rounds=10"), scope)
        assert scope["summary"]["metrics"]["acc"] == 1


def test_the_demo_runs_from_a_wheel():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "fedcv",
            "fedclust",
            "callbacks",
        }
        assert {"fedcv/py.typed", "fedcv/configs/method/fedcvu.yaml"} <= set(wheel.namelist())
    script = "import sys; sys.path.insert(0, 'site'); import fedcv.cli as c; print(c.__file__); sys.exit(c.main())"
    demo = "fit --config demo --config method/fedcvu --trainer.rounds 8 --data.subjects 3 --data.test_subjects s3"
    demo += " --data.cameras 3 --data.unseen_cameras 2 --data.num_clients 2"
    done = subprocess.run([sys.executable, "-c", script, *demo.split()], capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(Path.cwd() / "site")) and "synthetic" in done.stderr
    assert json.loads(Path("runs/1/summary.json").read_text())["metrics"]["unseen/top1"] > 0.3  # chance is 0.125
