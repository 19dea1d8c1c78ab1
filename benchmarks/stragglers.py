"""FedBuff against simulated time, when a quarter of NIXMAS's clients are ten times slower. Scores are the validation's.

python benchmarks/stragglers.py DATA/nixmas runs/stragglers
"""

import contextlib
import sys
from pathlib import Path

import pandas as pd

import fedcv
from fedcv import cli

SCORES = ["val/seen/top1", "val/unseen/top1"]
COMMON = "--config nixmas --config method/stragglers --data.val_subjects mustafa --seed_everything 100 --report=false"
METHODS = {
    "fedavg": "",
    "fedbuff": "--config method/fedbuff --trainer.rounds 60 --trainer.evaluate_every 2",  # as many updates
    "fastest": "--trainer.callbacks+ __main__.Fastest",
}


class Fastest(fedcv.Callback):
    """The simplest rival: FedAvg that knows who is slow, and never asks them."""

    def on_eligibility(self, server: fedcv.Server) -> None:
        server.exclude(client for client, speed in server.speeds.items() if speed < max(server.speeds.values()))


def main(data: Path, output: Path) -> None:
    runs = {}
    for name, options in METHODS.items():
        words = [*COMMON.split(), *options.split(), f"--data.path={data}", f"--trainer.run_dir={output / name}"]
        with contextlib.redirect_stdout(sys.stderr):
            if not (output / name / "summary.json").exists() and cli.main(["fit", *words, "--ckpt_path=last"]):
                sys.exit(1)
        runs[name] = pd.read_csv(output / name / "metrics.csv")
    target = runs["fedavg"][SCORES].iloc[-1] - 0.02
    for name, rows in runs.items():
        reached = rows.simulated_seconds[(rows[SCORES] >= target).all(axis=1)].min()
        seen, unseen, seconds = rows[[*SCORES, "simulated_seconds"]].iloc[-1]
        print(f"{name}: seen {seen:.1%}, unseen {unseen:.1%} at {seconds:.0f} s; within 2 points at {reached:.0f} s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
