"""Records what this version stores, in a folder named after it. Run it once for each release:

    python -m tests.releases.record [NAME]

All data is synthetic. test_releases.py holds every later version to these folders, so they are never edited.

The answers of the run NAME are in NAME.csv, and those of a client's own model in NAME@CLIENT.csv. cut/NAME-N holds the
folders that a kill after round N would have left, at the paths that they have in the release's folder.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

import fedcv
from fedcv.cli import main
from fedcv.run.run import Run
from fedcv.storage.vault import folder_without_keys
from tests.processes import Command, after

_CLIPS = "--data.path clips.csv --data.cache_dir cache --data.feature_frames 2 --data.unseen_cameras 3"
_NETWORK = "--model.width 4 --model.depth 2 --trainer.rounds 2"
_ACTION = f"--config clips {_CLIPS} --data.test_subjects s2 {_NETWORK}"
_RIDGE = f"--config clips --config method/ridge {_CLIPS} --data.test_subjects s2 --model.random_features 16"
_REID = f"--config reid {_CLIPS} --data.test_subjects 2-3 --data.batch_size 8"
_FEDCVU = "--trainer.callbacks.mandatory 0 --trainer.callbacks.sketch_width 8"
_VIEWS = "--data.path views.npz --data.num_clients 4"
_CCA = f"--config multiview {_VIEWS} --model.random_features 8"
_PRIVATE = "--config method/secure_sum --config method/dp_sample"
_EACH = (1, 2, 3, 4, 5)
_RUNS = {  # the options, and the rounds after which it is cut
    "fedcvu": (f"{_ACTION} --config method/calibrate --config method/fedcvu {_FEDCVU}", [1]),
    "baselines": (f"{_ACTION} --config method/feddyn --config method/moon --config method/fedbn", []),
    "fedper": (f"{_ACTION} --config method/fedper", [1]),
    "ditto": (f"{_ACTION} --config method/ditto", [1]),
    "warm": (f"{_ACTION} --config method/fedper --trainer.init_from fedper", [1]),
    "private_network": (f"{_ACTION} --trainer.local_steps 1 --config method/dp_sample", [1]),
    "ridge": (_RIDGE, _EACH),
    "ridge_direct": (f"{_RIDGE} --trainer.callbacks.solver direct", [1]),
    "ridge_unlabelled": (f"{_RIDGE} --data.unlabelled_cameras 2", [1, 3]),
    "ridge_warm": (f"{_RIDGE} --trainer.init_from ridge", [1]),
    "private_ridge": (f"{_RIDGE} {_PRIVATE}", _EACH[:-1]),
    "reid": (f"{_REID} {_NETWORK} --config method/scaffold --config method/fedopt", []),
    "reid_ridge": (f"{_REID} --config method/ridge", [1]),
    "h2_fast": (f"--config multiview --config method/h2_fast {_VIEWS} --model.hidden [4] --trainer.rounds 2", []),
    "views_cca": (_CCA, _EACH),
    "views_auto": (f"{_CCA} --model.num_clusters auto", [3]),
    "views_private": (f"{_CCA} {_PRIVATE}", [1]),
    "table": ("--config multiview --data.path tables --data.num_clients 4 --model.random_features 8", [2]),
}
_OWN_MODELS = ("fedper", "ditto", "fedcvu")
_DEPLOYMENTS = {
    "deployed": ("method/scaffold, method/fedper", "width: 4, depth: 1", "rounds: 2"),
    "deployed_private": ("method/vs_norm, method/dp_sample", "width: 4, depth: 1", "rounds: 2, local_steps: 1"),
    "deployed_ridge": ("method/ridge", "random_features: 16", "rounds: 2"),
}


def predict(run, output, *options):
    """Answer for the data that a run of this name was trained on."""
    name = Path(run).name
    data = "views.npz" if name.startswith(("h2", "views")) else "tables" if name == "table" else "clips.csv"
    assert main(["predict", str(run), data, "-o", output, *options, *["--top=1"] * name.startswith("reid")]) == 0


def deploy(*options, name="deployed", prepare=None):
    """Run one of the folder's deployments of two sites, and return the exit statuses."""
    os.environ["XDG_STATE_HOME"] = str(state := Path("state", name).resolve())
    for site in "ab":  # a ledger's folder is named after the place of the data, which has moved since the recording
        for ledgers in state.glob(f"fedcv/site-{site}-*"):
            ledgers.rename(folder_without_keys(site, "clips.csv"))
    state.mkdir(parents=True, exist_ok=True)
    shared = ["--insecure", f"--config=../{name}.yaml", "--data.path=../clips.csv", "--data.cache_dir=../cache"]
    server = Command("server", "serve", "--address=127.0.0.1:0", "--sites=a,b", *shared, *options, prepare=prepare)
    server.until("Listening on ")
    address = server.log.partition("Listening on ")[2].partition(",")[0]
    sites = [
        Command(site, "join", f"--address={address}", f"--name={site}", *shared, f"--data.only_cameras={own}", *options)
        for site, own in (("a", "1"), ("b", "2,3"))
    ]
    return [command.status() for command in (*sites, server)]


def _write_data():
    rng, rows = np.random.default_rng(0), ["path,camera,label,subject,start,end"]
    features = []
    for number, (camera, label, subject, _) in enumerate(np.ndindex(3, 4, 3, 3)):
        features.append(np.eye(4)[label] + 0.3 * camera + 0.2 * rng.normal(size=(2, 4)))
        rows.append(f"features.npy,{camera + 1},{label},s{subject},{2 * number},{2 * number + 2}")
    np.save("features.npy", np.concatenate(features).astype(np.float32))
    Path("clips.csv").write_text("\n".join(rows) + "\n")

    labels = np.arange(120) % 3
    views = {name: (3 * np.eye(3, 4)[labels] + 0.4 * rng.normal(size=(120, 4))).astype(np.float32) for name in "ab"}
    np.savez("views.npz", y=labels, **views)
    Path("tables").mkdir()
    colours = np.array(["red", "green", "blue"])[labels]
    for name, last, values in (("a", "colour", colours), ("b", "z", views["b"][:, 2].round(2))):
        rows = [
            f"p{n},{x:.2f},{y:.2f},{value}"
            for n, ((x, y, *_), value) in enumerate(zip(views[name], values, strict=True))
        ]
        Path(f"tables/{name}.csv").write_text("\n".join([f"id,x,y,{last}", *rows]) + "\n")
    Path("tables/labels.csv").write_text("id,label\n" + "".join(f"p{n},{label}\n" for n, label in enumerate(labels)))

    Path("study.yaml").write_text(f"options: {_ACTION}\nmethods: [fedavg, fedprox]\nbaseline: fedavg\n")
    for name, (methods, model, trainer) in _DEPLOYMENTS.items():
        Path(f"{name}.yaml").write_text(
            f"include: [clips, {methods}]\nmodel: {{init_args: {{{model}}}}}\n"
            "data: {init_args: {feature_frames: 2, unseen_cameras: 3, test_subjects: s2}}\n"
            f"trainer: {{{trainer}, run_dir: {name}}}\n"
        )


def _cutting(name, rounds, *folders):
    """A ``prepare`` that copies the folders after each of these rounds. In a study, the last run's copy stays."""
    root = Path.cwd()

    def copy(run, *_):
        if (done := run.federation.server.round) in rounds:
            shutil.rmtree(cut := root / f"cut/{name}-{done}", ignore_errors=True)
            for folder in folders:
                shutil.copytree(root / folder, cut / folder)

    return after(Run, "_round", copy)


def _run(*arguments, prepare):
    command = Command(".", *arguments, prepare=prepare)
    assert command.status() == 0, command.log


def _record():
    _write_data()
    for name, (options, cuts) in _RUNS.items():
        _run("fit", *options.split(), f"--trainer.run_dir={name}", "--report=false", prepare=_cutting(name, cuts, name))
        predict(name, f"{name}.csv")
    for name in _OWN_MODELS:
        predict(name, f"{name}@0.csv", "--client=0")
    _run("compare", "study.yaml", "--output=study", "--jobs=1", prepare=_cutting("study", [1], "study"))
    for name in _DEPLOYMENTS:
        folders = [f"{party}/{name}" for party in ("server", "a", "b", "state")]
        assert deploy(name=name, prepare=_cutting(name, [1], *folders)) == [0] * 3
        predict(f"server/{name}", f"{name}.csv")
    for name in ("deployed", "deployed_private"):
        predict(next(Path(f"a/{name}").glob("site-a/2*")), f"{name}@0.csv", "--client=0")
    assert main(["calibrate", "fedcvu", "clips.csv"]) == 0
    assert main(["export", "ridge", "-o", "ridge.onnx"]) == 0

    for path in [path for pattern in ("report", "log", "fit.log", ".*lock*") for path in Path().rglob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for path in Path().rglob("*"):  # so that they hold in any checkout
        if path.suffix in (".yaml", ".json", ".csv"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}{os.sep}", ""))


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(__file__).parent / (sys.argv[1] if sys.argv[1:] else fedcv.__version__)
    print(f"Recording {Path(fedcv.__file__).parent} in {folder}")
    folder.mkdir()
    os.chdir(folder)
    os.environ["FEDCV_CACHE"] = "cache"
    _record()
