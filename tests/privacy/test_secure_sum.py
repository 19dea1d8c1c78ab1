"""A secure sum gives the plain totals, and shows the server nothing else."""

from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
import torch

import callbacks
import fedcv
from callbacks import SLA, CVAlign, FedAdam, FedDyn, Scaffold, SecureSum, VSNorm
from fedcv import Callback, FedCVError, Phase
from fedcv.privacy import primitives
from fedcv.privacy.rings import Narrow, Vast, Wide
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyData, ToyModel
from tests.cli.test_command import run, summary
from tests.engine.every_algorithm import write_data
from tests.helpers import Quadratic, Quadratics, Tapped, assert_same_weights, fit, shallow

STAGES = ("secure_sum/keys", "secure_sum/shares", "train", "secure_sum/unmask")
TARGETS, SIZES = [[1.0, -2], [3, 0.5], [-4, 8], [2, 2], [0, -7], [9, 1]], [1, 2, 3, 4, 5, 6]


class Losing(Tapped):
    """``lost`` gives, by client, the stage from which it does not answer."""

    def __init__(self, lost, **options):
        super().__init__(rounds=1, wire="fp32", callbacks=[SecureSum()], **options)
        self.gone = {(site, stage) for site, first in lost.items() for stage in STAGES[STAGES.index(first) :]}

    def deliver(self, call, messages):
        return super().deliver(call, ((i, sent) for i, sent in messages if (i, call.exchange) not in self.gone))


def one_round(lost, targets=TARGETS):
    trainer = Losing(lost)
    trainer.summary = trainer.fit(model := Quadratic((0.0, 0.0)), Quadratics(targets, sizes=SIZES))
    return trainer, model.w.detach()


@pytest.mark.parametrize(
    ("ring", "size", "step"),
    [(Narrow(4.0), 0.5, 2**-28), (Wide(), 1e17, 2**-64), (Vast(), 1e17, 2**-64), (Vast(), 1e75, 1e59)],
)
def test_masks_cancel_in_a_ring_and_leave_the_exact_sum(ring, size, step):
    draws = np.random.default_rng(0)
    rows = draws.uniform(-1, 1, (7, 300)) * size * 10.0 ** draws.integers(-25, 1, 300)
    total = ring.encode(np.zeros(300))
    masks = [np.frombuffer(draws.bytes(total.nbytes), ring.word).reshape(total.shape) for _ in rows]
    for row, mask in zip(rows, masks, strict=True):
        ring.add(vector := ring.encode(row), mask)
        ring.add(total, vector)
    for mask in masks:
        ring.add(total, mask, subtract=True)
    exact = [float(sum(map(Fraction, column))) for column in rows.T]
    np.testing.assert_allclose(ring.decode(total), exact, rtol=1e-15, atol=7 * step)


def test_any_threshold_of_shares_gives_the_seed_and_fewer_do_not():
    line = {0: (7 + 3 * 1).to_bytes(16), 3: (7 + 3 * 4).to_bytes(16)}
    assert primitives.combine(line) == (7).to_bytes(16)
    for seed in (bytes(16), bytes(range(240, 256))):
        shares = list(enumerate(primitives.split(seed, 4, 6)))
        assert {primitives.combine(dict(some)) for some in combinations(shares, 4)} == {seed}
        assert seed not in {primitives.combine(dict(some)) for some in combinations(shares, 3)}


@pytest.mark.parametrize("lost", [{}, *({1: stage, 4: stage} for stage in STAGES), {0: STAGES[2], 5: STAGES[3]}])
def test_the_mean_is_that_of_the_clients_whose_replies_came(lost):
    came = [i for i in range(6) if lost.get(i, STAGES[3]) == STAGES[3]]
    sizes = torch.tensor(SIZES)[came].float()
    torch.testing.assert_close(one_round(lost)[1], 0.1 * sizes @ torch.tensor(TARGETS)[came] / sizes.sum())


@pytest.mark.parametrize("stage", STAGES)
def test_below_the_threshold_the_round_fails_before_enough_shares_are_out(stage):
    trainer = Losing(dict.fromkeys((0, 2, 4), stage))
    with pytest.raises(FedCVError, match=r"only 3 of 6 sites are left .* needs 4"):
        trainer.fit(Quadratic((0.0, 0.0)), Quadratics(TARGETS))
    assert sum(sent.exchange == STAGES[3] for sent in trainer.sent) < 4


def test_a_reply_looks_uniform_differs_in_every_run_and_is_metered():
    runs = [fit(Quadratic((0.0,) * 4000), Quadratics(torch.zeros(3, 4000) + 1), rounds=1, callbacks=[SecureSum()])]
    runs += [fit(Quadratic((0.0,) * 4000), Quadratics(torch.zeros(3, 4000) + 1), rounds=1, callbacks=[SecureSum()])]
    first, second = (trainer.trained()[0].reply for trainer in runs)
    assert first.keys() == {"update", "summed_loss"}
    assert torch.histc(first["update"]["masked"].double(), 4, -(2**31), 2**31).min() > 800
    assert (first["update"]["masked"] != second["update"]["masked"]).float().mean() > 0.99
    assert_same_weights(runs[0].model, runs[1].model)
    kinds = runs[0].summary["bytes_by_kind"]
    assert kinds["up/update"] == 4 * 4000 and kinds["up/secure_sum"] == (64 + 128) + 3 * 48 + 3 * 16
    assert runs[0].history[0]["train/loss"] == pytest.approx(2000)


def test_overflow_is_an_error_and_a_diverged_client_is_dropped(caplog):
    with pytest.raises(FedCVError, match=r"client 5: update w overflows .* narrow_limit"):
        one_round({}, [*TARGETS[:5], [330, 0]])
    _, weights = one_round({}, [*TARGETS[:5], [torch.nan, 0]])
    torch.testing.assert_close(weights, one_round({5: "train"})[1])
    assert "client 5: update w is not finite" in caplog.text


def test_a_client_gives_up_one_secret_of_each_other_once_and_only_for_enough_of_them():
    class Asks(Losing):
        def deliver(self, call, messages):
            if call.exchange == STAGES[3]:
                messages = list(messages)
                with pytest.raises(FedCVError, match="too few sites"):
                    list(super().deliver(call, [(0, {"secure_sum": {"ids": torch.tensor([0, 1, 2])}})]))
            yield from super().deliver(call, messages)
            if call.exchange == STAGES[3]:
                self.again = dict(super().deliver(call, [(0, {"secure_sum": {"ids": torch.tensor([0, 1, 2, 3])}})]))
                self.bare = dict(
                    super().deliver(call._replace(exchange="train"), [(0, {"weights": {"w": torch.ones(2)}})])
                )

    (trainer := Asks({})).fit(Quadratic((0.0, 0.0)), Quadratics(TARGETS))
    assert trainer.again == {0: {"secure_sum": {}}} and trainer.bare == {0: {}}


STACKS = {
    "fedcvu": lambda: [VSNorm(), CVAlign(), SLA(budget=0.9, staleness=1, decision_interval=2)],
    "scaffold": lambda: [Scaffold(), FedAdam()],
    "feddyn": lambda: [FedDyn(0.5)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKS)
def test_callbacks_run_unchanged(name):
    options = {"rounds": 3, "wire": "fp32", "participation": 0.8, "evaluate_every": 3}
    plain, secure = (
        fit(shallow(ToyModel()), callbacks=STACKS[name]() + extra, **options) for extra in ([], [SecureSum()])
    )
    assert_same_weights(secure.model, plain.model, 2e-4)
    for key in (key for key in plain.history[-1] if key.startswith("sla/") or key == "train/loss"):
        assert secure.history[-1][key] == pytest.approx(plain.history[-1][key], abs=1e-4)


@pytest.mark.slow
def test_it_resumes_exactly_and_stacks():
    check_callback(
        CVAlign(), SecureSum(), model=shallow(ToyModel()), datamodule=ToyData((4, 6, 8, 8)), rounds=2, evaluate_every=2
    )
    models = [Quadratic((0.0, 0.0)) for _ in range(2)]
    for model, size in zip(models, (1, 6), strict=True):
        trainer = fedcv.Trainer(rounds=2, callbacks=[SecureSum()], stack_clients=size, accelerator="cpu")
        assert not trainer.fit(model, Quadratics(TARGETS))["unstacked"]
    assert_same_weights(*models, 1e-6)


class Counts(Callback):
    """It declares nothing."""

    def on_round_start(self, server):
        like = {"counts": {"whole": torch.zeros(1, dtype=torch.long), "fine": torch.zeros((), dtype=torch.float64)}}
        self.replies = list(server.exchange("count", like))
        self.found = server.sum("counts"), server.mean("counts"), server.mean("counts", weighted=False)

    def on_request(self, client):
        if client.exchange == "count":
            values = {"whole": torch.tensor([10**12 + client.id]), "fine": torch.tensor(1e-9 * client.id).double()}
            client.send("counts", values, exact=True)


def test_a_callback_that_declares_nothing_gets_every_total_and_no_single_reply():
    plain, secure = Counts(), Counts()
    for stack in ([plain], [secure, SecureSum()]):
        fit(Quadratic(), Quadratics([1, 2, 3], sizes=[1, 2, 4]), phases=[Phase(train=False)], callbacks=stack)
    torch.testing.assert_close(secure.found, plain.found, rtol=1e-9, atol=0)
    assert secure.found[0]["whole"].tolist() == [3 * 10**12 + 3]
    with pytest.raises(FedCVError, match="Counts reads counts from a single reply"):
        secure.replies[0][1]["counts"]


@pytest.mark.parametrize("name", ["Median", "TrimmedMean", "Krum", "Quantize", "FederatedKMeans"])
def test_what_needs_single_replies_is_refused_with_the_reason(name):
    with pytest.raises(FedCVError, match=rf"SecureSum cannot be combined with {name}: .*each client's own"):
        fedcv.Trainer(callbacks=[getattr(callbacks, name)(), SecureSum()])


def test_a_lone_client_is_refused():
    with pytest.raises(FedCVError, match="only 1 of the sites"):
        fit(callbacks=[SecureSum()], participation=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "--config clips --data.path clips --data.feature_frames 4 --data.unseen_cameras [2] --config method/ridge",
        "--config multiview --data.path views.npz --data.num_clients 4 --config method/linear_cca",
    ],
)
def test_the_solvers_find_what_they_find_in_the_open(words):
    write_data()
    assert run(f"fit {words}") == 0 and run(f"fit {words} --config method/secure_sum") == 0
    assert summary("runs/2")["metrics"] == pytest.approx(summary("runs/1")["metrics"], abs=1e-3)
    assert "only totals" in summary("runs/2")["remarks"]["secure sum"]


def test_an_overlay_that_would_drop_a_protection_is_refused(capsys):
    assert run("fit --config multiview --config method/secure_sum --config method/linear_cca --data.path x") == 2
    assert "would drop SecureSum" in capsys.readouterr().err
