"""The comparison methods as commands, and sites that each hold one view."""

import csv
import json
import socket
from pathlib import Path

import numpy as np
import pytest

import fedcv
from callbacks import HFMVC, FedDMVC, MixedViews
from fedclust import JoinedClient, MultiViewDataModule
from fedclust.comparison import FedDMVCClient, HFMVCClient
from fedcv import FedCVError, Phase
from fedcv.testing import check_callback
from tests.cli.test_command import run, summary
from tests.deploy.test_protocol import deploy
from tests.processes import Command

SMALL = "--model.hidden [16] --trainer.local_epochs 12 --model.lr 0.01"
METHODS = {
    "feddmvc": f"{SMALL} --trainer.callbacks.starts 2 --trainer.callbacks.imputer_steps 30",
    "fcuif": f"{SMALL} --trainer.rounds 3 --trainer.callbacks.starts 2 --trainer.callbacks.imputer_steps 30",
    "hfmvc": f"{SMALL} --trainer.callbacks.starts 2 --trainer.rounds 3",
    "dsimvc": f"{SMALL} --model.width 64 --model.lr 0.001 --data.batch_size 16 --trainer.local_epochs 15",
    "proimp": f"{SMALL} --model.width 32 --model.lr 0.002 --trainer.local_epochs 40",
    "energy_dimc": f"{SMALL} --model.langevin_steps 2",
    "hcp_imsc": "",
}
CENTRAL = ("dsimvc", "proimp", "energy_dimc", "hcp_imsc")
LABELS = np.arange(90) % 3


def write(name, labels=LABELS, views="ab", count=90):
    rng = np.random.default_rng(0)
    np.savez(
        name, y=labels, **{v: 3 * np.eye(3, 5)[np.arange(count) % 3] + 0.3 * rng.normal(size=(count, 5)) for v in views}
    )


def column(path, name):
    return {row["id"]: row[name] for row in csv.DictReader(Path(path).read_text().splitlines())}


def cluster(method, data, folder, more=""):
    start = f"fit --config multiview --config method/{method} --trainer.accelerator cpu --data.path {data}"
    return run(f"{start} {METHODS.get(method, '')} --trainer.run_dir {folder} {more}")


@pytest.fixture(scope="module")
def views_under_kmeans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kmeans")
    write(folder / "true.npz")
    assert cluster("kmeans", folder / "true.npz", folder / "run", "--report false") == 0
    return column(folder / "run/assignments.csv", "views")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_it_clusters_the_usual_scenario_and_shuffled_labels_change_no_assignment(method, views_under_kmeans, capsys):
    write("true.npz")
    write("shuffled.npz", np.random.default_rng(1).permutation(LABELS))
    assert cluster(method, "true.npz", "a") == cluster(method, "shuffled.npz", "b") == 0
    found = summary("a")
    assert found["metrics"]["acc"] > 0.8 > summary("b")["metrics"]["acc"]
    assert Path("a/assignments.csv").read_text() == Path("b/assignments.csv").read_text()
    assert column("a/assignments.csv", "views") == views_under_kmeans
    assert ("central" in found["remarks"]) == (method in CENTRAL) == (not found["bytes_per_client"])
    assert bool(found["personal"]) == (method in ("feddmvc", "fcuif"))  # the others' clients keep only the scalers
    capsys.readouterr()
    if method == "hcp_imsc":
        assert run("predict a true.npz") == 2 and "cannot assign new samples" in capsys.readouterr().err
        return
    assert run("predict a true.npz -o new.csv") == 0
    new, held = column("new.csv", "cluster"), column("a/assignments.csv", "cluster")
    assert all(new[name] == held[name] for name, views in column("a/assignments.csv", "views").items() if "+" in views)


@pytest.mark.slow
def test_what_a_method_cannot_do_is_not_applicable_and_a_study_goes_on(capsys):
    write("three.npz", views="abc")
    write("many.npz", np.arange(9000) % 3, count=9000)
    assert cluster("hcp_imsc", "many.npz", "a") == 2 and "the limit is 8,451 samples" in capsys.readouterr().err
    assert cluster("h2_fast", "three.npz", "a", "--data.vertical true") == 2 and "feddmvc" in capsys.readouterr().err
    Path("study.yaml").write_text("options: --config multiview --data.path three.npz\nmethods: [proimp, hcp_imsc]")
    assert run("compare study.yaml --jobs 1") == 0
    out, error = capsys.readouterr()
    assert "not applicable" in out and "hcp_imsc (central)" in out and "ProImp takes two views" in error


def write_sites(ids=lambda view, row: f"p{row}"):
    """Each lacks other samples, and has its rows in an order of its own. Only the clinic has labels."""
    rng = np.random.default_rng(0)
    for number, (site, view) in enumerate({"lab": "serum", "clinic": "vitals", "imaging": "scans"}.items()):
        rows = [row for row in range(90) if row % 10 != number]
        values = (3 * np.eye(3, 4)[LABELS] + 0.3 * rng.normal(size=(90, 4))).round(3).tolist()
        for folder in (f"{site}/data", "whole"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            lines = [
                [ids(view, row), *values[row], *[LABELS[row]] * (site == "clinic")] for row in rng.permutation(rows)
            ]
            header = "id,w,x,y,z" + ",label" * (site == "clinic")
            Path(folder, f"{view}.csv").write_text("\n".join([header, *(",".join(map(str, line)) for line in lines)]))
    return {site: MultiViewDataModule(f"{site}/data") for site in ("lab", "clinic", "imaging")}


def vertical(method="feddmvc"):
    if method == "hfmvc":
        return {"callbacks": [MixedViews(), HFMVC(starts=1)], "phases": [Phase("pretrain"), Phase("contrast", 2)]}
    return {"callbacks": [FedDMVC(1, 3)], "phases": [Phase("pretrain"), Phase("cluster", 2)]}


@pytest.mark.long
@pytest.mark.parametrize(("method", "kind"), [("feddmvc", FedDMVCClient), ("hfmvc", HFMVCClient)])
def test_they_resume_exactly_and_real_sites_give_the_simulations_scores(method, kind):
    datas, options = write_sites(), vertical(method)
    whole, phases = MultiViewDataModule("whole"), options["phases"]
    check_callback(*options["callbacks"], model=kind(hidden=(8,), width=8), datamodule=whole, phases=phases, rounds=3)
    real = deploy(
        lambda: kind(hidden=(8,), width=8), datas, lambda: vertical(method), None, MultiViewDataModule(), rounds=3
    )
    found = fedcv.Trainer(seed=0, accelerator="cpu", **vertical(method)).fit(kind(hidden=(8,), width=8), whole)
    assert real.summary["metrics"] == found["metrics"] and real.summary["bytes_by_kind"] == found["bytes_by_kind"]
    assert found["bytes_by_kind"]["up/sample_ids"] == 81 * 9 + 8
    assert ("up/update" in found["bytes_by_kind"]) == (method == "hfmvc")


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (lambda view, row: f"{view}{row}", "no ids in common"),
        (lambda view, row: f"p{min(row, 88)}", "the id p88 is on more than one row"),
    ],
)
def test_ids_that_cannot_be_joined_are_refused(ids, message):
    with pytest.raises(FedCVError, match=message):
        deploy(lambda: FedDMVCClient(hidden=(8,)), write_sites(ids), vertical, None, MultiViewDataModule())


def test_sites_without_ids_are_refused_and_a_method_that_cannot_join_views_says_what_to_use():
    datas = write_sites()
    with pytest.raises(FedCVError, match="use the default recipe"):
        deploy(JoinedClient, datas, lambda: {"phases": [Phase(train=False)]}, None, MultiViewDataModule())
    np.savetxt("lab/data/serum.csv", np.random.default_rng(0).random((90, 4)), delimiter=",")
    with pytest.raises(FedCVError, match="has none"):
        deploy(FedDMVCClient, datas, vertical, None, MultiViewDataModule())


@pytest.mark.long
def test_three_real_sites_give_the_simulations_assignments_also_after_one_is_killed():
    sites = write_sites()
    options = f"--config multiview --config method/feddmvc {METHODS['feddmvc']} --trainer.rounds 4".split()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = ["--address", f"127.0.0.1:{probe.getsockname()[1]}", *options]
    assert run(f"keys keys --host 127.0.0.1 --sites {','.join(sites)}") == 0

    def join(site):
        return Command(
            site, "join", *shared, "--keys", f"../keys/{site}", "--data.path=data", "--allow=single_replies,samples"
        )

    server = Command("server", "serve", *shared, "--keys", "../keys/server", "--trainer.run_dir", "run")
    running = {site: join(site) for site in sites}
    server.until(Path("server/run/metrics.csv").exists)
    running["lab"].kill()
    assert not Path("server/run/summary.json").exists()
    running["lab"] = join("lab")
    assert [command.status() for command in (server, *running.values())] == [0] * 4

    assert run(f"fit {' '.join(options)} --data.path whole --trainer.run_dir simulated") == 0
    expected = column("simulated/assignments.csv", "cluster")
    for site in sites:
        (path,) = Path(site).glob("runs/*/*/assignments.csv")
        assert len(own := column(path, "cluster")) == 81 and own.items() <= expected.items()
    assert json.loads(Path("server/run/summary.json").read_text())["metrics"] == summary("simulated")["metrics"]
    assert summary("simulated")["metrics"]["acc"] == 1
    with pytest.raises(FedCVError, match="shared no weights"):
        fedcv.load_model("server/run")
    with pytest.raises(FedCVError, match="stayed at its site"):
        fedcv.load_model(path.parent).predict("lab/data")
