import gc
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import registry

from tests.processes import stop_all

torch.set_num_threads(1)
registry.entry_points = cache(registry.entry_points)  # or every trainer would search all installed packages


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="Random kills in each test of tests/cli/test_kills.py.")
    parser.addoption("--cuda", action="store_true", help="Run tests/cuda on the GPU. Without it, no test sees one.")


def pytest_configure(config):
    if not config.getoption("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if "real" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that PyTorch has imported


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test has its own working folder and cache, and no seed left by another."""
    if request.path.parent.name != "report":  # drawing takes longer than most tests' training
        monkeypatch.setattr("fedcv.cli.commands.write_report", lambda folder: folder)
    if request.path.name not in ("test_page.py", "test_docs.py"):  # only these look at the curves
        for figure in ("convergence", "against_bytes"):
            monkeypatch.setattr(f"fedcv.report.figures.{figure}", lambda rows, score: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDCV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    stop_all()


@pytest.fixture
def real():
    """Finds a file or folder of real data."""

    def find(name):
        path = Path(os.environ.get("FEDCV_DATA", ""), name)
        if not path.is_absolute() or not path.exists():
            pytest.skip(f"needs real data: set FEDCV_DATA to the absolute path of a folder that holds {name}")
        return path

    return find


@pytest.fixture
def nixmas(real):
    return real("nixmas")


@pytest.fixture
def manifest(tmp_path):
    """Synthetic features: 3 cameras x 4 subjects x 3 labels x 2 takes."""
    rng, folder = np.random.default_rng(0), tmp_path / "clips"
    folder.mkdir()
    centres, rows = rng.normal(size=(3, 6)), ["path,camera,label,subject"]
    for camera, subject, label, take in np.ndindex(3, 4, 3, 2):
        name = f"{camera}{subject}{label}{take}.npy"
        np.save(folder / name, centres[label] + 0.3 * rng.normal(size=(rng.integers(3, 9), 6)))
        rows.append(f"{name},{camera + 1},{('run', 'sit', 'wave')[label]},p{subject + 1}")
    (folder / "clips.csv").write_text("\n".join(rows) + "\n")
    return folder / "clips.csv"
