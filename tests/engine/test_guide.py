"""The commands of docs/extending.md. Its callbacks are tested in test_extension_points.py and test_queries.py."""

import re
import sys
from pathlib import Path

import pytest

from tests.cli.test_command import run, summary
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

MY_PROJECT = """
import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def test_step(self, batch):
        self.log("top1", (self.layer(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Images(L.LightningDataModule):
    def train_dataloader(self):
        labels = torch.arange(90) % 3
        return DataLoader(TensorDataset(torch.eye(3)[labels], labels), 16)

    test_dataloader = train_dataloader
"""


@pytest.fixture
def commands(monkeypatch):
    """Writes out each block that starts with a file's name."""
    for block in blocks("docs/extending.md", "(?:python|yaml)"):
        Path(re.match(r"# (\w+\.\w+)", block)[1]).write_text(block, encoding="utf-8")
    yield [command.removeprefix("fedcv") for command in blocks("docs/extending.md", "sh")]
    for name in ("my_project", "least_squares"):
        sys.modules.pop(name, None)


def test_a_users_own_module_is_federated(commands):
    Path("my_project.py").write_text(MY_PROJECT)
    assert run(commands[0]) == 0
    assert summary("runs/1")["clients"] == 20 and list(summary("runs/1")["metrics"].values()) == [1]


def test_the_solver_learns_the_demos_actions(commands):
    small = "--data.subjects 3 --data.test_subjects s3 --data.cameras 2 --data.unseen_cameras 2 --data.num_clients 2"
    assert run(f"{commands[1]} {small}") == 0
    assert summary("runs/1")["metrics"]["seen/top1"] > 0.4  # chance is 0.125
