"""Clients trained as stacked tensors end where they would have ended one at a time."""

import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics import MeanMetric

import fedcv
from fedcv.data.loaders import TensorBatches, fast_loader
from fedcv.testing.toy import ToyData
from tests.cli.test_command import run, summary
from tests.engine.every_algorithm import CASES, train, write_data
from tests.helpers import assert_same_weights

TOLERANCE = 1e-5
# Rounding can move a quantised value by a whole level, and Adam scales a gradient that is only rounding up to its rate.
LOOSER = {"Quantize": 1e-3, "all": 1e-3, "h2": 1e-3}
FALLS_BACK = {"h2"}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_stacked_equals_sequential_with_dropout_and_unequal_clients(case):
    write_data()
    (model, result), (stacked, found) = (train(case, stack_clients=size) for size in (1, 8))
    assert bool(found["unstacked"]) == (case in FALLS_BACK), found["unstacked"]
    assert_same_weights(stacked, model, LOOSER.get(case, TOLERANCE))
    assert found["bytes_by_kind"] == result["bytes_by_kind"]


def test_the_size_of_a_stack_does_not_matter_and_a_stacked_run_resumes_exactly():
    small, large = (train("Scaffold", stack_clients=n, run_dir=f"{n}", keep_checkpoints=3)[0] for n in (2, 8))
    assert_same_weights(small, large, TOLERANCE)
    assert_same_weights(train("Scaffold", "8/checkpoints/round-00001", stack_clients=8)[0], large)


class Net(LightningModule):
    """``change`` does something to the features in each step."""

    def __init__(self, change=lambda net, x: x, optimizer=torch.optim.SGD, **options):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.second.weight = self.first.weight
        self.attention = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.3, batch_first=True)
        self.register_buffer("seen", torch.zeros(6))
        self.mean, self.count, self.notes, self.held = MeanMetric(), 0, [], [self.head.bias]
        self.change, self.make_optimizer = change, lambda parameters: optimizer(parameters, lr=0.05, **options)

    def training_step(self, batch, batch_idx):
        features = self.change(self, self.second(self.first(batch[0]).tanh()))
        self.log("size", features.square().mean())
        return F.cross_entropy(self.head(features), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def replace_buffer(net, x):
    net.seen = 0.5 * net.seen + x.detach().mean(0)
    return x


def count(net, x):
    net.count += 1
    return x / net.count


def compare(net, tolerance=TOLERANCE, **options):
    """Train both ways, check that they agree, and return why stacking was given up."""
    models, rows = [copy.deepcopy(net), copy.deepcopy(net)], []
    for model, size in zip(models, (1, 4), strict=True):
        trainer = fedcv.Trainer(rounds=2, wire="fp32", accelerator="cpu", stack_clients=size, **options)
        reasons = trainer.fit(model, ToyData((12, 12, 10, 12)))["unstacked"]
        rows.append({name: value for name, value in trainer.history[-1].items() if name != "seconds"})
    assert_same_weights(*models, tolerance)
    assert rows[1] == pytest.approx(rows[0], abs=10 * tolerance)
    return reasons.get("train")


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda net, x: x + torch.randn_like(x) + torch.rand(6),
        lambda net, x: x + 0.1 * x[torch.randperm(len(x))],
        lambda net, x: F.dropout(x * 2, 0.5, inplace=True),
        lambda net, x: net.attention(x.unflatten(1, (3, 2))).flatten(1),
        lambda net, x: x if x.isfinite().all() else 0 * x,
        replace_buffer,
    ],
)
def test_random_draws_agreeing_branches_and_buffers_are_stacked(change):
    assert compare(Net(change, momentum=0.9, weight_decay=0.1)) is None


def test_adamw_and_bf16_are_stacked():
    assert compare(Net(optimizer=torch.optim.AdamW), 1e-4) is None
    assert compare(Net(), 1e-2, precision="bf16-mixed") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (Net(lambda net, x: x * random.random()), "Python or NumPy"),
        (Net(lambda net, x: F.dropout(x) * np.random.rand()), "Python or NumPy"),
        (Net(count), "Net.count changes"),
        (Net(lambda net, x: net.notes.append(1) or x / len(net.notes)), "Net.notes changes"),
        (Net(lambda net, x: x * x.sum().item()), "float that differs"),
        (Net(lambda net, x: x + x[x > 0].mean()), "depends on a client's data"),
        (Net(lambda net, x: x + torch.zeros(6).add_(x[0].detach())), "all of them share"),
        (Net(lambda net, x: x + net.held[0].sum()), "reference of its own"),
        (Net(lambda net, x: net.mean.update(1.0) or x), "MeanMetric"),
        (Net(optimizer=torch.optim.Adafactor), "Adafactor"),
    ],
)
def test_a_module_that_cannot_be_stacked_falls_back_and_says_why(net, reason, capsys):
    assert reason in compare(net, 0)
    assert capsys.readouterr().err.count("one client at a time, because") == 1


class OnSelf(fedcv.Callback):
    def on_train_start(self, client):
        self.weight = client.id

    def loss_terms(self, client, batch):
        return {"more": self.weight * client.outputs["loss"]}


class ById(fedcv.Callback):
    def loss_terms(self, client, batch):
        return {"more": client.id * client.outputs["loss"]}


class Replaces(fedcv.Callback):
    def on_train_start(self, client):
        client.scratch["sum"] = {"loss": torch.zeros(())}

    def loss_terms(self, client, batch):
        client.scratch["sum"]["loss"] = client.scratch["sum"]["loss"] + client.outputs["loss"].detach()
        return {"more": client.scratch["sum"]["loss"] * client.outputs["loss"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callback", "reason"), [(OnSelf, "OnSelf.weight changes"), (ById, "client.id"), (Replaces, "replaces")]
)
def test_a_callback_that_cannot_be_stacked_falls_back(callback, reason):
    assert reason in compare(Net(), 0, callbacks=[callback()])


def test_a_modules_own_mistake_is_raised_as_it_would_be_without_stacking():
    with pytest.raises(RuntimeError, match="size of tensor"):
        fedcv.Trainer(stack_clients=4).fit(Net(lambda net, x: x + torch.ones(5)), ToyData((8, 8)))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "chosen"), [(8, 8), (256, 1)])
def test_the_default_is_chosen_from_the_model_and_recorded(manifest, width, chosen):
    options = f"--data.num_clients 8 --model.width {width} --model.depth 1 --trainer.rounds 1"
    assert run(f"fit --config clips --data.path clips --trainer.accelerator cpu {options}") == 0
    assert yaml.safe_load(Path("runs/1/config.yaml").read_text())["trainer"]["stack_clients"] == chosen
    assert summary("runs/1")["stack_clients"] == chosen and not summary("runs/1")["unstacked"]


@pytest.mark.parametrize("width", [2, 2**14])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "drop_last": True}])
def test_a_fast_loader_gives_the_same_batches_and_draws(width, options):
    data = TensorDataset(torch.randn(20, width), torch.arange(20))
    loader, passes = DataLoader(Subset(Subset(data, range(2, 20)), [9, 1, 4, 5, 17, 0, 3]), 3, **options), []
    assert isinstance(fast_loader(loader), TensorBatches)
    for each in (loader, fast_loader(loader)):
        torch.manual_seed(0)
        passes.append([len(each), *each, *each, torch.rand(())])
    torch.testing.assert_close(*passes, rtol=0, atol=0)
