"""Records what this version stores and exports, in a folder named after it. Run it once for each release:

    python -m tests.releases.record

All data is synthetic. test_releases.py holds every later version to these folders, so they are never edited.
"""

import importlib
import inspect
import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch
from jsonargparse import Namespace

import fedcv
from fedcv.cli import main
from fedcv.cli.commands import FederatedCLI
from fedcv.run.configs import shipped_configs
from tests.processes import Command

PACKAGES = (
    *("fedcv", "fedcv.video", "fedcv.video.retrieval", "fedcv.losses", "fedcv.report", "fedcv.testing"),
    *("fedcv.errors", "fedcv.video.camera_norm", "fedclust", "fedclust.h2", "fedclust.kmeans", "fedclust.metrics"),
    *(
        "callbacks",
        "callbacks.fedopt",
        "callbacks.support",
        "fedcv.limits",
        "fedcv.data.matrices",
        "fedclust.cca",
        "fedclust.comparison",
    ),
    "fedcv.privacy",
)
_CLIPS = "--data.path clips.csv --data.cache_dir cache --data.feature_frames 2 --model.width 4 --model.depth 2"
_ACTION = f"--config clips {_CLIPS} --data.unseen_cameras 3 --data.test_subjects s2 --trainer.rounds 2"
_FEDCVU = "--trainer.callbacks.mandatory 0 --trainer.callbacks.sketch_width 8"
_VIEWS = "--data.path views.npz --data.num_clients 4 --model.hidden [4]"
RUNS = {
    "action": f"{_ACTION} --config method/calibrate --config method/fedcvu_plus {_FEDCVU}",
    "reid": f"--config reid {_CLIPS} --data.unseen_cameras 3 --data.test_subjects 2-3 --data.batch_size 8 "
    "--trainer.rounds 2 --config method/scaffold --config method/fedopt --trainer.keep_optimizer_state true",
    "baselines": f"{_ACTION} --config method/feddyn --config method/moon --config method/fedbn",
    "h2_fast": f"--config multiview {_VIEWS} --trainer.rounds 2",
    "h2": f"--config multiview --config method/h2 {_VIEWS} --model.width 3 --model.head_width 4 --trainer.rounds 4 "
    "--trainer.local_epochs 1",
}


def surface():
    """The public names with their arguments, the commands with their options, and the shipped configs."""
    names = {}
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            found = getattr(module, name)
            made_by_users = callable(found) and name not in (
                "Client",
                "FedCVError",
                "Message",
                "Server",
                "Stage",
                "Tensors",
            )
            names[f"{package}.{name}"] = list(inspect.signature(found).parameters) if made_by_users else []
    return {"names": names, "commands": _commands(), "configs": [*shipped_configs(), *shipped_configs(studies=True)]}


def _commands():
    class Idle(FederatedCLI):
        def parse_arguments(self, parser, args):
            self.config = Namespace(subcommand="keys")

        def _run_subcommand(self, subcommand):
            pass

    parsers = Idle(["fit", "test", "serve", "join"]).parser._subcommands_action.choices
    return {name: sorted(flag for one in p._actions for flag in one.option_strings) for name, p in parsers.items()}


def deploy(*options):
    """Run the folder's deployment of two sites, and return the exit statuses."""
    shared = ["--insecure", "--config=../deployed.yaml", "--data.path=../clips.csv", "--data.cache_dir=../cache"]
    server = Command("server", "serve", "--address=127.0.0.1:0", "--sites=a,b", *shared, *options)
    server.until("Listening on ")
    address = server.log.partition("Listening on ")[2].partition(",")[0]
    sites = [
        Command(name, "join", f"--address={address}", f"--name={name}", *shared, f"--data.only_cameras={own}", *options)
        for name, own in (("a", "1"), ("b", "2,3"))
    ]
    return [command.status() for command in (*sites, server)]


def _write_data():
    rng, rows = np.random.default_rng(0), ["path,camera,label,subject,start,end"]
    features = []
    for number, (camera, label, subject) in enumerate(np.ndindex(3, 4, 3)):
        features.append(np.eye(4)[label] + camera + 0.3 * rng.normal(size=(2, 4)))
        rows.append(f"features.npy,{camera + 1},{label},s{subject},{2 * number},{2 * number + 2}")
    np.save("features.npy", np.concatenate(features).astype(np.float32))
    Path("clips.csv").write_text("\n".join(rows) + "\n")
    labels = np.arange(60) % 2
    np.savez("views.npz", y=labels, **{v: 3 * np.eye(2, 3)[labels] + 0.4 * rng.normal(size=(60, 3)) for v in "ab"})
    Path("study.yaml").write_text(f"options: {_ACTION}\nmethods: [fedavg, fedprox]\nbaseline: fedavg\n")
    Path("deployed.yaml").write_text(
        "include: [clips, method/scaffold]\nmodel: {init_args: {width: 4, depth: 1}}\n"
        "data: {init_args: {feature_frames: 2, unseen_cameras: 3, test_subjects: s2}}\n"
        "trainer: {rounds: 1, run_dir: run}\n"
    )


def _record():
    _write_data()
    for name, options in RUNS.items():
        assert main(["fit", *options.split(), f"--trainer.run_dir={name}", "--report=false"]) == 0
        new = "views.npz" if name.startswith("h2") else "clips.csv"
        assert main(["predict", name, new, "-o", f"{name}.csv", *["--top=1"] * (name == "reid")]) == 0
    assert main(["calibrate", "action", "clips.csv"]) == 0
    assert main(["compare", "study.yaml", "--output=study", "--jobs=1"]) == 0
    assert deploy() == [0] * 3
    Path("surface.json").write_text(json.dumps(surface(), indent=0) + "\n")

    for path in [path for pattern in ("report", "log", "fit.log", ".*") for path in Path().rglob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for path in Path().rglob("*"):  # so that they hold in any checkout
        if path.suffix in (".yaml", ".json", ".csv"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}{os.sep}", ""))


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = Path(__file__).parent / fedcv.__version__
    folder.mkdir()
    os.chdir(folder)
    os.environ["FEDCV_CACHE"] = "cache"
    _record()
