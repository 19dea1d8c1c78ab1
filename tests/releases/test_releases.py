"""What each release stored still opens, answers as it did, and goes on. record.py describes the folders."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedcv
import fedcv.deploy.flower.superlink  # once, and not in each forked process
import fedcv.deploy.flower.supernode
from fedcv.cli import main
from fedcv.video.io.cache import LatentCache
from tests.releases.record import deploy, predict

HERE = Path(__file__).parent


@pytest.fixture
def stored(request):
    """A path in a release's folder, of which the working folder becomes a copy. A cut is laid over that copy."""
    release, path = HERE / request.param.parts[0], Path(*request.param.parts[1:])
    shutil.copytree(release, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("cut"))
    if path.parts[0] != "cut":
        return path
    name = path.parts[1].rpartition("-")[0]
    for folder in [*Path().glob(name), *Path().glob(f"*/{name}")]:
        folder.rename(folder.with_name("unbroken"))
    shutil.copytree(release / "cut" / path.parts[1], ".", dirs_exist_ok=True)
    return Path(name)


def each(pattern, up=0):
    """Run a test on whatever matches in any release, or on the folder ``up`` levels above that."""
    paths = [Path(*path.relative_to(HERE).parts[: -up or None]) for path in sorted(HERE.glob(f"[0-9]*/{pattern}"))]
    assert paths, pattern
    return pytest.mark.parametrize("stored", paths, ids=Path.as_posix, indirect=True)


def read(path):
    return json.loads(Path(path).read_text())


def cells(path):
    rows = csv.reader(Path(path).read_text().splitlines())
    return [float(cell) if re.fullmatch(r"-?\d\.\d+", cell) else Path(cell).name for row in rows for cell in row]


def assert_answers(run, then, *options, within=2e-3):
    predict(run, "now.csv", *options)
    assert cells("now.csv") == pytest.approx(cells(then), abs=within)


def solved(run):
    """Whether no client trained. A later solver may take other steps, and need only come close."""
    return "train: false" in (run / "config.yaml").read_text()


def spent(folder):
    return [one["spent"] for path in sorted(folder.rglob("ledger.json")) for one in read(path)["ledgers"].values()]


@pytest.mark.slow
@each("*/summary.json", up=1)
def test_a_run_predicts_and_scores_as_it_did_and_a_network_trains_on(stored, capsys):
    assert_answers(stored, f"{stored}.csv")
    capsys.readouterr()
    before = read(stored / "summary.json")
    assert main(["test", f"--config={stored}/config.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(before["metrics"], abs=1e-3)
    if not solved(stored) and "privacy" not in before:
        rounds = f"--trainer.rounds={before['rounds'] + 1}"
        assert main(["fit", f"--config={stored}/config.yaml", "--ckpt_path=last", rounds]) == 0
        assert read(stored / "summary.json")["bytes_per_client"] > before["bytes_per_client"]


@pytest.mark.slow
@each("*@*.csv")
def test_a_clients_own_model_answers_as_it_did(stored):
    name, client = stored.stem.split("@")
    assert_answers(next(Path("a", name).glob("site-a/2*"), name), stored, f"--client={client}")


@pytest.mark.slow
@each("cut/*/*/metrics.csv", up=2)
def test_a_run_that_was_cut_short_ends_as_the_unbroken_one(stored):
    unbroken, before = read("unbroken/summary.json"), spent(stored)
    assert main(["fit", f"--config={stored}/config.yaml", "--ckpt_path=last"]) == 0
    summary = read(stored / "summary.json")
    assert summary["rounds"] == unbroken["rounds"] and summary.get("privacy") == unbroken.get("privacy")
    assert spent(stored) == pytest.approx(spent(Path("unbroken")))
    if all(share == pytest.approx(1) for share in before):  # or else new noise is still to come
        assert_answers(stored, f"{stored}.csv", within=0.05 if solved(stored) else 2e-3)
    elif solved(stored):
        assert summary["metrics"]["seen/top1"] >= 0.5


@pytest.mark.slow
@each("study")
def test_a_study_is_reported_on_and_its_runs_are_not_repeated(stored, capsys):
    assert main(["compare", "study.yaml", "--output=study"]) == 0
    assert "2 finished, 0 to do" in capsys.readouterr().err
    assert "fedprox" in Path("study/report/index.html").read_text()


@pytest.mark.slow
@each("cut/study-*")
def test_a_study_that_was_cut_short_ends_as_the_unbroken_one(stored, capsys):
    (run,) = stored.glob("fedprox*/*")
    first_round = (run / "metrics.csv").read_text().splitlines()[1].split(",")[:2]  # its number and its seconds
    assert main(["compare", "study.yaml", "--output=study"]) == 0
    assert "1 finished, 1 to do" in capsys.readouterr().err
    assert (run / "metrics.csv").read_text().splitlines()[1].split(",")[:2] == first_round
    unbroken = read(Path("unbroken", *run.parts[1:], "summary.json"))
    assert read(run / "summary.json")["metrics"] == pytest.approx(unbroken["metrics"], abs=1e-3)


@each("*/calibrated.safetensors")
def test_a_calibrated_model_and_the_cache_open(stored):
    assert set(fedcv.load_model(stored).cameras) == {"1", "2", "3"}
    indices = [read(path) for path in Path("cache").glob("latents-v*/*/*.json")]
    cache, keys = LatentCache(Path("cache"), indices[0]["settings"]), [key for i in indices for key, _ in i["rows"]]
    cache.open(keys)
    assert keys and all(key in cache for key in keys)


@pytest.mark.slow
@each("*.onnx")
def test_an_export_has_the_metadata_and_the_outputs_that_it_had(stored):
    runtime = pytest.importorskip("onnxruntime")
    assert main(["export", stored.stem, "-o", "now.onnx"]) == 0
    then, now = (runtime.InferenceSession(path) for path in (stored, "now.onnx"))
    metadata = [{k: json.loads(v) for k, v in one.get_modelmeta().custom_metadata_map.items()} for one in (then, now)]
    assert metadata[0].items() <= metadata[1].items()
    inputs = {"latents": np.load("features.npy").reshape(-1, 2, 4)}
    np.testing.assert_allclose(now.run(["probabilities"], inputs), then.run(["probabilities"], inputs), atol=1e-4)


@pytest.mark.slow
@each("server/run")
def test_a_deployment_is_extended_from_its_sites_state(stored):
    (stored / "summary.json").unlink()
    assert deploy("--trainer.rounds=2") == [0] * 3
    assert read(stored / "summary.json")["rounds"] == 2 and len(list(Path("a").glob("run/site-a/2*"))) == 1


@pytest.mark.slow
@each("server/deployed*")
def test_a_servers_model_answers_as_it_did(stored):
    assert_answers(stored, f"{stored.name}.csv")


@pytest.mark.slow
@each("cut/*/server", up=1)
def test_a_deployment_that_was_cut_short_ends_as_the_unbroken_one(stored):
    assert deploy(name=stored) == [0] * 3
    run, site = Path("server", stored), Path("a", stored)
    summary, unbroken = read(run / "summary.json"), read("server/unbroken/summary.json")
    assert summary["rounds"] == unbroken["rounds"] and summary.get("privacy") == unbroken.get("privacy")
    assert len(list(site.glob("site-a/2*"))) == 1
    then = spent(Path("a/unbroken")) or spent(Path("state/unbroken"))
    assert not spent(site) and spent(Path("state", stored))[:1] == pytest.approx(then[:1])
    if "privacy" not in unbroken:
        assert_answers(run, f"{stored}.csv", within=0.05 if solved(run) else 2e-3)
