"""How often a ridge model calls NIXMAS's test clips unknown, when three classes are left out of its training.

    python benchmarks/unknown.py DATA/nixmas [--draws N] [options of fedcv fit]

It tries all 165 choices of three classes, or N of them, since the result depends much on the choice.
The rival is the largest probability. The test clips are those of the main fold, on seen and unseen cameras.
"""

import argparse
import csv
import random
import tempfile
from contextlib import redirect_stdout
from itertools import combinations
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import fedcv
from fedcv.cli import main
from fedcv.video.io.layouts import read_clips


def measure(data: Path, draws: int | None, options: list[str], folder: Path) -> None:
    clips, rows = read_clips(data)[1], []
    tested = [clip for clip in clips if clip.subject in ("rk", "tola")]
    print("| Left out | Theirs called unknown | Others called unknown | AUROC | Of the largest probability |")
    choices = list(combinations(sorted({clip.label for clip in clips}), 3))
    for draw, absent in enumerate(random.Random(0).sample(choices, draws) if draws else choices):
        with (manifest := folder / "clips.csv").open("w", newline="") as file:
            kept = [(c.path, c.camera, c.label, c.subject) for c in clips if c.label not in absent]
            csv.writer(file).writerows([("path", "camera", "label", "subject"), *kept])
        fit = ["fit", "--config=nixmas", "--config=method/ridge", f"--data.path={manifest}", "--report=false"]
        with redirect_stdout(None):
            assert main([*fit, *options, f"--trainer.run_dir={folder / str(draw)}"]) == 0
        model = fedcv.load_model(folder / str(draw))
        logits = model.apply_to(model.read(tested, None, False), model.answer)
        lead, new = (logits[:, -1] - logits[:, :-1].amax(1)).numpy(), np.isin([c.label for c in tested], absent)
        rival = -logits[:, :-1].double().softmax(1).amax(1).numpy()
        rows.append([(lead[new] > 0).mean(), (lead[~new] > 0).mean(), *(roc_auc_score(new, s) for s in (lead, rival))])
        print(f"| {', '.join(absent)} |", " | ".join(f"{value:.3f}" for value in rows[-1]), "|", flush=True)
    for title, summary in (("Mean", np.mean), ("Least", np.min), ("Most", np.max)):
        print(f"| {title} |", " | ".join(f"{value:.3f}" for value in summary(rows, 0)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--draws", type=int)
    given, passed = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(given.data, given.draws, passed, Path(scratch))
