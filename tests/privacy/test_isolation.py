"""Under DP-SGD a sample's pass leaves nothing behind, wherever the module's code may put it."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import fedcv
from callbacks import ClientDP, SampleDP
from fedcv import FedCVError
from tests import helpers
from tests.helpers import fit

SAMPLES = [1e3, 1.0, 1.0, 1.0]


@pytest.fixture(autouse=True)
def without_noise(monkeypatch):
    monkeypatch.setattr("callbacks.dp.noise_for", lambda *_: 0.0)


class Values(fedcv.FederatedDataModule):
    def __init__(self, *clients, test=None, rows=lambda values: TensorDataset(torch.tensor(values))):
        super().__init__()
        self.clients, self.test, self.rows = clients, test and DataLoader(rows(test)), rows

    def sites(self):
        loaders = [DataLoader(self.rows(values), 4) for values in self.clients]
        return [fedcv.Site(f"c{i}", one, len(one.dataset), test=self.test) for i, one in enumerate(loaders)]


class Slots:
    __slots__ = ("unset", "value")


class Remembers(LightningModule):
    """Each sample pulls w up by 1, unless ``trace(module, batch)`` finds what an earlier pass has left."""

    shared = 0.0

    def __init__(self, trace=lambda *_: 0):
        super().__init__()
        self.w, self.frozen = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("buffer", torch.zeros(()))
        self.trace, self.number, self.items, self.keys = trace, 0.0, [], {0.0: None}
        self.tensor, self.array, self.slots = torch.zeros(()), np.zeros(1), Slots()
        self.slots.value, self.nested = 0.0, SimpleNamespace(inner=[{"deep": set()}])

    def training_step(self, batch, index):
        assert len(batch[0]) == 1
        return -self.w * (1 - 2 * bool(self.trace(self, float(batch[0]))))

    def configure_optimizers(self):
        return torch.optim.SGD([self.w], lr=1.0)


def swap(get, put):
    """A trace that reads a place, and then writes the sample there."""
    return lambda module, x: [bool(get(module)), put(module, x)][0]


def attribute(owner, name):
    return swap(lambda m: getattr(owner(m), name, 0), lambda m, x: setattr(owner(m), name, x))


def in_a_closure():
    last = 0

    def trace(module, x):
        nonlocal last
        found, last = last, x
        return found

    return trace


def in_a_new_global(module, x):
    global _LAST
    found, _LAST = "_LAST" in globals(), x
    return found


def in_a_default(module, x, seen=[]):  # noqa: B006
    seen.append(x)
    return len(seen) > 1


def in_another_file(module, x):
    found, helpers.last = hasattr(helpers, "last"), x
    return found


TRACES = {
    "weight": swap(lambda m: m.w > 100, lambda m, x: m.w.data.fill_(x)),
    "frozen weight": swap(lambda m: m.frozen, lambda m, x: m.frozen.data.fill_(x)),
    "requires_grad": swap(lambda m: m.frozen.requires_grad, lambda m, x: m.frozen.requires_grad_()),
    "buffer": swap(lambda m: m.buffer, lambda m, x: m.buffer.add_(x * (m.w + 1))),
    "tensor": swap(lambda m: m.tensor, lambda m, x: m.tensor.data.add_(x)),
    "array": swap(lambda m: m.array[0], lambda m, x: m.array.fill(x)),
    "list": swap(lambda m: m.items, lambda m, x: m.items.append(x)),
    "key": swap(lambda m: 0.0 not in m.keys, lambda m, x: (m.keys.clear(), m.keys.setdefault(x))),
    "nested": swap(lambda m: m.nested.inner[0]["deep"], lambda m, x: m.nested.inner[0]["deep"].add(x)),
    "mode": swap(lambda m: not m.training, lambda m, x: m.eval()),
    "gradient hook": lambda m, x: x > 1 and m.w.register_hook(torch.neg),
    "module hook": swap(lambda m: m._forward_hooks, lambda m, x: m.register_forward_hook(print)),
    "optimiser": swap(
        lambda m: m.optimizers().param_groups[0]["lr"] != 1, lambda m, x: m.optimizers().param_groups[0].update(lr=x)
    ),
    "attribute": attribute(lambda m: m, "number"),
    "new attribute": attribute(lambda m: m, "new"),
    "on a weight": attribute(lambda m: m.w, "note"),
    "on the trainer": attribute(lambda m: m.trainer, "_new"),
    "on the class": attribute(type, "shared"),
    "new on the class": attribute(type, "new"),
    "on a function": attribute(lambda m: swap, "new"),
    "slot": attribute(lambda m: m.slots, "value"),
    "empty slot": attribute(lambda m: m.slots, "unset"),
    "on the data module": attribute(lambda m: m.trainer.datamodule, "new"),
    "closure": in_a_closure(),
    "global": in_a_new_global,
    "default": in_a_default,
    "other file": in_another_file,
}


def train(model, data=None, **options):
    fit(model, data or Values(SAMPLES), **{"rounds": 2, "wire": "fp32", "callbacks": [SampleDP()], **options})
    return model.w.item()


@pytest.mark.parametrize("place", TRACES)
def test_no_sample_finds_a_trace_of_another(place):
    assert train(Remembers(TRACES[place])) == 2


def test_a_data_set_remembers_nothing_either():
    class Running(Dataset):
        def __init__(self, values):
            self.values, self.state = values, {"calls": 0}

        def __len__(self):
            return len(self.values)

        def __getitem__(self, row):
            self.state["calls"] += 1
            return [torch.tensor(float(self.state["calls"]))]

    assert train(Remembers(lambda m, x: x > 1), Values(SAMPLES, rows=Running)) == 2


@pytest.mark.parametrize("make", [torch.Generator, np.random.default_rng, np.random.RandomState, random.Random])
def test_a_modules_own_generator_gives_each_sample_new_draws(make):
    def draw(module, x):
        own = module.generator
        return (torch.rand((), generator=own) if make is torch.Generator else own.random()) < 0.5

    (model := Remembers(draw)).generator = torch.Generator() if make is torch.Generator else make(0)
    assert abs(train(model, Values([1.0] * 40), rounds=1, local_steps=1, callbacks=[SampleDP(sample_rate=1)])) < 0.9


def test_a_sample_that_fails_or_is_skipped_counts_as_zero_and_a_module_that_always_fails_is_told(caplog):
    assert train(Remembers(lambda m, x: x > 1 and {}["odd"])) == 1.5
    assert "counts as zero" in caplog.text

    class Skips(Remembers):
        def training_step(self, batch, index):
            return None if batch[0] > 1 else -self.w

    assert train(Skips()) == 1.5
    with pytest.raises(KeyError, match="always"):
        train(Remembers(lambda m, x: {}["always"]))


def test_what_cannot_be_put_back_is_refused():
    (model := Remembers()).head = nn.LazyLinear(1)
    with pytest.raises(FedCVError, match="cannot have lazy layers"):
        train(model)
    (model := Remembers()).counter = itertools.count()
    with pytest.raises(FedCVError, match=r"Remembers\.counter, an iterator"):
        train(model)
    (model := Remembers(lambda m, x: m.bank[:1].add_(x).item() < 0)).bank = torch.zeros(2**22 + 1)
    with pytest.raises(FedCVError, match=r"Remembers\.bank, a tensor too large"):
        train(model)


def test_a_hook_between_passes_may_read_and_log_but_leave_nothing():
    class Logs(Remembers):
        def on_train_epoch_end(self):
            self.log("seen", float(len(self.items)))
            self.items.clear()

    assert train(Logs(TRACES["list"])) == 2
    for change, name in [
        (lambda m: setattr(m, "number", sum(m.trainer.datamodule.clients[0])), r"changes \w+\.number"),
        (lambda m: m.w.data.add_(1), "changes .*_parameters"),
        (lambda m: m.frozen.requires_grad_(), "changes the requires_grad"),
        (lambda m: max(m.items), "has failed with ValueError"),
    ]:
        with pytest.raises(FedCVError, match=rf"cannot cover Hooked\.on_train_epoch_start.*{name}"):
            train(type("Hooked", (Remembers,), {"on_train_epoch_start": change})())


class Scores(Remembers):
    def training_step(self, batch, index):
        return -self.w * (1 - 2 * bool(self.trace(self, 1.0)))

    def test_step(self, batch, index):
        self.number = float(batch[0])


@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
def test_no_client_or_scoring_leaves_a_trace_for_the_next(unit):
    data = Values(SAMPLES, SAMPLES, test=[5.0])
    assert train(Scores(TRACES["attribute"]), data, callbacks=[unit()]) == 2


@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
def test_a_complex_weight_is_clipped_and_noised_in_both_parts(unit, monkeypatch):
    class Complex(Remembers):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(5000, dtype=torch.cfloat))

        def training_step(self, batch, index):
            return -(3 * self.w[0].real + 4 * self.w[0].imag)

    options = {"rounds": 1, "wire": "fp32"}
    assert fit(Complex(), Values([1.0]), callbacks=[unit()], **options).model.w[0].item() == pytest.approx(0.6 + 0.8j)
    monkeypatch.setattr("callbacks.dp.noise_for", lambda *_: 2.0)
    found = fit(Complex(), Values([1.0]), callbacks=[unit()], **options).model.w.detach()
    assert torch.view_as_real(found).std(0).tolist() == pytest.approx([2, 2], rel=0.06)
