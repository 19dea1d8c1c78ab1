"""Asynchronous training, and the simulated clock."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fedcv
from callbacks import SLA, ClientDP, Ditto, FedAvgM, FedBuff, FedPer, Median, Quantize, SampleDP, Scaffold, SecureSum
from fedcv import Clock, FedCVError, SitePolicy
from fedcv.data.policy import Refusal
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyData, ToyModel
from tests.helpers import Quadratic, Quadratics, Tapped, assert_same_weights, fit, shallow


def instant(*speeds):
    return Clock(speed=list(speeds), bandwidth=1e9, latency=0)


def column(run, name):
    return [row[name] for row in run.history]


def test_a_round_takes_as_long_as_its_slowest_client():
    """Four bytes each way take 2 s at 16 bits a second. With the loss, 2 × 8 more bytes go up."""
    clock, data = Clock(speed=[6, 1], bandwidth=[16e-6, 1e9], latency=0.5), Quadratics([1, 2], sizes=[6, 3])
    run = fit(Quadratic(), data, clock=clock, local_epochs=2, wire="fp32")
    sent = run.trained(1)[0]
    size = sum(t.nbytes for message in (sent.message, sent.reply) for kind in message.values() for t in kind.values())
    first = 2 * 6 / 6 + 2 * 0.5 + size / 2
    assert first > 2 * 3 / 1 + 1 and column(run, "simulated_seconds") == pytest.approx([first, 2 * first])
    assert run.summary["simulated_seconds"] == pytest.approx(2 * first)


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 6), ({"local_steps": 1}, 2), ({"local_steps": 6}, 12), ({"callbacks": [Ditto()]}, 12)],
)
def test_the_clock_counts_the_work_that_is_done(options, seconds):
    run = fit(Quadratic(), Quadratics([1], sizes=[6], batch_size=2), rounds=1, clock=instant(1), **options)
    assert run.summary["simulated_seconds"] == seconds


def test_scoring_takes_no_time_and_the_clock_changes_no_weight():
    def run(**options):
        return fit(shallow(ToyModel()), ToyData((4, 8)), callbacks=[FedPer()], **options)

    often, seldom, untimed = run(clock=Clock(spread=1)), run(clock=Clock(spread=1), evaluate_every=2), run()
    assert column(often, "simulated_seconds") == column(seldom, "simulated_seconds")
    assert "simulated_seconds" not in untimed.summary
    assert_same_weights(often.model, untimed.model)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(0, 1000))
def test_the_seed_draws_the_stragglers(quarter, seed):
    clock, clients = Clock(slow_share=0.25), list(range(4 * quarter))
    paces = clock.paces(clients, seed)
    assert sorted(paces.values()) == [(10, 1.25e6)] * quarter + [(100, 12.5e6)] * 3 * quarter
    assert paces == clock.paces(clients, seed) and any(paces != clock.paces(clients, seed + n) for n in range(1, 20))


def test_fedbuff_by_hand():
    """Each change is half the way to a target. The fast clients finish at 1, 2 and 3 s, and the slow one at 1.5 s."""
    data, options = Quadratics([4, 8, 12], sizes=[1, 1, 3]), {"clock": instant(1, 1, 2), "wire": "fp32"}
    run = fit(Quadratic(lr=0.5), data, callbacks=[FedBuff(2)], rounds=3, **options)
    first = (2 + 4) / 2
    second = first + (1 * (4 - first) / 2 + 3 * 6 / 2**0.5) / 4
    third = second + ((8 - first) / 2 / 2**0.5 + (4 - second) / 2) / 2
    assert run.model.w.item() == pytest.approx(third)
    assert column(run, "simulated_seconds") == [1, 2, 3] and column(run, "staleness") == [0, 0.5, 0.5]


def test_with_a_full_buffer_it_is_fedavg():
    runs = [
        fit(shallow(ToyModel()), callbacks=[*first, FedPer(), FedAvgM()], participation=0.8, rounds=3)
        for first in ([], [FedBuff(4)])
    ]
    assert_same_weights(runs[0].model, runs[1].model)
    assert runs[0].summary["metrics"] == runs[1].summary["metrics"]


def test_a_stale_reply_cannot_turn_a_variance_negative():
    class Normed(Quadratic):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1, momentum=0.9, affine=False)

        def training_step(self, batch, batch_idx):
            self.norm(batch[1])
            return super().training_step(batch, batch_idx)

    run = fit(Normed(), Quadratics([1, 2], sizes=[2, 2]), callbacks=[FedBuff(1)], clock=instant(2, 1.5))
    assert run.model.norm.running_var.item() == pytest.approx(0.1)  # and not 1 − 0.9 − 0.9


def test_a_clients_state_counts_only_once_its_reply_is_accepted():
    class Turns(fedcv.Callback):
        def on_train_end(self, client):
            client.state["turns"]["count"] = client.state["turns"].get("count", torch.tensor(0)) + 1
            client.update["w"] *= float("nan") if client.id == 1 else 1

    run = fit(Quadratic(), Quadratics([1, 2, 3]), callbacks=[FedBuff(2), Turns()], clock=instant(1, 1, 0.1))
    assert [int(run.state(i).get("turns", {}).get("count", 0)) for i in range(3)] == [2, 0, 0]
    assert "any update of client 1, client 2 counted" in run.summary["remarks"]["unheard"]


@pytest.mark.slow
def test_it_resumes_exactly_while_clients_are_under_way():
    options = {"clock": Clock(spread=1), "evaluate_every": 4, "participation": 1}
    check_callback(FedBuff(2), FedPer(), model=shallow(ToyModel()), datamodule=ToyData((4, 6, 8)), **options)


def test_a_resume_keeps_its_clock():
    options = {"callbacks": [FedBuff(1)], "run_dir": "run", "clock": instant(1, 0.4)}
    fit(Quadratic(), Quadratics([1, 2]), **options)
    run = fit(Quadratic(), Quadratics([1, 2]), "last", rounds=4, **options)
    assert column(run, "simulated_seconds") == [1, 2, 2.5, 3]
    with pytest.raises(FedCVError, match=r"trainer\.clock was"):
        fit(Quadratic(), Quadratics([1, 2]), "last", rounds=5, **options | {"clock": Clock()})


@pytest.mark.parametrize("protection", [{"site_policy": SitePolicy()}, {"callbacks": [FedBuff(2), SecureSum()]}])
def test_a_secure_sum_hides_each_buffer(protection):
    data = Quadratics([4, 8, 12], sizes=[5, 5, 15])
    options = {"callbacks": [FedBuff(2)], "clock": instant(5, 5, 10), "wire": "fp32", "rounds": 3}
    plain, hidden = (fit(Quadratic(lr=0.5), data, **options | more) for more in ({}, protection))
    assert hidden.model.w.item() == pytest.approx(plain.model.w.item(), abs=1e-5)
    assert column(hidden, "train/loss") == pytest.approx(column(plain, "train/loss"))
    assert {name for sent in hidden.sent for name in sent.reply.get("update", ())} == {"masked"}


def test_a_site_keeps_no_update_from_too_few_samples():
    data = Quadratics([4, 8], sizes=[5, 5], batch_size=2)
    with pytest.raises(Refusal, match="only 2 of its samples"):
        fit(Quadratic(), data, callbacks=[FedBuff()], local_steps=1, site_policy=SitePolicy())


@pytest.mark.parametrize("other", [ClientDP, SampleDP, Quantize, Scaffold, Median])
def test_what_needs_whole_rounds_is_refused(other):
    with pytest.raises(FedCVError, match=r"FedBuff cannot be combined with .+: .+"):
        Tapped(callbacks=[FedBuff(), other()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"callbacks": [FedBuff(6)]}, "a buffer of 6 cannot fill"),
        (lambda: {"callbacks": [FedBuff(), SLA(budget=0.6)]}, "FedBuff"),
        (lambda: {"callbacks": [FedBuff()], "phases": [fedcv.Phase(in_turn=True)]}, "clients take turns"),
        (lambda: {"clock": Clock(speed=[1, 2])}, "2 values for 5 clients"),
        (lambda: {"clock": Clock(bandwidth=0)}, "bandwidth must be above 0"),
        (lambda: {"clock": Clock(slow_share=25)}, "slow_share must be from 0 to 1"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(FedCVError, match=message):
        fit(**options())
