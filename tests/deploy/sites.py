"""Synthetic data for three sites, each in its own folder, and the same data in one place for a simulation."""

import socket
from pathlib import Path

import numpy as np

import fedcv.deploy.flower.superlink
import fedcv.deploy.flower.supernode  # noqa: F401
from fedcv.cli import main
from fedcv.storage.tensors import load_tensors_file
from tests.processes import Command

SITES = ("north", "south", "west")
VIDEO = "--model.width 8 --model.depth 5 --data.feature_frames 4 --trainer.rounds 3 --data.unseen_cameras [3]"
FEDCVU = "--config method/fedcvu --trainer.callbacks.budget 0.9 --trainer.callbacks.staleness 1"
CASES = {
    "action": f"--config clips {VIDEO} --data.test_subjects s2 --data.num_clients 3 {FEDCVU}",
    "scaffold": "--config clips --config method/scaffold --model.width 8 --model.depth 1 --data.feature_frames 4 "
    "--data.test_subjects s2 --trainer.rounds 5 --trainer.evaluate_every 5",
    "clustering": "--config multiview --config method/h2_fast --model.hidden [8] --trainer.rounds 3",
}


def write_clips(subjects=3):
    """Camera 1 lacks one class and camera 2 another, and camera 2 never saw subject s0.

    With six subjects, each site has enough clips of a class to name it under the default policy.
    """
    rng, header = np.random.default_rng(0), ["path,camera,label,subject"]
    everything = []
    for camera, site in enumerate(SITES, 1):
        Path(site, "data").mkdir(parents=True)
        rows = []
        for label, subject in np.ndindex(8, subjects):
            if label != camera and (camera, subject) != (2, 0):
                np.save(f"{site}/data/{label}{subject}.npy", np.eye(8)[label] + camera + 0.3 * rng.normal(size=(4, 8)))
                rows.append(f"{label}{subject}.npy,{camera},{label},s{subject}")
        Path(site, "data/clips.csv").write_text("\n".join(header + rows))
        everything += [f"../{site}/data/{row}" for row in rows]
    Path("whole").mkdir()
    Path("whole/clips.csv").write_text("\n".join(header + everything))


def write_views():
    """North has both views, south only b, and west only a, with its columns in another order."""
    rng, whole = np.random.default_rng(0), {"a": [], "b": [], "labels": [], "sites": []}
    headers = {"a": "id,p,q,r", "b": "id,p,q,r", "labels": "id,label", "sites": "id,site"}
    for site, views in zip(SITES, ("ab", "b", "a"), strict=True):
        Path(site, "data").mkdir(parents=True)
        labels = np.arange(30) % (2 if site == "south" else 3)
        tables = {view: (3 * np.eye(3)[labels] + 0.4 * rng.normal(size=(30, 3))).round(3).tolist() for view in views}
        tables |= {"labels": [[label] for label in labels], "sites": [[site]] * 30}
        for name, table in tables.items():
            rows = [[f"{site}{number}", *row] for number, row in enumerate(table)]
            whole[name] += rows
            order = [0, 3, 1, 2] if (site, name) == ("west", "a") else range(len(rows[0]))
            if name != "sites":
                _write(
                    f"{site}/data/{name}.csv", [[row[i] for i in order] for row in [headers[name].split(","), *rows]]
                )
    Path("whole").mkdir()
    for name, rows in whole.items():
        _write(f"whole/{name}.csv", [headers[name].split(","), *rows])


def _write(path, rows):
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in rows))


def weights(folder):
    return load_tensors_file(Path(folder, "model.safetensors"))[0]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Deployed:
    """A case's data, keys and commands. The server's folder has no data, and a site's has only its own.

    The sites of the case scaffold keep the default policy. Those of the others allow everything.
    """

    def __init__(self, case, *options, sites=SITES):
        write_views() if case == "clustering" else write_clips(6 if case == "scaffold" else 3)
        self.options = [*CASES[case].split(), *options]
        self._default = case == "scaffold"
        self.address = free_address()
        self._shared = ["--address", self.address, *self.options]
        assert main(["keys", "keys", "--host", "127.0.0.1", "--sites", ",".join(sites)]) == 0

    def simulate(self):
        policy = ["--config=method/site_policy"] * self._default
        assert main(["fit", *self.options, *policy, "--data.path", "whole", "--trainer.run_dir", "simulated"]) == 0

    def serve(self, *options, prepare=None):
        access = ["--keys", "../keys/server"]
        return Command("server", "serve", *self._shared, *access, "--trainer.run_dir", "run", *options, prepare=prepare)

    def join(self, site, *options, prepare=None):
        access = ["--keys", f"../keys/{site}", *["--allow=single_replies,samples"] * (not self._default)]
        own = ["--data.path", "data", *(["--data.cache_dir", "cache"] if "multiview" not in self.options else [])]
        return Command(site, "join", *self._shared, *access, *own, *options, prepare=prepare)
