"""One NIXMAS fold of ridge regression and of FedAvg, with cached latents, on one thread.

    python benchmarks/ridge.py DATA/nixmas

Both are scored once, at their end, and keep one checkpoint. The imports and the encoding are left out.
"""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

from fedcv.cli import main


def fit(method: str, *options: str) -> tuple[float, dict]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        arguments = ["--config=nixmas", f"--config=method/{method}", f"--data.path={sys.argv[1]}", "--report=false"]
        rarely = ["--trainer.evaluate_every=999", "--trainer.checkpoint_every=999"]
        started = time.perf_counter()
        if main(["fit", *arguments, *rarely, f"--trainer.run_dir={folder}", *options]):
            sys.exit(1)
        return time.perf_counter() - started, json.loads(Path(folder, "summary.json").read_text())


if __name__ == "__main__":
    torch.set_num_threads(1)
    fit("fedavg", "--trainer.rounds=1")  # fills the cache
    for method in ("ridge", "fedavg"):
        seconds, summary = fit(method)
        top1, megabytes = summary["metrics"]["unseen/top1"], summary["bytes_per_client"] / 1e6
        print(f"{method}: {seconds:.1f} s, unseen top-1 {top1:.1%}, {megabytes:.1f} MB per client")
