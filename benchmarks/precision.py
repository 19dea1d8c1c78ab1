"""Scores in BF16 beside the spread of a CPU's seeds in FP32, and the paper's model with 20 clients.

python benchmarks/precision.py DATA
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import fitting
import torch

CASES = {
    "NIXMAS, FedAvg": ("--config nixmas", "nixmas", "unseen/top1"),
    "BDGP, the default recipe": ("--config bdgp", "multiview/BDGP.mat", "acc"),
    "BDGP, h2_fast": ("--config bdgp --config method/h2_fast", "multiview/BDGP.mat", "acc"),
}
PAPER = "--config nixmas --config model/motion --config model/paper --config method/fedcvu --trainer.rounds 3"


def fit(options: str, data: Path, device: str, precision: str, seed: int = 0) -> dict[str, Any]:
    words = f"{options} --trainer.accelerator {device} --trainer.precision {precision} --seed_everything {seed}"
    return fitting.fit(words, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder that holds nixmas/ and multiview/.")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"], help="Where BF16 runs.")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: PyTorch finds no CUDA device.", file=sys.stderr)
        return
    print(f"| Run | CPU in FP32, least and most | {options.device} in BF16, mean | Within |\n|---|---|---|---|")
    for name, (words, path, score) in CASES.items():
        exact, mixed = (
            [100 * fit(words, options.data / path, *way, seed)["metrics"][score] for seed in range(options.seeds)]
            for way in (("cpu", "32-true"), (options.device, "bf16-mixed"))
        )
        low, mean, high = min(exact), statistics.mean(mixed), max(exact)
        print(
            f"| {name} | {low:.1f} to {high:.1f} | {mean:.1f} | {'yes' if low <= mean <= high else 'no'} |", flush=True
        )
    if options.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        summary = fit(PAPER, options.data / "nixmas", "cuda", "bf16-mixed")
        stack, peak = summary["stack_clients"], torch.cuda.max_memory_allocated() / 1e9
        print(f"The paper's model trained on {torch.cuda.get_device_name()} in stacks of {stack}, in {peak:.1f} GB.")


if __name__ == "__main__":
    main()
