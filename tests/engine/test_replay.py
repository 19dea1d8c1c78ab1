"""The short cuts of a stack change no result: replayed passes, uneven clients, turned matrices and joint replies."""

import sys

import pytest
import torch
from torch.nn import functional as F

import fedcv
from fedcv.engine.stacked.cohort import Cohort
from fedcv.testing.toy import ToyData
from tests.engine.every_algorithm import train, write_data
from tests.engine.test_stacking import Net, replace_buffer
from tests.helpers import assert_same_weights

UNEVEN = (40, 33, 32, 24, 16, 16)


def fit(model, sizes=(24,) * 4, data=None, **options):
    options = {"rounds": 3, "wire": "fp32", "accelerator": "cpu", "stack_clients": 8, **options}
    summary = fedcv.Trainer(enable_progress_bar=False, **options).fit(model, data or ToyData(sizes, batch_size=8))
    return model, summary


@pytest.fixture
def cohorts(monkeypatch):
    """The size of each stack that has trained."""
    sizes, original = [], Cohort.train
    monkeypatch.setattr(Cohort, "train", lambda self: (original(self), sizes.append(len(self.jobs)))[0])
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("change", [lambda net, x: F.dropout(x, 0.3) + torch.rand(6), replace_buffer])
def test_a_replay_gives_the_bits_that_the_code_gives_without_running_it(change, precision):
    models, steps = [], []
    for replay in (True, False):
        calls = []
        sys.setprofile(lambda frame, event, _, c=calls: event == "call" and c.append(frame.f_code.co_name))
        try:
            models.append(fit(Net(change, torch.optim.AdamW), precision=precision, replay=replay)[0])
        finally:
            sys.setprofile(None)
        steps.append(calls.count("training_step"))
    assert_same_weights(*models)
    assert steps == [2 + 2, 9 + 2]  # two are trials


@pytest.mark.slow
@pytest.mark.parametrize("case", ["all", "MOON", "action"])
def test_callbacks_give_the_same_bits_with_and_without_replay(case):
    write_data()
    assert_same_weights(*(train(case, stack_clients=8, local_epochs=3, replay=replay)[0] for replay in (True, False)))


class Anneals(fedcv.Callback):
    scale = 1.0

    def on_round_end(self, server):
        self.scale = server.round + 1.0

    def loss_terms(self, client, batch):
        return {"more": self.scale * client.outputs["loss"]}


class ByProgress(fedcv.Callback):
    def loss_terms(self, client, batch):
        return {"more": (client.round + client.steps) / 10 * client.outputs["loss"]}


class ByIndex(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) / (1 + batch_idx)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(24,) * 4, UNEVEN])
@pytest.mark.parametrize(
    ("make", "callbacks"),
    [
        (Net, [Anneals]),
        (Net, [ByProgress]),
        (ByIndex, []),
        (lambda: Net(lambda net, x: x / (1 + net.current_epoch)), []),
        (lambda: Net(lambda net, x: x / (1 + net.global_step)), []),
        (lambda: Net(lambda net, x: x + net.head.weight.sum(0)), []),
    ],
)
def test_a_step_that_would_notice_a_short_cut_still_gets_its_own_values(make, callbacks, sizes):
    single, stacked = (
        fit(make(), sizes, stack_clients=n, local_epochs=2, callbacks=[kind() for kind in callbacks]) for n in (1, 8)
    )
    assert_same_weights(stacked[0], single[0], 1e-5)
    assert not stacked[1]["unstacked"]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["constant", "cosine"])
@pytest.mark.parametrize("options", [{"momentum": 0.9, "weight_decay": 0.1}, {"optimizer": torch.optim.AdamW}])
def test_clients_with_different_numbers_of_batches_share_a_stack(options, schedule, cohorts):
    def noisy():
        return Net(lambda net, x: F.dropout(replace_buffer(net, x), 0.2), **options)

    models = [fit(noisy(), UNEVEN, stack_clients=n, local_epochs=2, lr_schedule=schedule)[0] for n in (1, 8)]
    assert_same_weights(*models, 1e-4)
    assert cohorts == [6] * 3


def test_one_faulty_row_of_a_joint_reply_is_left_out_alone():
    class Spoilt(ToyData):
        def sites(self):
            sites = super().sites()
            sites[1].train.dataset.tensors[0].fill_(torch.nan)
            return sites

    (single, expected), (stacked, found) = (fit(Net(), data=Spoilt((16,) * 4), stack_clients=n) for n in (1, 8))
    assert_same_weights(stacked, single, 1e-5)
    assert found["bytes_by_kind"] == expected["bytes_by_kind"] and stacked.head.weight.isfinite().all()


@pytest.mark.slow
def test_a_stack_is_halved_until_it_fits(monkeypatch, cohorts, capsys):
    expected, counted = fit(Net(lambda net, x: F.dropout(x)), (16,) * 8, stack_clients=2)[0], Cohort.train

    def small_device(self):
        outcomes = counted(self)
        if len(outcomes) > 2:
            raise torch.OutOfMemoryError
        return outcomes

    cohorts.clear()
    monkeypatch.setattr(Cohort, "train", small_device)
    model, summary = fit(Net(lambda net, x: F.dropout(x)), (16,) * 8)
    assert_same_weights(model, expected)
    assert cohorts == [8, 4, *[2] * 12] and summary["stack_clients"] == 2
    assert "too small for a stack of 4" in capsys.readouterr().err
