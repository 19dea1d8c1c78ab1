"""A round that trains ResNet-18, against the same steps in a plain PyTorch loop, by process CPU time on one thread.

    python benchmarks/backbone.py [STEPS]

Two cameras each take STEPS steps (8 by default) on 64 synthetic stills of 128 × 64, from the second stage on. The
weights are random, so nothing is downloaded. A round includes its checkpoint. Each is the median of three.
"""

import statistics
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import ResNetConfig

import fedcv
from fedcv.video import Pixels, ReIDClient, ReIDDataModule

CAMERAS, BATCH, INSTANCES, SIZE, REPEATS = 2, 64, 4, (128, 64), 3


def resnet18() -> ReIDClient:
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]).to_diff_dict()
    colours = [[-2.0] * 3, *(4 * np.eye(3)).tolist()]
    return ReIDClient(backbone="resnet-18", backbone_config=config | {"colours": colours}, train_from=2, lr=3e-4)


def write_stills(folder: Path, steps: int) -> Path:
    rng, rows = np.random.default_rng(0), ["path,camera,label"]
    for camera, person, take in np.ndindex(CAMERAS, steps * BATCH // INSTANCES, INSTANCES):
        name = f"{camera}-{person}-{take}.jpg"
        Image.fromarray(rng.integers(256, size=(*SIZE, 3), dtype=np.uint8)).save(folder / name)
        rows.append(f"{name},{camera},{person}")
    (manifest := folder / "stills.csv").write_text("\n".join(rows))
    return manifest


class Clock(fedcv.Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_round_start(self, server: fedcv.Server) -> None:
        self.starts.append(time.process_time())


def federated(data: ReIDDataModule, folder: Path) -> list[float]:
    """The last round ends with the export of the model."""
    clock = Clock()
    options = {"accelerator": "cpu", "precision": "32-true", "enable_progress_bar": False, "run_dir": folder}
    fedcv.Trainer(rounds=REPEATS, callbacks=[clock], **options).fit(resnet18(), data)
    return np.diff([*clock.starts, time.process_time()]).tolist()


def plain(data: ReIDDataModule) -> list[float]:
    model = resnet18()
    model.build_once(data.describe())
    optimizer, loaders, starts = model.configure_optimizers(), [site.train for site in data.sites()], []
    for _ in range(REPEATS):
        starts.append(time.process_time())
        for batch in chain(*loaders):
            optimizer.zero_grad()
            sum(model.loss_terms(batch, *model.embed(batch)).values()).backward()
            optimizer.step()
    return np.diff([*starts, time.process_time()]).tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_stills(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 8)
        options = {"test_subjects": [], "test_fraction": 0, "batch_size": BATCH, "instances": INSTANCES}
        data = ReIDDataModule(manifest, encoder=Pixels(1, SIZE), cache_dir=Path(folder, "cache"), **options)
        ours, theirs = statistics.median(federated(data, Path(folder, "run"))), statistics.median(plain(data))
    print(f"A round: {ours:.1f} s. The plain loop: {theirs:.1f} s. Their ratio: {ours / theirs:.2f}.")
