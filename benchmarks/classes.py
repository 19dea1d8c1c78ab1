"""CPU seconds of ridge regression as the classes grow, on one thread and 3,000 synthetic clips.

python benchmarks/classes.py
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fedcv
from callbacks import Ridge
from fedcv.video import ActionClient, ClipDataModule

CLIPS, CAMERAS, SUBJECTS = 3000, 4, 5


def measure(folder: Path, classes: int) -> tuple[float, float]:
    """The seconds of the rounds, and the accuracy on new people."""
    draws, rows = np.random.default_rng(0), ["path,camera,label,subject"]
    centres = draws.normal(size=(classes, 4, 24))
    for number in range(CLIPS):
        np.save(folder / f"{classes}-{number}.npy", centres[number % classes] + 1.5 * draws.normal(size=(4, 24)))
        rows.append(f"{classes}-{number}.npy,{draws.integers(CAMERAS)},{number % classes},{number * SUBJECTS // CLIPS}")
    (folder / "clips.csv").write_text("\n".join(rows))
    data = ClipDataModule(folder / "clips.csv", test_subjects=str(SUBJECTS - 1), feature_frames=4)
    phases, clock = [fedcv.Phase(rounds=5, train=False)], Clock()
    trainer = fedcv.Trainer(phases=phases, callbacks=[clock, Ridge()], evaluate_every=5, enable_progress_bar=False)
    scores = trainer.fit(ActionClient(backbone="fixed"), data)["metrics"]
    return time.process_time() - clock.started, scores["seen/top1"]


class Clock(fedcv.Callback):
    def on_round_start(self, server: fedcv.Server) -> None:
        if server.round == 1:
            self.started = time.process_time()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        os.environ["FEDCV_CACHE"] = name
        for count in (10, 100):
            seconds, top1 = measure(Path(name), count)
            print(f"{count} classes: {seconds:.1f} s, top-1 {top1:.1%}")
