"""Accuracy against ε, for one sample under a secure sum: NIXMAS's five folds, and five seeds of BDGP.

python benchmarks/privacy.py DATA --figure docs/figures/privacy.svg
"""

import argparse
import statistics
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from fitting import fit
from matplotlib.figure import Figure

from callbacks.cca.private import PrivateClustering

EPSILONS = (1, 4, 8)
FOLDS = {"4,5": "rk,tola", "5,1": "jerome,apu", "1,2": "daniel,engin", "2,3": "rk,jerome", "3,4": "tola,engin"}
NIXMAS = [
    f"--config nixmas --data.unseen_cameras {cameras} --data.test_subjects {subjects} --config method/ridge"
    for cameras, subjects in FOLDS.items()
]
BDGP = [f"--config bdgp --seed_everything {seed}" for seed in range(5)]
TASKS = {
    "NIXMAS, unseen top-1": ("nixmas", "unseen/top1", NIXMAS),
    "BDGP, ACC": ("multiview/BDGP.mat", "acc", BDGP),
}
SUMMED, PRIVATE = "--config method/secure_sum", "--config method/dp_sample --trainer.callbacks.epsilon"


def random_start(self: PrivateClustering) -> tuple[float, ...]:
    """The simplest private clustering: five Lloyd's steps in the views."""
    for view, width in enumerate(self._widths):
        self._centres[view] = 0.01 * torch.randn(self._count, width) / width**0.5
    return (0.19,) * 5


LINES = {
    ("NIXMAS, unseen top-1", "ridge"): (SUMMED, None),
    ("NIXMAS, unseen top-1", "class means"): (f"--trainer.callbacks.private_steps 1 {SUMMED}", None),
    ("NIXMAS, unseen top-1", "ridge, no secure sum"): ("", None),
    ("BDGP, ACC", "the default recipe"): (SUMMED, None),
    ("BDGP, ACC", "k-means"): (SUMMED, random_start),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder that holds nixmas/ and multiview/.")
    parser.add_argument("--figure", type=Path)
    options = parser.parse_args()

    def scores(task: str, words: str) -> tuple[float, float]:
        path, score, repeats = TASKS[task]
        found = [100 * fit(f"{start} {words}", options.data / path)["metrics"][score] for start in repeats]
        return statistics.mean(found), statistics.stdev(found)

    def row(title: str, cells: list[tuple[float, float]]) -> None:
        print(f"| {title} | {' | '.join(f'{mean:.1f} ± {spread:.1f}' for mean, spread in cells)} |", flush=True)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = dict(zip(TASKS, figure.subplots(1, 2, sharey=True), strict=True))
    print(f"| Private | {' | '.join(f'ε {epsilon}' for epsilon in EPSILONS)} |\n|---|{'---|' * len(EPSILONS)}")
    for (task, method), (words, start) in LINES.items():
        with patch.object(PrivateClustering, "_initialise", start) if start else nullcontext():
            row(f"{task}: {method}", cells := [scores(task, f"{words} {PRIVATE} {epsilon}") for epsilon in EPSILONS])
        axes[task].errorbar(EPSILONS, *zip(*cells, strict=True), marker="o", capsize=3, label=method)
    print("\n| Task | Without noise |\n|---|---|")
    for task, plot in axes.items():
        row(task, cells := [scores(task, "")])
        plot.axhline(cells[0][0], color="grey", linestyle="--", label="without noise")
        plot.set(title=task, xscale="log", xlabel="ε, at δ 1e-5", ylabel="%", ylim=(0, 100))
        plot.set_xticks(EPSILONS, map(str, EPSILONS))
        plot.minorticks_off()
        plot.legend(loc="lower right", frameon=False)
    if options.figure:
        figure.savefig(options.figure, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
