"""Train methods on NIXMAS's main fold with three seeds, and print the table in docs/results.md.

Each run is one ``fedcv fit`` on one thread. Finished runs are kept, and interrupted ones resume.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

SEEDS = (0, 1, 2)
METHODS = {
    "Pooled": "--config method/centralized",
    "FedAvg": "--config method/fedavg",
    "FedCVU": "--config method/fedcvu",
    "FedCVU with staleness": "--config method/fedcvu --trainer.callbacks.staleness 1",
    "FedDyn": "--config method/feddyn",
    "FedProx": "--config method/fedprox",
    "SCAFFOLD": "--config method/scaffold",
    "MOON": "--config method/moon",
    "FedBN": "--config method/fedbn",
    "FedAdam": "--config method/fedopt",
    "FedYogi": "--config method/fedyogi",
    "FedAdagrad": "--config method/fedadagrad",
    "FedAvgM": "--config method/fedavgm",
    "FedAvg, 8 bits": "--config method/quantize",
    "FedAvg, 4 bits": "--config method/quantize --trainer.callbacks.bits 4",
    "CV-Align alone": "--config method/cv_align",
    "SLA alone": "--config method/sla",
}


def train(method: str, seed: int, data: Path, runs: Path) -> dict:
    folder = runs / f"{'-'.join(method.lower().replace(',', '').split())}-{seed}"
    if not (folder / "summary.json").exists():
        options = f"--config nixmas {METHODS[method]} --seed_everything {seed} --ckpt_path last".split()
        command = [sys.executable, "-m", "fedcv", "fit", *options, f"--data.path={data}", f"--trainer.run_dir={folder}"]
        done = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
    print(f"Finished {folder}", file=sys.stderr)
    return json.loads((folder / "summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with NIXMAS's clips.csv")
    parser.add_argument("--runs", type=Path, default=Path("runs/nixmas"), help="where the run folders go")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    arguments = parser.parse_args()
    cases = list(product(METHODS, SEEDS))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = dict(zip(cases, pool.map(lambda c: train(*c, arguments.data, arguments.runs), cases), strict=True))

    def traffic(method: str) -> float:
        return statistics.mean(results[method, seed]["bytes_per_client"] for seed in SEEDS)

    print("| Method | Options | Unseen top-1 | Unseen top-5 | Seen top-1 | MB a client | Of FedAvg's |")
    print("|---" * 7 + "|")
    for method, options in METHODS.items():
        cells = [method, f"`{options}`"]
        for score in ("unseen/top1", "unseen/top5", "seen/top1"):
            values = [100 * results[method, seed]["metrics"][score] for seed in SEEDS]
            cells.append(f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}")
        cells += [f"{traffic(method) / 1e6:.1f}", f"{traffic(method) / traffic('FedAvg'):.2f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
