"""What a study of 20 tiny runs costs, beside their training time and one start-up. Each run has one thread.

    python benchmarks/study.py [ROUNDS]

The training time is that of 20 calls of Trainer.fit in one warm process. The start-up is what one such run takes as
a command of its own, less its training time.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fedcv
from fedcv.system import console
from fedcv.video import ActionClient, ClipDataModule

RUNS, ROUNDS = 20, int(sys.argv[1]) if sys.argv[1:] else 30
OPTIONS = f"--config clips --data.path clips.csv --model.width 16 --model.depth 1 --trainer.rounds {ROUNDS}"


def write_data() -> None:
    rng, lines = np.random.default_rng(0), ["path,camera,label,subject"]
    for camera, label, subject in np.ndindex(3, 4, 5):
        np.save(f"{camera}{label}{subject}.npy", np.eye(8)[label] + 0.3 * rng.normal(size=(4, 8)))
        lines.append(f"{camera}{label}{subject}.npy,{camera},{label},s{subject}")
    Path("clips.csv").write_text("\n".join(lines))


def train(seed: int) -> float:
    started = time.perf_counter()
    options = {"rounds": ROUNDS, "local_epochs": 5, "lr_schedule": "cosine", "enable_progress_bar": False}
    trainer = fedcv.Trainer(seed=seed, run_dir=f"python/{seed}", **options)
    trainer.fit(ActionClient(width=16, depth=1, lr=4e-3), ClipDataModule("clips.csv"))
    return time.perf_counter() - started


def command(words: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fedcv", *words.split()], check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"FEDCV_CACHE": scratch, "OMP_NUM_THREADS": "1"}
        console.quiet = True
        write_data()
        train(RUNS)
        training = sum(map(train, range(RUNS)))
        start_up = command(f"fit {OPTIONS}") - training / RUNS
        Path("tiny.yaml").write_text(f"options: {OPTIONS}\nseeds: {list(range(RUNS))}\n")
        print(f"Training takes {training:.1f} s, and one start-up {start_up:.1f} s.")
        for number, jobs in enumerate(("", "--jobs 1")):
            study = command(f"compare tiny.yaml -o {number} {jobs}")
            ratio = f"Less the start-up, that is {(study - start_up) / training:.2f} times the training time"
            print(f"With {jobs or 'the default jobs'}, the study takes {study:.1f} s. {ratio}.")
