"""DP-SGD's samples as a stack get the gradients that they get one at a time, and cannot reach each other."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import fedcv
from fedcv.engine.stacked import kernels
from fedcv.testing.toy import ToyData
from tests.engine.test_stacking import Net, count, replace_buffer
from tests.helpers import assert_same_weights

LIMIT = 2.0


class Clipped(fedcv.Callback):
    def step_gradients(self, client):
        return client.clipped_gradients(range(client.steps, 8 if client.id else client.steps + 1), LIMIT)


class Remembers(fedcv.Callback):
    def on_train_start(self, client):
        client.scratch["sum"] = torch.ones(())

    def loss_terms(self, client, batch):
        return {"more": client.scratch["sum"].add_(batch[0].sum()).clone() * client.outputs["loss"]}


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


class OwnRows(ToyData):
    def sites(self):
        return [fedcv.Site(f"c{i}", DataLoader(Rows(own), 8), len(own)) for i, own in enumerate(self._train)]


def fit(model, data, size, *callbacks, rounds=3):
    options = {"wire": "fp32", "accelerator": "cpu", "enable_progress_bar": False}
    fedcv.Trainer(rounds=rounds, stack_clients=size, callbacks=[Clipped(), *callbacks], **options).fit(model, data)
    return model


def test_a_step_is_the_sum_of_the_samples_clipped_gradients(capsys):
    data, expected = ToyData((8, 8)), Net()
    model, weights, norms = copy.deepcopy(expected), dict(expected.named_parameters()), []
    expected.log, steps = lambda *_: None, dict.fromkeys(weights, 0)
    for x, y in [data._train[0][0], *data._train[1]]:
        loss = expected.training_step((x[None], y[None]), 0)
        slopes = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        norms.append(float(torch.cat([slope.flatten() for slope in slopes]).norm()))
        steps = {
            name: steps[name] + slope * min(1, LIMIT / norms[-1]) for name, slope in zip(steps, slopes, strict=True)
        }
    assert min(norms) < LIMIT < max(norms)
    for name, weight in fit(model, data, 3, rounds=1).named_parameters():
        torch.testing.assert_close(weight, weights[name] - 0.05 * steps[name] / 2)
    assert "at a time" not in capsys.readouterr().err


def write_a_weight(net, x):
    with torch.no_grad():
        net.head.bias.index_fill_(0, x.argmax().clamp(max=2), 1.0)
    return x


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "data", "callbacks", "stacks"),
    [
        (lambda net, x: x, OwnRows, [], True),
        (lambda net, x: replace_buffer(net, x + net.seen), ToyData, [], True),
        (lambda net, x: x, ToyData, [Remembers()], True),
        (lambda net, x: x / (x[0, 0] > 0), ToyData, [], True),
        (count, ToyData, [], False),
        (write_a_weight, ToyData, [], False),
        (lambda net, x: x * float(x.detach().sum()), ToyData, [], False),
    ],
)
def test_no_sample_sees_what_another_has_left_or_spoilt(change, data, callbacks, stacks, capsys):
    assert_same_weights(*(fit(Net(change), data((8, 8)), size, *callbacks) for size in (1, 8)), 1e-5)
    assert capsys.readouterr().err.count("one sample at a time") == (not stacks)


def test_each_sample_draws_a_mask_of_its_own():
    class Masked(Net):
        def training_step(self, batch, _):
            return F.dropout(self.wide).sum() / 100

    (model := Masked()).wide = torch.nn.Parameter(torch.zeros(200))
    kept = fit(model, ToyData((8, 8)), 8, rounds=1).wide / (-0.05 * 0.02 / 2)
    assert {3, 4, 5, 6} <= set(kept.round().tolist())  # of nine samples; eight with one mask would give 0, 1, 8 or 9


def test_a_wrong_stack_of_samples_is_taken_plainly(monkeypatch, capsys):
    linear = kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *given: [1.02 * linear(*given)[0]])
    assert_same_weights(*(fit(Net(), ToyData((8, 8)), size, rounds=1) for size in (1, 8)))
    assert capsys.readouterr().err.count("one sample at a time, because a stacked step differs") == 1
