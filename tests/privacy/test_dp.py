"""The accounting, the noise, the sensitivity of all that is sent, and the budget."""

import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import kstest, norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import callbacks
import fedcv
from callbacks import (
    SLA,
    CCAClustering,
    ClientDP,
    FedAdam,
    FedDyn,
    FedNova,
    FedProx,
    Ridge,
    SampleDP,
    Scaffold,
    SecureSum,
    VSNorm,
)
from fedclust import CCAClient, MultiViewDataModule
from fedcv import Callback, FedCVError, Phase
from fedcv.privacy import epsilon_of, noise_for
from fedcv.report import write_report
from fedcv.storage.checkpoint import find_checkpoint, read_server_state
from fedcv.testing import _known_entropy, check_callback
from fedcv.testing.toy import ToyData, ToyModel
from fedcv.video import ActionClient, ClipDataModule
from tests.cli.test_command import run, summary
from tests.engine.every_algorithm import write_data
from tests.helpers import Quadratic, Quadratics, Tapped, fit

AGAINST = "a server that follows the secure sum's protocol, even with one site's help, and anyone who has the model"


class Model(ToyModel):
    """Without BatchNorm, but with dropout, and a buffer that remembers the samples."""

    def __init__(self):
        super().__init__()
        self.stem[1] = self.blocks[5].norm = nn.Identity()
        self.blocks = self.blocks[:2]
        self.register_buffer("seen", torch.zeros(6))

    def embed(self, batch):
        self.seen += batch[0].sum(0) * self.training
        return super().embed([batch[0] + self.seen.tanh(), batch[1]])


@pytest.fixture
def seeded_noise(monkeypatch):
    monkeypatch.setattr("fedcv.engine.client.loop.os", SimpleNamespace(urandom=random.Random(0).randbytes))


@pytest.mark.slow
def test_the_reference_values_of_epsilon():
    assert epsilon_of(1.5, 1e-5, 0.04, 2250, "rdp") == pytest.approx(7.329, abs=1e-3)
    assert epsilon_of(1.5, 1e-5, 0.04, 2250) == pytest.approx(6.77, abs=1e-2)
    assert epsilon_of(4.530877, 1e-6, accountant="rdp") == pytest.approx(1.0, abs=1e-3)
    assert noise_for(6.77, 1e-5, 0.04, 2250) == pytest.approx(1.5, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("epsilon", "steps"), [(0.3, 1), (1, 1), (8, 1), (8, 25)])
def test_gaussian_noise_meets_the_closed_form_of_delta(epsilon, steps):
    mu = steps**0.5 / noise_for(epsilon, 1e-5, 1.0, steps)
    delta = norm.cdf(mu / 2 - epsilon / mu) - torch.e**epsilon * norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.8e-5 < delta <= 1e-5


class Hooked(Quadratic):
    def on_before_optimizer_step(self, optimizer):
        """It could bend a gradient that has only a share of the noise."""


def noise_of(*stack, model=None, **options):
    """Six clients at their optimum, where the update is all noise. A step's rate is 0.1."""
    data = Quadratics(torch.zeros(6, 20_000), sizes=[2, 2, 2, 4, 4, 4])
    options = {"rounds": 1, "local_steps": 1, "wire": "fp32", **options}
    return fit(model or Quadratic((0.0,) * 20_000), data, callbacks=list(stack), **options).model.w.detach()


def test_the_noise_has_the_size_that_is_accounted_for_and_clients_share_it_only_where_that_is_sound(seeded_noise):
    z, own, shared = noise_for(2, 1e-5), 6**0.5, (6 / 3) ** 0.5
    cases = [
        (noise_of(ClientDP(2, clip=0.5)), 0.5 * z * own / 6),
        (noise_of(ClientDP(2, clip=0.5), SecureSum()), 0.5 * z * shared / 6),
        (noise_of(ClientDP(2, clip=0.5), SecureSum(), FedDyn()), 2 * 0.5 * z * own / 6),  # its first step is doubled
        (noise_of(SampleDP(2, clip=3), SecureSum(), model=Hooked((0.0,) * 20_000)), 0.1 * 3 * z * own / 18),
        (noise_of(SampleDP(2, clip=3)), 0.1 * 3 * z * own / 18),
        (noise_of(SampleDP(2, clip=3), SecureSum()), 0.1 * 3 * z * shared / 18),
        (noise_of(SampleDP(2, clip=3), SecureSum(), FedProx()), 0.1 * 3 * z * own / 18),
        (noise_of(SampleDP(2, sample_rate=0.5)), 0.1 * noise_for(2, 1e-5, 0.5) * own / 9),
    ]
    for found, deviation in cases:
        assert float(found.std()) == pytest.approx(deviation, rel=0.04)
        assert kstest(found / deviation, "norm").statistic < 0.025


def test_two_runs_with_one_seed_have_different_noise():
    for make in (SampleDP, ClientDP):
        assert abs(torch.corrcoef(torch.stack([noise_of(make(), seed=0) for _ in range(2)]))[0, 1]) < 0.05


# Neighbouring data sets


class Replayed(Tapped):
    """Its noise is known. With ``script``, the clients get another run's messages."""

    def __init__(self, script=None, **options):
        super().__init__(wire="fp32", seed=0, **options)
        self.script = script and iter(script.sent)

    def _connect(self, local):
        local.worker.loop.entropy = _known_entropy
        return super()._connect(local)

    def deliver(self, call, messages):
        return super().deliver(call, ((i, next(self.script).message if self.script else sent) for i, sent in messages))


def neighbours(model, data, change, stack, **options):
    """What client 0 sends with its own data, and with changed data. Sizes are public, and scores stay at real sites."""
    first, other = Replayed(callbacks=stack(), **options), data()
    first.fit(model(), data())
    sites = other.sites
    other.sites = lambda: [change(sites()[0]), *sites()[1:]]
    (second := Replayed(first, callbacks=stack(), **options)).fit(model(), other)
    pairs = zip(first.sent, second.sent, strict=True)
    return [(a, b) for a, b in pairs if a.site == 0 and a.exchange not in ("join", "test")]


def distance(one, other, scales=(1, 1)):
    assert {kind: held.keys() for kind, held in one.items()} == {kind: held.keys() for kind, held in other.items()}
    parts = [(scales[0] * t - scales[1] * other[kind][n]).double().norm() for kind in one for n, t in one[kind].items()]
    return float(torch.stack(parts).norm())


def with_sample(value):
    def change(site):
        inputs, labels = site.train.dataset.tensors
        rows = TensorDataset(torch.cat([torch.full((1, 6), value), inputs]), torch.cat([labels[:1], labels]))
        return replace(site, train=DataLoader(rows, 8, shuffle=True), samples=len(rows))

    return change


@pytest.mark.slow
@pytest.mark.parametrize("value", [1e4, torch.nan])
def test_one_sample_moves_a_step_of_dp_sgd_by_at_most_the_clip(value):
    stack, options = lambda: [SampleDP(clip=0.05, sample_rate=1.0)], {"rounds": 2, "local_steps": 1}
    pairs = neighbours(Model, ToyData, with_sample(value), stack, **options)
    moves = [distance(a.reply, b.reply, (4 / 0.1, 5 / 0.1)) for a, b in pairs if a.exchange == "train"]
    assert moves == pytest.approx([0.05 * (value == value)] * 2, abs=1e-4)
    assert not any(distance(a.reply, b.reply) for a, b in pairs if a.exchange != "train")


@pytest.mark.slow
@pytest.mark.parametrize("value", [1.0, -1e4])
def test_a_client_moves_its_update_by_at_most_the_clip(value):
    def without_signal(site):  # its update is not finite, and so counts as zero
        return with_sample(torch.nan)(site)

    def data():
        sites = (found := ToyData()).sites()
        found.sites = lambda: [with_sample(value)(sites[0]), *sites[1:]]
        return found

    pairs = neighbours(Model, data, without_signal, lambda: [ClientDP(clip=0.01), FedProx()], rounds=2)
    assert [distance(a.reply, b.reply) for a, b in pairs] == pytest.approx([0, 0.01] * 2, abs=1e-5)


def one_more_clip(site):
    batches = list(DataLoader(site.train.dataset, 8, collate_fn=site.train.collate_fn))
    return replace(site, train=[(1e4 * batches[0][0][:1].flip(2), batches[0][1][:1]), *batches])


def one_more_row(site):
    batch = next(iter(site.train))
    odd = batch._replace(views={v: -1e4 * x[:1] for v, x in batch.views.items()}, present=batch.present[:1])
    return replace(site, train=[odd, *site.train])


SOLVERS = {
    Ridge: (
        lambda: ActionClient(backbone="fixed", random_features=64),
        lambda: ClipDataModule("clips", unseen_cameras=[2], feature_frames=4),
        one_more_clip,
    ),
    CCAClustering: (CCAClient, lambda: MultiViewDataModule("views.npz", num_clients=4), one_more_row),
}


@pytest.mark.slow
@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_solvers_sums_move_by_at_most_the_bound_and_its_shares_add_up_to_the_budget(solver, unit):
    write_data()
    pairs = neighbours(
        *SOLVERS[solver],
        lambda: [solver(**{"private_steps": 3} if solver is Ridge else {}), unit()],
        phases=[Phase(rounds=2, train=False)],
    )
    releases = [(a, b) for a, b in pairs if a.exchange != "privacy/budget"]
    bounds, moves = {query.kind: query.bound for query in solver.queries}, {}
    for a, b in releases:
        (kind,), share = a.reply, float(a.message["budget"]["share"])
        moves.setdefault(kind, []).append(distance(a.reply, b.reply) / bounds[kind])
        if unit is ClientDP:  # without the noise, a client's whole answer is within the bound
            turn = SimpleNamespace(round=a.round, exchange=a.exchange, id=0)
            client = SimpleNamespace(secret_bytes=partial(_known_entropy, turn))
            zeros = {name: torch.zeros(t.shape, dtype=torch.float64) for name, t in a.reply[kind].items()}
            noise = unit().noised(client, zeros, bounds[kind] * noise_for(8, 1e-5) / share**0.5)
            assert 0 < distance(a.reply, {kind: noise}) / bounds[kind] <= 1 + 1e-3
    # The odd sample is far too long, so it takes all that the bound allows, in every kind of query.
    largest = {kind: max(found) for kind, found in moves.items()}
    assert len(largest) == (3 if solver is Ridge else 4)
    if unit is SampleDP:
        assert largest == pytest.approx(dict.fromkeys(largest, 1), abs=2e-3)
    else:
        assert all(0 < move < 0.5 for move in largest.values())
    assert sum(float(a.message["budget"]["share"]) for a, _ in releases) == pytest.approx(1)


# What is refused


class Weighs(Callback):
    def on_round_start(self, server):
        server.weigh(2, 0)


class Peeks(FedProx):
    def on_gradients(self, client):
        client.model.w.grad += client.batch[1].sum()


class Smuggles(Callback):
    def on_train_end(self, client):
        client.send("mine", {"x": torch.zeros(())})


@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
@pytest.mark.parametrize("name", ["CVAlign", "Calibrate", "LabelsFirst", "Discriminant", "MixedViews", "Quantize"])
def test_a_callback_that_sends_something_uncovered_is_refused_by_name(name, unit):
    with pytest.raises(FedCVError, match=f"{unit.__name__} cannot be combined with {name}"):
        fedcv.Trainer(callbacks=[getattr(callbacks, name)(), unit()])


def test_other_ways_past_the_noise_are_closed():
    with pytest.raises(FedCVError, match="Peeks can read samples in on_gradients"):
        fedcv.Trainer(callbacks=[Peeks(), SampleDP()])
    for other in (VSNorm(), Scaffold(), SLA()):
        with pytest.raises(FedCVError, match="sends something that the noise does not cover"):
            fedcv.Trainer(callbacks=[other, ClientDP()])
    for other, kind in ((Smuggles(), "mine"), (FedNova(), "steps")):
        with pytest.raises(FedCVError, match=f"does not cover {kind} in the exchange train"):
            fit(Quadratic(), Quadratics([1, 2]), callbacks=[other, ClientDP()])
    for unit in (SampleDP, ClientDP):
        with pytest.raises(FedCVError, match="Weighs weighs clients"):
            fit(Quadratic(), Quadratics([1, 2]), callbacks=[Weighs(), unit()])
        with pytest.raises(FedCVError, match=r"stem\.1.*LayerNorm"):
            fit(callbacks=[unit()])


@pytest.mark.slow
@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
def test_exact_scores_choose_the_model_only_if_they_are_public(unit):
    with pytest.raises(FedCVError, match="monitor would choose the model by scores that have no noise"):
        fedcv.Trainer(callbacks=[unit()], monitor="val/top1")
    assert fedcv.Trainer(callbacks=[unit(public_scores=True)], monitor="val/top1").plan.private


# Whole runs


@pytest.mark.slow
@pytest.mark.parametrize(
    "stack",
    [
        lambda: [SampleDP(clip=2), VSNorm(), Scaffold()],
        lambda: [ClientDP(clip=0.3), SecureSum()],
    ],
)
def test_a_network_learns(stack, seeded_noise, monkeypatch):
    monkeypatch.setattr("callbacks.dp.noise_for", lambda *_: 0.3)  # the accountant takes seconds for so little
    trainer = fit(Model(), ToyData((16,) * 4), rounds=5, callbacks=stack(), evaluate_every=5)
    assert trainer.summary["metrics"]["unseen/top1"] > 0.7 and "train/loss" not in trainer.history[0]
    assert not trainer.model.seen.any()


@pytest.mark.slow
@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
def test_it_passes_check_callback(unit):
    check_callback(unit(), FedAdam(), model=Model(), datamodule=ToyData((2, 3)), rounds=2, evaluate_every=2)


@pytest.mark.slow
def test_private_clients_stack():
    trainer = fedcv.Trainer(rounds=1, callbacks=[ClientDP(clip=1e-3)], stack_clients=4, accelerator="cpu")
    assert not trainer.fit(model := Quadratic(), Quadratics([100] * 4))["unstacked"] and 0 < abs(model.w) < 0.01


def spent(folder="run"):
    return [ledger["spent"] for ledger in json.loads(Path(folder, "ledger.json").read_text())["ledgers"].values()]


class Killed(Exception):
    pass


@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
def test_a_repeated_round_is_paid_for_again_and_the_budget_ends_the_learning(unit):
    class Dies(Callback):
        now = True

        def on_round_end(self, server):
            if server.round == 2 and Dies.now:
                Dies.now = False
                raise Killed

    def start(rounds=4):
        return fit(Quadratic(), Quadratics([1, 2]), "last", rounds=rounds, callbacks=[unit(), Dies()], run_dir="run")

    with pytest.raises(Killed):
        start()
    assert spent() == [0.5, 0.5]
    trainer = start()
    assert spent() == [1, 1] and [sent.round for sent in trainer.trained()] == [2, 2, 3, 3]
    assert "1 of the rounds learnt nothing" in trainer.summary["remarks"]["budget"]
    if unit is SampleDP:
        with pytest.raises(FedCVError, match="under other terms"):
            start(rounds=6)


@pytest.mark.parametrize("unit", [SampleDP, ClientDP])
def test_a_client_uses_no_data_beyond_its_budget_whatever_the_server_asks(unit):
    greedy = unit()
    greedy.on_eligibility = lambda server: None

    class Twice(Replayed):
        def deliver(self, call, messages):
            messages = list(messages)
            list(super().deliver(call, messages))
            return super().deliver(call, messages)

    replies = []
    for target in (5, -5):
        (trainer := Twice(rounds=1, callbacks=[greedy])).fit(Quadratic(), Quadratics([target]))
        replies.append([sent.reply for sent in trainer.trained()])
    assert distance(replies[0][0], replies[1][0]) > 0.1 and distance(replies[0][1], replies[1][1]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["sample", "client"])
@pytest.mark.parametrize(
    "words",
    [
        "--config clips --data.path clips --data.feature_frames 4 --data.unseen_cameras [2] --config method/ridge",
        "--config multiview --data.path views.npz --data.num_clients 4",
    ],
)
def test_the_summary_states_the_guarantee_and_the_folder_holds_nothing_exact(words, unit, seeded_noise, monkeypatch):
    """Four clients cannot rise above any useful noise, so for that unit there is almost none."""
    monkeypatch.setattr("fedcv.privacy.mechanism.noise_for", lambda *_: 1e-3 if unit == "client" else 0.15)
    write_data()
    private = f"--config method/secure_sum --config method/dp_{unit} --trainer.callbacks.epsilon 40"
    assert run(f"fit {words} {private}") == 0
    found = summary("runs/1")
    assert found["privacy"] == {"epsilon": 40, "delta": 1e-5, "unit": unit, "against": AGAINST}
    assert found["remarks"]["privacy"] == f"ε 40 at δ 1e-05 for one {unit}, against {AGAINST}"
    assert spent("runs/1") == pytest.approx([1] * found["clients"])
    assert found["metrics"].get("acc", found["metrics"].get("seen/top1")) > 0.6
    files = {path.name for path in Path("runs/1").rglob("[!.]*") if path.is_file()}
    assert files == {
        "config.yaml",
        "ledger.json",
        "metrics.csv",
        "summary.json",
        "model.safetensors",
        "server.safetensors",
    }
    assert "training data" not in read_server_state(find_checkpoint(Path("runs/1")))["identity"]
    if unit == "sample" and "views" in words:
        assert "ε 40 at δ 1e-05 for one sample, against a server" in write_report("runs/1").read_text()
        assert run("predict runs/1 views.npz -o answers.csv") == 0


@pytest.mark.slow
def test_private_clusters_of_a_table_do_not_depend_on_its_units(seeded_noise):
    draws, labels = np.random.default_rng(0), np.arange(450) % 3
    Path("tables").mkdir()
    pd.DataFrame({"label": labels}).to_csv("tables/labels.csv", index_label="id")
    for name, units in (("a", [1e-3, 1, 1e4]), ("b", [1e6, 0.1, 10])):
        table = pd.DataFrame((100 + 6 * np.eye(3)[labels] + draws.normal(size=(450, 3))) * units, columns=list("xyz"))
        table.loc[draws.random(450) < 0.1, "x"] = np.nan
        table.assign(ward=draws.choice(["east", "west"], 450)).to_csv(f"tables/{name}.csv", index_label="id")
    private = "--config method/secure_sum --config method/dp_sample --trainer.callbacks.public_scores true"
    assert run(f"fit --config multiview --data.path tables --data.num_clients 4 {private}") == 0
    assert summary("runs/1")["metrics"]["acc"] > 0.9 and Path("runs/1/assignments.csv").exists()
    assert "empty cells" not in str(summary("runs/1")["remarks"])
