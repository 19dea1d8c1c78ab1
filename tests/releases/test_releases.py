"""What each release stored still opens, and what it exported is still there."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

import fedcv
import fedcv.deploy.flower.superlink
import fedcv.deploy.flower.supernode
from fedcv.cli import main
from fedcv.video.io.cache import LatentCache
from tests.releases.record import RUNS, deploy, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def release(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def cells(path):
    rows = csv.reader(Path(path).read_text().splitlines())
    return [float(cell) if re.fullmatch(r"-?\d\.\d+", cell) else Path(cell).name for row in rows for cell in row]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_predicts_and_scores_as_it_did_and_can_be_extended(run, capsys):
    new = "views.npz" if run.startswith("h2") else "clips.csv"
    assert main(["predict", run, new, "-o", "now.csv", *["--top=1"] * (run == "reid")]) == 0
    assert cells("now.csv") == pytest.approx(cells(f"{run}.csv"), abs=2e-3)
    capsys.readouterr()
    before = read(f"{run}/summary.json")
    assert main(["test", "--config", f"{run}/config.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(before["metrics"], abs=1e-3)
    assert (
        main(["fit", f"--config={run}/config.yaml", "--ckpt_path=last", f"--trainer.rounds={before['rounds'] + 1}"])
        == 0
    )
    assert read(f"{run}/summary.json")["bytes_per_client"] > before["bytes_per_client"]


def test_a_study_is_reported_on_and_its_runs_are_not_repeated(capsys):
    assert main(["compare", "study.yaml", "--output=study"]) == 0
    assert "2 finished, 0 to do" in capsys.readouterr().err
    assert "fedprox" in Path("study/report/index.html").read_text()


def test_a_calibrated_model_and_the_cache_open():
    assert set(fedcv.load_model("action/calibrated.safetensors").cameras) == {"1", "2", "3"}
    indices = [read(path) for path in Path("cache").glob("latents-v*/*/*.json")]
    cache, keys = LatentCache(Path("cache"), indices[0]["settings"]), [key for i in indices for key, _ in i["rows"]]
    cache.open(keys)
    assert keys and all(key in cache for key in keys)


def test_a_deployment_goes_on_from_its_sites_state():
    Path("server/run/summary.json").unlink()
    assert deploy("--trainer.rounds=2") == [0] * 3
    assert read("server/run/summary.json")["rounds"] == 2 and len(list(Path("a").glob("run/site-a/2*"))) == 1


def test_no_name_argument_option_or_config_has_gone():
    then, now = read("surface.json"), surface()
    assert set(then["configs"]) <= set(now["configs"])
    for part in ("names", "commands"):
        for name, members in then[part].items():
            assert set(members) - {"args", "kwargs"} <= set(now[part][name]), name  # Lightning's, in some versions
    page = (Path(__file__).parents[2] / "docs/names.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)", page, re.MULTILINE)
    assert {f"{package}.{name}" for package, row in rows for name in re.findall(r"`(\w+)`", row)} == set(now["names"])
