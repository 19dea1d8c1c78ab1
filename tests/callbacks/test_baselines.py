import math
import re
from pathlib import Path

import pytest
import torch

import callbacks
import fedcv
from callbacks import MOON, FedAdam, FedAvgM, FedBN, FedDyn, FedProx, FedYogi, Quantize, Scaffold
from fedcv import FedCVError
from fedcv.testing.toy import ToyData, ToyModel
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit, unreliable


def heterogeneous(sizes=None, batch_size=1000):
    generator = torch.Generator().manual_seed(0)
    targets, curvatures = 3 * torch.randn(5, 3, generator=generator), 0.2 + 2 * torch.rand(5, 3, generator=generator)
    return Quadratics(targets, curvatures, sizes, batch_size)


def error(data, *callbacks, weighted=True, lr=0.15, **options):
    options = {"rounds": 40, "local_steps": 4, "wire": "fp32", **options}
    run = fit(Quadratic((0, 0, 0), lr), data, callbacks=list(callbacks), **options)
    return (run.model.w - data.optimum(weighted)).abs().max().item()


def test_the_engine_names_no_algorithm():
    names = "|".join(
        [*set(callbacks.__all__) - {"Solve"}, "FedOpt", "VS-Norm", "CV-Align", "vs_norm", "cv_align", "FedCVU"]
    )
    for path in Path(fedcv.__file__).with_name("engine").rglob("*.py"):
        assert not re.search(rf"\b({names})\b", path.read_text(), re.IGNORECASE), path


def test_fedprox_adds_mu_times_the_distance():
    # From x = 1 the gradient −2 leads to 1.2. Then it is −1.8 + 5 × 0.2, which leads to 1.28.
    run = fit(Quadratic((1.0,)), Quadratics([3]), rounds=1, local_steps=2, callbacks=[FedProx(mu=5)], wire="fp32")
    assert run.model.w.item() == pytest.approx(1.28)


def test_fedprox_equals_the_squared_penalty_under_adamw():
    class Penalised(Quadratic):
        def on_train_start(self):
            self.anchor = self.w.detach().clone()

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + 0.7 / 2 * (self.w - self.anchor).square().sum()

    ours, theirs = (kind((0, 1, 2), optimizer=torch.optim.AdamW) for kind in (Quadratic, Penalised))
    fit(ours, heterogeneous(), local_steps=5, callbacks=[FedProx(0.7)], wire="fp32")
    assert_same_weights(ours, fit(theirs, heterogeneous(), local_steps=5, wire="fp32").model, 1e-6)


def test_fedavg_keeps_its_bias_on_heterogeneous_quadratics():
    data = heterogeneous()
    pull = 1 - (1 - 0.15 * data.curvatures) ** 4  # the share of the way that four steps cover
    bias = ((pull * data.targets).sum(0) / pull.sum(0) - data.optimum()).abs().max().item()
    assert error(data) == pytest.approx(bias, abs=1e-4)
    assert bias > 0.05


@pytest.mark.long
@pytest.mark.parametrize("algorithm", [Scaffold(), FedDyn(alpha=0.5)], ids=["scaffold", "feddyn"])
@pytest.mark.parametrize(
    "options",
    [{"participation": 0.4, "rounds": 130}, {"tamper": unreliable, "rounds": 80}],
    ids=["partial", "dropped"],
)
def test_scaffold_and_feddyn_reach_the_optimum(algorithm, options):
    assert error(heterogeneous(), algorithm, **options) < 1e-4


@pytest.mark.slow
def test_scaffold_with_epochs_accumulation_and_sizes_1_to_100():
    data = heterogeneous([1, 3, 10, 30, 100], batch_size=5)
    options = {"local_steps": None, "local_epochs": 2, "accumulate_grad_batches": 3, "lr": 0.08}
    assert error(data, Scaffold(), **options) < 1e-4
    assert error(data, **options) > 0.05


def test_scaffold_is_option_two_under_plain_sgd():
    data, options = heterogeneous([1, 3, 10, 30, 100], 5), {"local_epochs": 2, "accumulate_grad_batches": 3}
    run = fit(Quadratic((0, 0, 0), 0.05), data, callbacks=[Scaffold()], wire="fp32", **options)
    for sent, steps in zip(run.trained(2), (2, 2, 2, 4, 14), strict=True):
        expected = -sent.message["control"]["w"] - sent.reply["update"]["w"] / (steps * 0.05)
        torch.testing.assert_close(sent.reply["control"]["w"], expected, atol=1e-4, rtol=0)


def test_scaffold_reads_gradients_before_clipping_and_other_callbacks():
    # The raw gradients are −30 at 0, and −29.9 after one clipped step.
    both = [FedProx(100), Scaffold()]
    run = fit(Quadratic(), Quadratics([30]), rounds=1, local_steps=2, callbacks=both, gradient_clip_val=1, wire="fp32")
    assert run.state(0)["control"]["w"].item() == pytest.approx(-29.95)


def test_scaffold_is_stable_with_momentum():
    model = Quadratic((0, 0, 0), 0.04, momentum=0.9)
    fit(model, data := heterogeneous(), rounds=40, local_steps=5, callbacks=[Scaffold()], wire="fp32")
    torch.testing.assert_close(model.w.detach(), data.optimum(), atol=1e-4, rtol=0)


def test_feddyn_by_hand():
    # Round 1: y = (1, 3), q = (−0.5, −1.5), h = −1, x = 2 + 2 = 4. Round 2 starts with the gradients
    # 2 + 0.5 and −2 + 1.5: y = (2.75, 4.25), h = −1 + 0.25, x = 3.5 + 1.5.
    dyn = FedDyn(alpha=0.5)
    run = fit(Quadratic(lr=0.5), Quadratics([2, 6], sizes=[1, 9]), callbacks=[dyn], wire="fp32")
    assert run.trained(2)[0].message["weights"]["w"].item() == pytest.approx(4)
    assert (run.model.w.item(), dyn.mean_dual["w"].item()) == pytest.approx((5, -0.75))


def mean_state(run, group, name, weights):
    values = [run.state(i).get(group, {}).get(name, 0) * weight for i, weight in enumerate(weights)]
    return torch.as_tensor(sum(values) / sum(weights))


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [Quantize(4)], [callbacks.VSNorm(), callbacks.SLA(staleness=1)]])
def test_scaffolds_invariant_holds_after_dropped_replies_on_a_bf16_wire(others):
    run = fit(rounds=6, participation=0.8, callbacks=[scaffold := Scaffold(), *others], tamper=unreliable)
    assert sum(row["replies"] for row in run.history) < 20
    assert scaffold.control["head.weight"].abs().max() > 1e-3
    for name, control in scaffold.control.items():
        assert (control - mean_state(run, "control", name, (4, 6, 8, 12, 16))).abs().max() < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [Quantize(4)], [callbacks.VSNorm()]])
def test_feddyns_invariant_holds_after_dropped_replies_on_a_bf16_wire(others):
    run = fit(rounds=6, participation=0.8, callbacks=[dyn := FedDyn(0.5), *others], tamper=unreliable)
    assert dyn.mean_dual["head.weight"].abs().max() > 1e-3
    for name, mean in dyn.mean_dual.items():
        assert (mean - mean_state(run, "dual", name, [1] * 5)).abs().max() < 1e-6


def test_moon_has_no_gradient_while_its_references_are_equal():
    run = fit(rounds=1, callbacks=[MOON(mu=3)])
    assert run.history[0]["train/loss/moon"] == pytest.approx(3 * math.log(2))
    assert_same_weights(run.model, fit(rounds=1).model, 1e-6)  # which includes BatchNorm's statistics


def test_moon_by_hand():
    class Arrow(Quadratic):
        def embed(self, batch):
            return self.w[None] * 1, torch.zeros(1)

    # At rate 1 the clients land on (3, 0) and (0, 4). Round 2 starts from (1.5, 2): cosine 1 with the global model,
    # and 0.6 and 0.8 with the previous ones.
    run = fit(Arrow((1, 1), lr=1), Quadratics([[3, 0], [0, 4]]), callbacks=[MOON(mu=2, temperature=0.5)])
    expected = math.log(1 + math.exp(-0.8)) + math.log(1 + math.exp(-0.4))
    assert run.history[1]["train/loss/moon"] == pytest.approx(expected)


def test_fedbn_keeps_all_batchnorm_state_local_and_shares_other_norms():
    run = fit(callbacks=[FedBN()])
    for sent in run.trained():
        assert not sent.message["buffers"] and not sent.reply["buffers"]
        assert "stem.1.weight" not in sent.reply["update"] and "blocks.0.norm.weight" in sent.reply["update"]
    assert [run.state(i)["_own"]["stem.1.num_batches_tracked"] for i in range(5)] == [2, 2, 2, 4, 4]
    expected = mean_state(run, "_own", "stem.1.running_mean", (4, 6, 8, 12, 16))
    torch.testing.assert_close(run.model.stem[1].running_mean, expected)


def test_fedbn_without_batchnorm_says_that_it_would_be_fedavg():
    model = Quadratic()
    model.norm = torch.nn.LayerNorm(2)
    with pytest.raises(FedCVError, match=r"plain FedAvg.*all_norms"):
        fit(model, Quadratics([1]), callbacks=[FedBN()])
    assert list(fit(model, Quadratics([1]), callbacks=[FedBN(all_norms=True)]).trained()[0].reply["update"]) == ["w"]


def test_server_sgd_at_rate_1_is_fedavg():
    assert_same_weights(fit(callbacks=[FedAvgM(lr=1, momentum=0)]).model, fit().model)


@pytest.mark.parametrize("optimizer", [FedAdam(lr=5), FedYogi(lr=5), FedAvgM(lr=50), FedDyn()])
def test_buffers_never_pass_through_a_server_optimiser(optimizer):
    model = fit(rounds=1, callbacks=[optimizer]).model
    torch.testing.assert_close(dict(model.named_buffers()), dict(fit(rounds=1).model.named_buffers()))


def test_variances_stay_positive():
    run = fit(ToyModel(), ToyData(), rounds=10, callbacks=[yogi := FedYogi(lr=0.1)])
    assert all(moment.min() >= 0 for moment in yogi.second.values())
    assert run.model.stem[1].running_var.min() > 0


def test_extra_traffic_is_metered():
    def traffic(*callbacks):
        return fit(callbacks=list(callbacks)).summary["bytes_by_kind"]

    plain = traffic()
    assert traffic(Scaffold()) == {**plain, "down/control": plain["down/weights"], "up/control": plain["up/update"]}
    assert traffic(FedProx()) == traffic(FedDyn()) == traffic(FedAdam()) == plain
    assert traffic(MOON()) == {**plain, "up/scores": plain["up/scores"] + 2 * 8}
    assert traffic(FedBN())["up/norms"] == 2 * 2 * (4 * 8 * 4 + 8)  # scorings × layers × (4 vectors + a counter)
