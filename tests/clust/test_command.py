import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.cli.test_command import CLUSTERING, run, summary


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.long
@pytest.mark.parametrize("method", CLUSTERING)
def test_every_overlay_trains_and_its_run_can_be_tested(npz, method, capsys):
    small = "--model.hidden [8] --trainer.local_epochs 1 --trainer.rounds 5 --data.num_clients 4"
    assert run(f"fit --config multiview --data.path {npz} --config {method} {small}") == 0
    assert len(rows(Path("runs/1/assignments.csv").read_text())) == 240
    capsys.readouterr()
    assert run("test --config runs/1/config.yaml --json") == 0
    assert json.loads(capsys.readouterr().out) == summary("runs/1")["metrics"]


@pytest.mark.slow
def test_the_default_is_cca_and_an_overlay_replaces_it(capsys):
    def config(options):
        assert run(f"fit --config bdgp --model.num_clusters 7 {options} --print_config") == 0
        return yaml.safe_load(capsys.readouterr().out)

    assert config("") == config("--config method/cca") != config("--config method/h2_fast")
    for recipe in ("--config method/cca", "--config method/h2_fast"):  # nothing of the method before it stays
        assert config(f"--config method/h2 {recipe}") == config(recipe)
    assert run("fit --config bdgp --model.hidden [8]") == 2  # an option never chooses the method
    assert "SpectralClient" in capsys.readouterr().err
    h2 = config("--config method/h2")
    assert [h2["model"]["init_args"][name] for name in ("num_clusters", "hidden", "lr")] == [7, [500, 500, 2000], 1e-4]
    assert (h2["data"]["init_args"]["num_clients"], len(h2["trainer"]["callbacks"])) == (12, 5)


@pytest.mark.slow
def test_a_list_takes_nothing_from_the_one_that_it_replaces(capsys):
    names = ("MixedViews", "SpectralContrast", "FederatedKMeans", "FedAdam")
    Path("mine.yaml").write_text(f"trainer: {{callbacks: [{', '.join(f'callbacks.{name}' for name in names)}]}}")
    for config in ("method/fmcsc", "mine.yaml"):
        assert run(f"fit --config bdgp --config method/h2_fast --config {config} --print_config") == 0
        trainer = yaml.safe_load(capsys.readouterr().out)["trainer"]
        assert trainer["callbacks"][0]["init_args"]["equalise"] == 0
        assert [phase["local_steps"] for phase in trainer["phases"]] == [1 if config == "mine.yaml" else None] * 2


def test_inspect(npz, capsys):
    assert run(f"inspect {npz} --json") == 0
    assert json.loads(capsys.readouterr().out).items() >= {"samples": 240, "classes": 3, "views": [6, 4, 5]}.items()
    assert run(f"inspect {npz} --views c,a --labels none") == 0
    assert "240 samples, 2 views, no labels\n  view c: 5 features" in capsys.readouterr().out


def write_view(path, values, order=slice(None)):
    Path(path).parent.mkdir(exist_ok=True)
    header = [f"f{column}" for column in range(values.shape[1])][order]
    lines = [["id", *header], *([f"=s{row}", *map(str, cells[order])] for row, cells in enumerate(values))]
    Path(path).write_text("\n".join(map(",".join, lines)))


@pytest.mark.slow
def test_a_users_folder_from_fit_to_predict(blobs, capsys):
    (first, second, _), labels = blobs
    write_view("ours/blood.csv", first[:, :4])
    write_view("ours/scan.csv", second)
    Path("ours/sites.csv").write_text("id,site\n" + "".join(f"=s{row},clinic {row % 3}\n" for row in range(240)))
    assert run("fit --config multiview --data.path ours --model.num_clusters 3") == 0
    trained = rows(Path("runs/1/assignments.csv").read_text())
    assert (trained[4]["id"], trained[4]["site"], trained[4]["views"]) == ("'=s4", "clinic 1", "blood+scan")
    assert len({(row["cluster"], label) for row, label in zip(trained, labels, strict=True)}) == 3

    def predict(options):
        capsys.readouterr()
        status, printed = run(f"predict runs/1 {options}"), capsys.readouterr()
        return printed.err if status else [row["cluster"] for row in rows(printed.out)]

    expected = [row["cluster"] for row in trained]
    write_view("new/scan.csv", second[:20], slice(None, None, -1))  # its columns are in another order
    np.savez("new.npz", x=second[:20])
    np.savez("wide.npz", x=first)
    assert predict("ours") == expected
    assert predict("new") == predict("new/scan.csv") == predict("new.npz --views x=scan") == expected[:20]
    assert "unclear which of the model's views x is" in predict("new.npz")
    assert "x has width 6" in predict("wide.npz")
    assert predict("new -o out.csv") == [] and len(rows(Path("out.csv").read_text())) == 20
    assert "exists" in predict("new -o out.csv")
