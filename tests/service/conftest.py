import os

import pytest

from fedcv.cli import main
from tests.service.footage import write_clips


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with clips, a ridge model that crops to motion, and a network that does not."""
    folder = tmp_path_factory.mktemp("service")
    write_clips(folder / "clips", takes=4)  # so that enough are held out to set a threshold for unknown
    options = ["--config=clips", f"--data.path={folder}/clips", f"--data.cache_dir={folder}/cache", "--report=false"]
    options += ["--data.test_subjects=p2"]
    runs = {
        "ridge": "--config=method/ridge --model.random_features=256 --data.crop=motion --data.val_subjects=p4",
        "network": "--model.width=16 --model.depth=1 --trainer.rounds=8 --model.lr=0.01",
    }
    environment = dict(os.environ)
    for name, own in runs.items():
        assert main(["fit", *options, *own.split(), f"--trainer.run_dir={folder / name}"]) == 0
    os.environ.clear()
    os.environ.update(environment)
    return folder
