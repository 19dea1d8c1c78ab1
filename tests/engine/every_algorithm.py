"""Small synthetic federations that between them use every callback. Run as a script, it trains them on two nodes."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fedcv
from callbacks import SLA, Calibrate, CCAClustering, CVAlign, FedAdam, Quantize, Ridge, Scaffold, VSNorm
from fedclust import CCAClient, MultiViewDataModule
from fedcv.storage.tensors import save_tree
from fedcv.testing.toy import ToyData
from fedcv.video import ActionClient, ClipDataModule, ReIDClient, ReIDDataModule
from tests.callbacks.test_together import KINDS, PERSONAL, for_names, make
from tests.clust.test_federation import fast_recipe, h2_recipe
from tests.engine.extensions import PHASES, every_extension


def write_data():
    rng, lines = np.random.default_rng(0), ["path,camera,label,subject"]
    Path("clips").mkdir()
    for camera, label, subject in np.ndindex(3, 8, 3):
        np.save(f"clips/{camera}{label}{subject}.npy", np.eye(8)[label] + camera + 0.3 * rng.normal(size=(4, 8)))
        lines.append(f"{camera}{label}{subject}.npy,{camera},{label},s{subject}")
    Path("clips/clips.csv").write_text("\n".join(lines))
    labels = np.arange(120) % 3
    np.savez("views.npz", y=labels, **{v: 3 * np.eye(3, 5)[labels] + 0.4 * rng.normal(size=(120, 5)) for v in "ab"})


def toy(*callbacks, **options):
    """The clients take one step or two, and those that take two have last batches of different sizes."""
    data = ToyData((8, 8, 6, 12, 12, 14, 20), batch_size=8)
    model = for_names([type(callback).__name__ for callback in callbacks])
    return model, data, {"callbacks": list(callbacks), "rounds": 3, "participation": 0.8, **options}


def frozen():
    model, data, options = toy(FedAdam())
    model.stem.requires_grad_(False)
    return model, data, options


def video(reid):
    shape = {"width": 8, "depth": 5, "optimizer": "sgd", "lr": 0.05}
    options = {"path": "clips", "num_clients": 4, "unseen_cameras": 2, "feature_frames": 4, "calibration": "test"}
    if reid:
        model, data = ReIDClient(**shape), ReIDDataModule(test_subjects="4-7", sampled_tokens=2, **options)
    else:
        model, data = ActionClient(**shape), ClipDataModule(test_subjects="s2", batch_size=5, **options)
    return model, data, {"callbacks": [Calibrate(), VSNorm(), CVAlign(), SLA(budget=0.9)], "rounds": 2}


def ridge(reid):
    options = {"path": "clips", "num_clients": 4, "feature_frames": 4, "calibration": "test"}
    if reid:
        model, data = ReIDClient(backbone="fixed"), ReIDDataModule(test_subjects="4-7", unseen_cameras=2, **options)
    else:
        model = ActionClient(backbone="fixed", random_features=64)
        data = ClipDataModule(test_subjects="s2", unlabelled_cameras=1, **options)
    return model, data, {"callbacks": [Calibrate(), Ridge()], "phases": [fedcv.Phase(rounds=3, train=False)]}


def clustering(recipe):
    model, callbacks, phases = recipe(2)
    return model, MultiViewDataModule("views.npz", num_clients=6), {"callbacks": callbacks, "phases": phases}


CASES = {
    "FedAvg": toy,
    **{name: lambda name=name: toy(make(name)) for name in KINDS},
    "all": lambda: toy(VSNorm(frozen=True), CVAlign(), SLA(staleness=1), Scaffold(), FedAdam(), Quantize()),
    "personal": lambda: toy(*map(make, PERSONAL)),
    "schedule": partial(toy, local_steps=3, accumulate_grad_batches=2, gradient_clip_val=0.5, lr_schedule="cosine"),
    "extensions": lambda: toy(*every_extension(), phases=PHASES, rounds=4),
    "frozen": frozen,
    "action": partial(video, False),
    "reid": partial(video, True),
    "ridge": partial(ridge, False),
    "discriminant": partial(ridge, True),
    "h2_fast": partial(clustering, fast_recipe),
    "cca": lambda: (
        CCAClient(random_features=0),
        MultiViewDataModule("views.npz", num_clients=4),
        {"callbacks": [CCAClustering(1, 0)], "phases": [fedcv.Phase(rounds=3, train=False)]},
    ),
    "h2": partial(clustering, h2_recipe),
}


def train(case, ckpt_path=None, **more):
    model, data, options = CASES[case]()
    options = {"wire": "fp32", "evaluate_every": 100, "enable_progress_bar": False, **options, **more}
    summary = fedcv.Trainer(**{"accelerator": "cpu", "seed": 0, **options}).fit(model, data, ckpt_path)
    return model, summary


def train_equal_clients(**more):
    """Each process's share makes one stack."""
    model, _, options = frozen()
    trainer = fedcv.Trainer(accelerator="cpu", seed=0, wire="fp32", enable_progress_bar=False, **options, **more)
    return model, trainer.fit(model, ToyData((16,) * 8, batch_size=8))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in CASES:
        model, summary = train(case, num_nodes=2, stack_clients=1, run_dir=f"two/{case}", keep_checkpoints=9)
        ended = {"metrics": summary["metrics"], "weights": model.state_dict()}
        save_tree(Path(f"{case}-{os.environ['RANK']}"), ended)
    train("all", "one/checkpoints/round-00001", num_nodes=2, stack_clients=1, run_dir="resumed")
    train("all", num_nodes=2, stack_clients=8, run_dir="stacked")
    train_equal_clients(num_nodes=2, stack_clients=8, run_dir="summed")
