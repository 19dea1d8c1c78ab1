"""Train on NIXMAS without one class, go on for five rounds with it, and score the main fold's test clips.

    python benchmarks/new_class.py DATA/nixmas

Beside it stand five rounds from scratch.
"""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

import fedcv
from fedcv.cli import main
from fedcv.data.tables import write_table
from fedcv.video.io.layouts import read_clips

CLASSES = ("kick", "scratch-head", "wave")


def scores(run: Path, method: str, data: Path, new: str, *options: str) -> tuple[float, float]:
    """Top-1 of the old classes, and of the new one, in per cent."""
    given = ["--config=nixmas", f"--config=method/{method}", f"--data.path={data}", f"--trainer.run_dir={run}"]
    with redirect_stdout(sys.stderr):
        if main(["fit", *given, "--trainer.evaluate_every=99", "--report=false", *options]):
            sys.exit(1)
    found = fedcv.load_model(run).evaluate(data, run, subjects="rk,tola")["by_class"]
    old = np.array([[part["top1"], part["clips"]] for name, part in found.items() if name != new])
    return 100 * np.average(old[:, 0], weights=old[:, 1]), 100 * found.get(new, {"top1": 0})["top1"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    data = Path(sys.argv[1])
    print("| Method | Left out | Old classes, before | After | New class | From scratch: old | New |")
    for method in ("ridge", "fedavg", "fedcvu"):
        for new in CLASSES:
            with tempfile.TemporaryDirectory() as scratch:
                first, fewer = Path(scratch, "first"), Path(scratch, "fewer.csv")
                rows = [(str(c.path), c.camera, c.label, c.subject) for c in read_clips(data)[1] if c.label != new]
                write_table(fewer, ("path", "camera", "label", "subject"), rows)
                found = [scores(first, method, fewer, new)[0]]
                for name, start in (("next", [f"--trainer.init_from={first}"]), ("anew", [])):
                    found += scores(Path(scratch, name), method, data, new, "--trainer.rounds=5", *start)
            print(f"| {method} | {new} |", " | ".join(f"{value:.1f}" for value in found), "|", flush=True)
