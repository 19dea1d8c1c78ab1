"""Programs and studies that were written for a release keep working."""

import json
import shutil
from pathlib import Path

import pytest

from fedcv.cli import main
from fedcv.run import configs
from fedcv.storage.digests import digest
from fedcv.study.design import design_study
from tests.releases import first_callback

HERE = Path(__file__).parent


def read(path):
    return json.loads(Path(path).read_text())


def test_a_callback_gives_the_weights_and_the_traffic_that_it_gave():
    (weights, traffic), expected = first_callback.train(), read(HERE / "first_callback-0.1.0.json")
    assert weights == {name: pytest.approx(values, abs=1e-5) for name, values in expected[0].items()}
    assert traffic == expected[1]


@pytest.mark.parametrize("study", read(HERE / "studies-0.1.0.json"))
def test_a_shipped_study_still_asks_for_the_runs_that_users_have_finished(study):
    path = configs.find_config(study, studies=True)
    cases = design_study(path.stem, configs.read_config(path), [], "ROOT").cases
    for row, (count, then) in read(HERE / "studies-0.1.0.json")[study].items():
        assert digest([[case.folder, case.arguments] for case in cases if case.row == row][:count]) == then, row


@pytest.fixture
def improve(monkeypatch, tmp_path):
    """Changes a shipped config, in a copy of them all."""
    shutil.copytree(HERE / "0.1.0", ".", dirs_exist_ok=True)
    shutil.copytree(HERE.parents[1] / "configs", "package/configs")
    monkeypatch.setattr(configs, "__file__", str(tmp_path / "package/run/configs.py"))

    def change(lr):
        Path("package/configs/method/fedprox.yaml").write_text(
            f"trainer: {{lr_scale: {lr}, callbacks+: [class_path: callbacks.fedprox.FedProx]}}"
        )

    return change


def compare(*options):
    return main(["compare", "study.yaml", "--output=study", "--jobs=1", *options])


def lr_scales():
    found = sorted(Path("study").glob("fedprox*/*/config.yaml"))
    return [configs.read_config(path)["trainer"]["lr_scale"] for path in found]


@pytest.mark.slow
def test_a_stored_study_opens_after_a_shipped_config_has_changed_and_says_where_recipes_mix(improve, capsys):
    improve(0.5)
    models = {path: path.read_bytes() for path in Path("study").glob("*/*/model.safetensors")}
    assert compare() == 0 and "2 finished, 0 to do" in capsys.readouterr().err
    with Path("study.yaml").open("a") as file:
        file.write("seeds: [0, 1]\n")
    assert compare() == 0 and lr_scales() == [1, 0.5]
    assert all(path.read_bytes() == held for path, held in models.items())
    capsys.readouterr()
    assert main(["report", "study"]) == 0
    for text in (
        capsys.readouterr().out,
        *(Path(f"study/report/{n}").read_text() for n in ("index.html", "scores.tex")),
    ):
        assert "the recipes differ" in text and "fedprox (1 of 2)" in text
    assert compare("--overwrite") == 0 and lr_scales() == [0.5, 0.5]
    assert "earlier versions" not in Path("study/report/index.html").read_text()


@pytest.mark.slow
def test_an_interrupted_run_finishes_under_its_own_recipe(improve):
    improve(0.5)
    (summary,) = Path("study").glob("fedprox*/*/summary.json")
    summary.unlink()
    assert compare() == compare() == 0 and summary.exists() and lr_scales() == [1]
    assert "earlier versions" in Path("study/report/index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("released", [True, False])
def test_a_change_in_the_users_own_file_is_still_refused(improve, released, capsys):
    Path("mine.yaml").write_text("include: method/fedprox\ntrainer: {rounds: 1}")
    Path("study.yaml").write_text(Path("study.yaml").read_text().split("methods")[0] + "methods: [mine.yaml]")
    assert compare() == 0
    if released:  # its records have no digest of the user's part
        (record,) = Path("study").glob("mine*/*/case.json")
        record.write_text(json.dumps({key: value for key, value in read(record).items() if key != "own"}))
    improve(0.5)
    assert compare() == 0 and "1 finished, 0 to do" in capsys.readouterr().err
    Path("mine.yaml").write_text("include: method/fedprox\ntrainer: {rounds: 2}")
    assert compare() == 2 and "with other options or configs" in capsys.readouterr().err
