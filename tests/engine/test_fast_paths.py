"""Whatever the federation, and whatever goes wrong in it, a fast path ends where the plain one does."""

from itertools import count

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from fedcv.engine.stacked import cohort, kernels, tape
from fedcv.testing.toy import ToyData
from tests.helpers import assert_same_weights

pytestmark = pytest.mark.slow


class Perceptron(LightningModule):
    def __init__(self, batch_size=8, drop_last=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, 3))
        self.samples, self.cut = (torch.randn(120, 6), torch.arange(120) % 3), (batch_size, drop_last)

    def training_step(self, batch, _):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def train_dataloader(self):
        return DataLoader(TensorDataset(*self.samples), self.cut[0], shuffle=True, drop_last=self.cut[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def fit(model, data=None, **options):
    trainer = fedcv.Trainer(**{"rounds": 3, "wire": "fp32", "accelerator": "cpu", **options}, enable_progress_bar=False)
    return model, trainer.fit(model, data), trainer.history


@settings(max_examples=12, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    partitioner=st.builds(fedcv.Dirichlet, st.integers(6, 12), st.sampled_from([0.3, 3.0]))
    | st.builds(fedcv.IID, st.integers(2, 12)),
    participation=st.sampled_from([0.5, 0.75, 1.0]),
    work=st.sampled_from([{"local_epochs": 2}, {"local_epochs": 1}, {"local_steps": 3}]),
    lr_schedule=st.sampled_from(["constant", "cosine"]),
    accumulate_grad_batches=st.sampled_from([1, 1, 2]),
    batches=st.tuples(st.integers(3, 9), st.booleans()),
    size=st.sampled_from([12, 4]),
    seed=st.integers(0, 99),
)
def test_stacks_and_replays_give_the_plain_result(work, batches, size, **options):
    plain, fast = (fit(Perceptron(*batches), stack_clients=n, **work, **options) for n in (1, size))
    assert not fast[1]["unstacked"]  # or the plain step would hide a fault
    assert_same_weights(fast[0], plain[0], 1e-5)
    assert fast[1]["bytes_by_kind"] == plain[1]["bytes_by_kind"]
    assert fast[2][-1]["train/loss"] == pytest.approx(plain[2][-1]["train/loss"], abs=1e-5)


def test_rows_that_are_gathered_from_a_short_stack_are_not_replayed_on_a_longer_one():
    """The third batches of 24 and of 16 samples are full, and those of the clients between them are not."""

    class OneFewer(fedcv.Callback):
        def on_sample(self, server):
            server.sampled = [0, 1, 2, 4] if server.round == 2 else server.sampled

    data, options = ToyData((24, 24, 20, 20, 16)), {"local_epochs": 2, "callbacks": [OneFewer()]}
    plain, fast = (fit(Perceptron(), data, stack_clients=n, **options) for n in (1, 8))
    assert not fast[1]["unstacked"]
    assert_same_weights(fast[0], plain[0], 1e-5)


class OwnGenerators(ToyData):
    def sites(self):
        loaders = [DataLoader(own, 8, shuffle=True, generator=torch.Generator().manual_seed(1)) for own in self._train]
        return [fedcv.Site(f"client {i}", loader, len(loader.dataset)) for i, loader in enumerate(loaders)]


@pytest.mark.parametrize("data", [ToyData, OwnGenerators])
@pytest.mark.parametrize(
    ("owner", "name", "works"),
    [(tape, "_value", 0), (tape, "record", 0), (kernels, "linear", 3), (cohort, "summed_replies", 0)],
)
def test_a_fast_step_that_crashes_is_taken_plainly_and_that_is_said_once(owner, name, works, data, monkeypatch, capsys):
    original, calls = getattr(owner, name), count()
    monkeypatch.setattr(owner, name, lambda *given: original(*given) if next(calls) < works else [][0])
    plain, fast = (fit(Perceptron(), data((24,) * 3), rounds=2, stack_clients=n) for n in (1, 8))
    assert_same_weights(fast[0], plain[0])
    assert "IndexError" in fast[1]["unstacked"]["train"]
    assert capsys.readouterr().err.count("one client at a time, because a stacked step failed") == 1


def test_a_modules_own_mistake_is_not_blamed_on_stacking(capsys):
    model = Perceptron()
    model.net[0] = nn.Linear(7, 5)
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        fit(model, ToyData((8, 8)), stack_clients=2)
    assert "one client at a time" not in capsys.readouterr().err
