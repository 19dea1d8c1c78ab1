"""Time and memory of the default clustering recipe. Each run has a process of its own, on one thread.

    python benchmarks/clustering.py sets DATA/multiview    # against h2_fast, on eight real data sets
    python benchmarks/clustering.py scale                  # synthetic data: more samples, and more clusters

The imports and the report are left out.
"""

import importlib
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import torch

from fedcv.cli import main

SETS = (
    *("100leaves", "NGs", "Scene-15", "Handwritten", "layouts/BBCSport_sparse_T", "layouts/3sources_sparse_extra"),
    *("layouts/MSRC_v1_fea", "layouts/Cora_named_views"),
)


def measure(name: str, *options: str) -> None:
    torch.set_num_threads(1)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with tempfile.TemporaryDirectory() as folder, Path(os.devnull).open("w") as quiet:
        common = ["--config=multiview", "--data.num_clients=12", "--report=false", f"--trainer.run_dir={folder}"]
        with redirect_stdout(quiet), redirect_stderr(quiet):
            status = main(["fit", *common, *options])
        if status:
            sys.exit(f"{name} failed.")
        summary = json.loads(Path(folder, "summary.json").read_text())
    seconds, grown = time.process_time() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3
    result = f"ACC {summary['metrics']['acc']:.1%}, {summary['bytes_per_client'] / 1e6:.0f} MB per client"
    print(f"{name}: {seconds:.1f} CPU seconds, {grown:.0f} MB of memory, {result}", flush=True)


def apart(function, *arguments) -> None:
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


def write_blobs(path: Path, samples: int, clusters: int) -> None:
    rng, labels = np.random.default_rng(0), np.arange(samples) % clusters
    views = {view: rng.normal(size=(clusters, 64))[labels] + 0.7 * rng.normal(size=(samples, 64)) for view in "ab"}
    np.savez(path, y=labels, **{view: values.astype(np.float32) for view, values in views.items()})


if __name__ == "__main__":
    for module in ("fedcv.cli.commands", "fedclust.cca", "callbacks.cca", "sklearn.cluster", "pandas"):
        importlib.import_module(module)  # now, so that no run is timed with it
    for name in SETS if sys.argv[1] == "sets" else ():
        for method in ("cca", "h2_fast"):
            apart(measure, f"{name}, {method}", f"--config=method/{method}", f"--data.path={sys.argv[2]}/{name}.mat")
    for samples, clusters in ((10_000, 10), (100_000, 10), (6_000, 300), (10_000, 1000)) * (sys.argv[1] == "scale"):
        with tempfile.TemporaryDirectory() as scratch:
            apart(write_blobs, path := Path(scratch, "blobs.npz"), samples, clusters)
            apart(measure, f"{samples:,} samples, {clusters:,} clusters", f"--data.path={path}")
