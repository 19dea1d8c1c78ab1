"""The share of a round that is not forward, backward or the optimiser's step, for FedCVU at the paper's size.

python benchmarks/overhead.py DATA/nixmas [options of fedcv fit]

It runs two rounds of five local epochs. The first has SLA's signatures, and the second its gated blocks.
"""

import sys
import tempfile
import time
from collections import Counter
from typing import Any

import torch
from lightning.fabric import Fabric

from fedcv.cli import main
from fedcv.engine.client.step import Step
from fedcv.engine.server.round import Rounds
from fedcv.run.federation import Federation

seconds: Counter[tuple[int, str]] = Counter()
rounds: list[float] = []


def timed(owner: type, method: str, part: str) -> None:
    original = getattr(owner, method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if part == "round":
            rounds.append(time.perf_counter())
        started, result = time.perf_counter(), original(*args, **kwargs)
        seconds[len(rounds), part] += time.perf_counter() - started
        return result

    setattr(owner, method, wrapper)


if __name__ == "__main__":
    timed(Rounds, "run", "round")
    timed(Step, "loss", "work")
    timed(Fabric, "backward", "work")
    timed(torch.optim.AdamW, "step", "work")
    timed(Federation, "score", "score")
    with tempfile.TemporaryDirectory() as folder:
        configs = [
            "--config",
            "nixmas",
            "--config",
            "model/paper",
            "--config",
            "method/fedcvu",
            "--trainer.rounds",
            "2",
        ]
        options = ["--trainer.accelerator", "cpu", "--trainer.run_dir", folder, "--data.path", *sys.argv[1:]]
        if status := main(["fit", *configs, *options]):
            sys.exit(status)
    print("| Round | Seconds | Forward, backward and step | All else | Scoring, apart |\n|---|---|---|---|---|")
    for number in range(1, len(rounds) + 1):
        total, work, score = (seconds[number, part] for part in ("round", "work", "score"))
        print(f"| {number} | {total:.1f} | {work:.1f} | {1 - work / total:.1%} | {score:.1f} |")
