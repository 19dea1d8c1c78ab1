"""Time and memory of a whole command, on NIXMAS and MNIST-USPS and on ten copies of each.

    python benchmarks/data_size.py DATA

Each run starts with an empty cache, in a process of its own on one thread. The imports are left out of both figures.
"""

import csv
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from fedclust.data.readers import read_multiview
from fedclust.data.readers.dataset import Layout
from fedcv.cli import main
from fedcv.video.io.manifest import read_manifest


def copy_clips(data: Path, folder: Path, times: int) -> list[str]:
    clips = read_manifest(data / "nixmas")
    with (folder / "clips.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "camera", "label", "subject", "start", "end"])
        for copy in range(times):
            for path in {clip.path for clip in clips}:
                shutil.copyfile(path, folder / f"{copy}-{path.name}")
            table.writerows([f"{copy}-{c.path.name}", c.camera, c.label, c.subject, c.start, c.end] for c in clips)
    options = ["--config=nixmas", "--config=method/fedcvu_plus", "--trainer.rounds=3", "--trainer.local_epochs=2"]
    options += ["--model.width=48", "--model.depth=12"]
    return [*options, f"--data.path={folder}", f"--data.cache_dir={folder / 'cache'}"]


def copy_samples(data: Path, folder: Path, times: int) -> list[str]:
    found = read_multiview(data / "multiview" / "MNIST_USPS.mat", Layout())
    views = {view.name: np.tile(view.values, (times, 1)) for view in found.views}
    np.savez(folder / "views.npz", y=np.tile(found.label_numbers(), times), **views)
    return [
        "--config=mnist_usps",
        "--config=method/h2_fast",
        "--trainer.rounds=20",
        f"--data.path={folder / 'views.npz'}",
    ]


def measure(name: str, arguments: list[str]) -> None:
    torch.set_num_threads(1)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if main(["fit", *arguments]):
        sys.exit(1)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6
    print(f"== {name}: {time.process_time() - started:.0f} CPU seconds, {grown:.0f} MB", flush=True)


if __name__ == "__main__":
    for title, copy in (("NIXMAS", copy_clips), ("MNIST-USPS", copy_samples)):
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as pool:
                arguments = pool.apply(copy, (Path(sys.argv[1]), Path(scratch), times))
                run = multiprocessing.get_context("spawn").Process(
                    target=measure, args=(f"{title} x {times}", [*arguments, f"--trainer.run_dir={scratch}/run"])
                )
                run.start()
                run.join()
