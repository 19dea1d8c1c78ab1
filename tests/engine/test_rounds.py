import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from fedcv import Callback, FedCVError, Phase
from fedcv.engine.callback import having
from fedcv.engine.plan import make_phases
from fedcv.testing.toy import ToyData, ToyModel
from tests.helpers import Quadratic, Quadratics, Tapped, assert_same_weights, fit


def test_fedavg_weights_clients_by_samples():
    # Two steps at rate 0.1 cover 19% of the way to each target: 0.19 × (1 × 1 + 3 × 5) / 4.
    run = fit(Quadratic(), Quadratics([1, 5], sizes=[1, 3]), rounds=1, local_epochs=2, wire="fp32")
    assert run.model.w.item() == pytest.approx(0.76)


def test_updates_below_the_bf16_step_are_not_lost():
    # BF16 has no value between 1 and 1.0078. Each round adds 1e-4.
    run = fit(Quadratic((1.0,), lr=1e-4), Quadratics([2]), rounds=20)
    assert run.trained()[0].message["weights"]["w"].dtype == torch.bfloat16
    assert run.model.w.dtype == torch.float32
    assert run.model.w.item() == pytest.approx(1.002, abs=2e-5)


def test_local_steps_cycle_through_short_data_and_cut_long_data():
    run = fit(Quadratic(), Quadratics([1, 1], sizes=[2, 9], batch_size=1), rounds=1, local_steps=5, wire="fp32")
    assert [sent.reply["update"]["w"].item() for sent in run.trained()] == pytest.approx([1 - 0.9**5] * 2)


def test_accumulation_equals_one_large_batch_also_when_batches_are_unequal():
    class Data(fedcv.FederatedDataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.batch_size = batch_size

        def sites(self):
            samples = TensorDataset(torch.ones(11, 1), torch.arange(11.0)[:, None] ** 2)
            return [fedcv.Site("only", DataLoader(samples, self.batch_size), 11)]

    accumulated = fit(Quadratic(), Data(2), accumulate_grad_batches=4, wire="fp32")
    assert_same_weights(accumulated.model, fit(Quadratic(), Data(8), wire="fp32").model, 1e-5)


def test_clipping_limits_the_gradient_norm():
    run = fit(Quadratic((0, 0), lr=1), Quadratics([[30, 40]]), rounds=1, gradient_clip_val=0.5, wire="fp32")
    assert run.model.w.tolist() == pytest.approx([0.3, 0.4])


class RateLog(Quadratic):
    rates = None

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


def test_the_schedule_spans_rounds(monkeypatch):
    monkeypatch.setattr(RateLog, "rates", [])
    fit(RateLog(lr=1), Quadratics([1]), rounds=3, local_epochs=2, lr_schedule="cosine", warmup_rounds=1)
    assert RateLog.rates == pytest.approx([0.5, 1, *((1 + math.cos(math.pi * k / 4)) / 2 for k in range(4))])
    RateLog.rates.clear()
    fit(RateLog(lr=1), Quadratics([1]), rounds=2, lr_schedule="cosine", lr_scale=0.5, keep_optimizer_state=True)
    assert RateLog.rates == pytest.approx([0.5, 0.25])


def test_partial_participation_is_seeded_and_reaches_everyone():
    def chosen(seed):
        run = fit(Quadratic(), Quadratics(range(10)), rounds=20, participation=0.3, seed=seed)
        return [[sent.site for sent in run.trained(number)] for number in range(1, 21)]

    rounds = chosen(0)
    assert all(len(set(ids)) == 3 and ids == sorted(ids) for ids in rounds)
    assert set().union(*rounds) == set(range(10))
    assert rounds == chosen(0) != chosen(1)


def test_phases_can_pass_one_model_through_the_clients():
    # In turn: 0 → 2 → 5. Then together: 5 → mean(4.5, 6.5).
    phases = [Phase("relay", rounds=1, in_turn=True), Phase("together", rounds=1)]
    run = fit(Quadratic(lr=0.5), Quadratics([4, 8]), phases=phases)
    assert [sent.message["weights"]["w"].item() for sent in run.trained()] == [0, 2, 5, 5]
    assert run.model.w.item() == 5.5


def test_pooled_training_is_ordinary_training_and_sends_nothing():
    class Data(Quadratics):
        def train_dataloader(self):
            return DataLoader(TensorDataset(self.curvatures, self.targets), 2)

    run = fit(Quadratic(optimizer=torch.optim.Adam), data := Data([1, 2, 7]), rounds=4, pooled=True)
    plain = Quadratic(optimizer=torch.optim.Adam)
    optimizer = plain.configure_optimizers()
    for batch in [*data.train_dataloader()] * 4:
        optimizer.zero_grad()
        plain.training_step(batch, 0).backward()
        optimizer.step()
    assert_same_weights(run.model, plain, 1e-6)
    assert run.summary["bytes_per_client"] == 0


def test_buffers_keep_their_shape_type_and_exact_constants():
    class Buffered(Quadratic):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(2**40 + 1))
            self.register_buffer("flags", torch.tensor([True, False]))
            self.register_buffer("mask", torch.tensor([1.2345678, -math.inf]))
            self.register_buffer("passing", torch.zeros(()), persistent=False)

        def training_step(self, batch, batch_idx):
            assert self.passing == batch_idx, "another client's value was left in the module"
            self.calls += 1
            self.passing += 1
            return super().training_step(batch, batch_idx)

    model = fit(Buffered(), Quadratics([1, 1], sizes=[1, 4], batch_size=1), rounds=1).model
    assert (model.calls.shape, model.calls.dtype) == ((), torch.int64)
    assert model.calls.item() == 2**40 + 1 + round((1 * 1 + 4 * 4) / 5)
    assert (model.flags.dtype, model.flags.tolist()) == (torch.bool, [True, False])
    assert torch.equal(model.mask, Buffered().mask)


def test_fedavg_shares_batchnorm_statistics():
    class Normed(Quadratic):
        def __init__(self):
            super().__init__()
            self.anything = nn.BatchNorm1d(1, momentum=1.0)

        def training_step(self, batch, batch_idx):
            return self.anything(batch[1]).sum() * self.w.sum()

    norm = fit(Normed(), Quadratics([1, 5], sizes=[2, 6]), rounds=1).model.anything
    assert (norm.running_mean.item(), norm.running_var.item(), norm.num_batches_tracked.item()) == (4, 0, 1)


def test_tied_weights_travel_once_and_stay_tied():
    model = Quadratic()
    model.twin = model.w
    run = fit(model, Quadratics([1]))
    assert list(run.trained()[0].reply["update"]) == ["w"]
    assert model.twin is model.w and model.w.item() > 0


def test_weights_move_every_round_and_fit_can_be_called_again():
    trainer, model, data = Tapped(rounds=3, wire="fp32"), Quadratic(), Quadratics([1])
    trainer.fit(model, data)
    trainer.fit(model, data)
    seen = [sent.message["weights"]["w"].item() for sent in trainer.trained()]
    assert seen == pytest.approx([1 - 0.9**k for k in range(6)])


def test_how_often_a_run_is_scored_changes_neither_weights_nor_traffic():
    often, once = fit(rounds=4, participation=0.6), fit(rounds=4, participation=0.6, evaluate_every=9)
    assert_same_weights(often.model, once.model)
    assert often.summary["bytes_per_client"] == once.summary["bytes_per_client"]
    assert often.summary["scoring_bytes"] == 4 * once.summary["scoring_bytes"] > 0


def test_a_run_depends_on_its_seed_alone_and_leaves_the_global_generator_as_it_was():
    first = fit(seed=1)
    torch.manual_seed(123)
    before = torch.get_rng_state()
    assert_same_weights(first.model, fit(seed=1).model)
    assert torch.equal(before, torch.get_rng_state())
    assert not torch.equal(first.model.head.weight, fit(seed=2).model.head.weight)


def test_bf16_mixed_computes_in_bf16_on_fp32_weights():
    class Checked(ToyModel):
        def loss_terms(self, batch, embedding, labels):
            assert (self.head(embedding).dtype, self.head.weight.dtype) == (torch.bfloat16, torch.float32)
            return super().loss_terms(batch, embedding, labels)

    assert fit(Checked(), rounds=8, precision="bf16-mixed").summary["metrics"]["seen/top1"] > 0.8


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16-mixed"), (False, "32-true")])
def test_automatic_precision_is_bf16_only_where_the_processor_has_it(native, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    run = fit(precision="auto")
    assert run.summary["precision"] == precision
    assert_same_weights(run.model, fit(precision=precision).model)


def test_a_hook_called_idle_is_skipped_unless_a_subclass_fills_it():
    class Idle(Callback):
        def idle_hooks(self):
            return ("on_gradients",)

        def on_gradients(self, client):
            pass

    class Busy(Idle):
        def on_gradients(self, client):
            client.model.zero_grad()

    busy = Busy()
    assert having("on_gradients", [Idle(), busy, Callback()]) == [busy]


@pytest.mark.slow
def test_memory_is_flat_over_rounds_and_the_resident_module_is_collected():
    counts, resident = [], []

    class Census(fedcv.Callback):
        def on_train_start(self, client):
            client.state["kept"]["value"] = torch.zeros(3)
            resident[:] = [weakref.ref(client.model)]

        def on_round_end(self, server):
            if server.round in (2, 12):
                gc.collect()
                counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    fedcv.Trainer(rounds=12, callbacks=[Census()], enable_progress_bar=False).fit(ToyModel(), ToyData())
    gc.collect()
    assert counts[1] <= counts[0]
    assert resident[0]() is None


class Validated(Quadratic):
    def validation_step(self, batch, batch_idx):
        self.log("gap", (self.w - 0.3).abs().sum())


class ValidatedData(Quadratics):
    def sites(self):
        return [*super().sites(), fedcv.Site("judge", validate=[(torch.zeros(1),)])]


def test_early_stopping_and_its_resume():
    # w is 0.1, 0.19, 0.271, 0.344, 0.41: nearest to 0.3 in round 3.
    options = {"rounds": 50, "monitor": "val/gap", "monitor_mode": "min", "patience": 2, "run_dir": "run"}
    summary = fit(Validated(), ValidatedData([1]), checkpoint_every=20, **options).summary
    assert (summary["rounds"], summary["stopped_early"]) == (5, True)
    assert fit(Validated(), ValidatedData([1]), "last", **options).summary == summary


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ValidatedData([1]), {"monitor": "unseen/top1"}, "must name a validation score"),
        (ValidatedData([1]), {"monitor": "val/gop"}, "Did you mean val/gap"),
        (Quadratics([1]), {"monitor": "val/gap"}, "needs validation data"),
        (Quadratics([1, 1], sizes=[1, 0]), {}, "client 1 has no training batch"),
        (Quadratics([1]), {"rounds": 0}, "rounds must be above 0"),
        (Quadratics([1]), {"participation": 3}, "participation must be"),
        (Quadratics([1]), {"precision": "16-mixed"}, "precision must be one of"),
        (Quadratics([1]), {"accelerator": "abacus"}, "trainer.accelerator abacus"),
        (Quadratics([1]), {"stack_clients": 0}, "stack_clients"),
        (Quadratics([1]), {"callbacks": [fedcv.Callback(), fedcv.Callback()]}, "lists Callback twice"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(FedCVError, match=message):
        fit(Validated(), data, **options)


def test_loss_terms_are_weighted_and_logged():
    class Extra(fedcv.Callback):
        terms = ("extra",)

        def loss_terms(self, client, batch):
            return {"extra": torch.tensor(3.0)}

    row = fit(ToyModel({"cross_entropy": 2, "extra": 0.5}), callbacks=[Extra()]).history[-1]
    assert row["train/loss/extra"] == pytest.approx(3)
    assert row["train/loss"] == pytest.approx(2 * row["train/loss/cross_entropy"] + 1.5)
    with pytest.raises(FedCVError, match="Did you mean cross_entropy"):
        fit(ToyModel({"crossentropy": 2}))


def test_rounds_and_local_work_override_phases():
    phases = [Phase("a", 1, 250), Phase("b", 3, 25), Phase("c", 7, 25)]
    lengths = {rounds: [phase.rounds for phase in make_phases(phases, rounds, None, None)] for rounds in (2, 3, 11, 19)}
    assert lengths == {2: [1, 1], 3: [1, 1, 1], 11: [1, 3, 7], 19: [1, 5, 13]}
    assert [(phase.rounds, phase.local_epochs) for phase in make_phases(phases, None, 2, None)] == [
        (1, 2),
        (3, 2),
        (7, 2),
    ]


def test_a_callback_can_set_weights_weigh_replies_and_leave_a_client_out():
    class Rule(Callback):
        def on_round_start(self, server):
            server.put({"w": torch.tensor([2.0])})
            server.assign(2, trains=(), reads=["w"])

        def on_reply(self, server, client_id, reply):
            server.weigh(1 + 2 * client_id)

    # From 2, one step at rate 0.5 changes w by 1 and by 3, which count once and three times.
    run = fit(Quadratic(lr=0.5), Quadratics([4, 8, 100]), rounds=1, callbacks=[Rule()])
    assert run.model.w.item() == 2 + (1 + 3 * 3) / 4 and [sent.site for sent in run.trained()] == [0, 1]
