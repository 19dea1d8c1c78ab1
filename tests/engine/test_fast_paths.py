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
    assert "IndexError" in fast[1]["unstacked"]["train"] and fast[1]["paths"] == {"train": "plain"}
    assert capsys.readouterr().err.count("one client at a time, because a stacked step failed") == 1


def skewed(linear):
    return lambda *given: [1.02 * linear(*given)[0]]


def with_the_first_clients_bias(linear):
    """It is right in a round's first step."""
    return lambda tensors, batched: linear([*tensors[:3], tensors[3] + (tensors[3][:1] - tensors[3]).detach()], batched)


def stale(record):
    def recording(function, arguments):
        found = record(function, arguments)
        return found._replace(replay=lambda _: found.replay(arguments))

    return recording


def not_finite(record):
    def recording(function, arguments):
        found = record(function, arguments)
        return found._replace(replay=lambda given: [tensor * torch.nan for tensor in found.replay(given)])

    return recording


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "path", "replay"),
    [
        (kernels, "linear", skewed, "stacked", True),
        (kernels, "linear", with_the_first_clients_bias, "stacked", False),
        (kernels, "linear", with_the_first_clients_bias, "replayed", True),
        (tape, "record", stale, "replayed", True),
        (tape, "record", not_finite, "replayed", True),
    ],
)
def test_a_fast_step_that_is_wrong_is_taken_plainly_and_that_is_said_once(
    owner, name, spoil, path, replay, monkeypatch, capsys
):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    plain, fast = (fit(Perceptron(), ToyData((24,) * 4), rounds=2, stack_clients=n, replay=replay) for n in (1, 8))
    assert_same_weights(fast[0], plain[0])
    assert f"a {path} step differs" in fast[1]["unstacked"]["train"] and fast[1]["paths"] == {"train": "plain"}
    assert capsys.readouterr().err.count("one client at a time") == 1


@pytest.mark.parametrize(
    ("options", "path"), [({}, "replayed"), ({"replay": False}, "stacked"), ({"stack_clients": 1}, "plain")]
)
def test_the_summary_says_which_path_ran(options, path):
    assert fit(Perceptron(), ToyData((24,) * 8), rounds=1, **options)[1]["paths"] == {"train": path}


def test_a_stack_sums_its_replies_as_the_server_would():
    class Weighs(fedcv.Callback):
        def on_round_start(self, server):
            server.weigh(3.0, 1)

        def on_server_update(self, server, update):
            for name, total in server.sum("update").items():
                update[name] += total / 8

    models = Perceptron(), Perceptron()
    for model, size in zip(models, (1, 2), strict=True):
        model.net[2] = nn.BatchNorm1d(5)
        fit(model, ToyData((16, 16, 24, 24)), rounds=2, stack_clients=size, callbacks=[Weighs()])
    assert_same_weights(*models, 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight: F.linear(x, weight, bias=weight[0]),
        lambda x, weight: F.conv1d(x.T, weight[..., None], weight[0]).T,
        lambda x, weight: F.group_norm(x.bfloat16(), 2, weight[0], weight[1]),
        lambda x, weight: F.l1_loss(x.bfloat16(), weight[0].expand_as(x).bfloat16(), reduction="none"),
        lambda x, weight: F.scaled_dot_product_attention(x[None], x[None], x[None], attn_mask=x @ x.T)[0],
    ],
)
def test_under_autocast_a_stacked_function_gives_the_plain_ones_type(layer, capsys):
    class Typed(Perceptron):
        def training_step(self, batch, _):
            found = layer(batch[0], self.net[0].weight.T @ self.net[0].weight)
            print(found.dtype)
            return super().training_step((found, batch[1]), 0)

    summary = fit(Typed(), ToyData((8, 8)), rounds=1, stack_clients=2, precision="bf16-mixed")[1]
    stacked, plain = capsys.readouterr().out.split()
    assert stacked == plain and not summary["unstacked"]


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(3, 3).tril() > 0}, None])
def test_no_fused_attention_runs_under_vmap(options):
    """There it would keep too little for its backward pass on a GPU. A CPU's has no rule, and warns."""

    class Attending(Perceptron):
        def training_step(self, batch, _):
            x = self.attention.out_proj(batch[0].view(-1, 3, 2))
            if options is None:
                x = self.attention(x, x, x, need_weights=False)[0]
            else:
                x = F.scaled_dot_product_attention(*[x[:, None]] * 3, **options)
            return super().training_step((x.flatten(1), batch[1]), 0)

    models = []
    for size in (1, 2):
        (model := Attending()).attention = nn.MultiheadAttention(2, 1, batch_first=True)
        models.append(fit(model, ToyData((24, 24)), rounds=1, stack_clients=size))
    assert_same_weights(models[0][0], models[1][0], 1e-5)
    assert models[1][1]["paths"] == {"train": "replayed"}


def test_a_modules_own_mistake_is_not_blamed_on_stacking(capsys):
    model = Perceptron()
    model.net[0] = nn.Linear(7, 5)
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        fit(model, ToyData((8, 8)), stack_clients=2)
    assert "one client at a time" not in capsys.readouterr().err
