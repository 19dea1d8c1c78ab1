"""Sums, aggregators, sampling, second passes, exchanges, secrets and codecs, against answers that are known."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

import fedcv
from callbacks import MOON, SLA, CVAlign, FedAvgM, FedDyn, Quantize
from fedcv import FedCVError
from fedcv.engine.roles import needs_cpu
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyData, ToyModel
from tests.engine.extensions import PHASES, Negated, Personal, every_extension, from_the_guide
from tests.engine.module_kinds import freeze, kind
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit, shallow

ONE_STEP = {"rounds": 1, "wire": "fp32"}


def small():
    return {"model": shallow(ToyModel()), "datamodule": ToyData((4, 6, 8, 12)), "evaluate_every": 2}


def callback(base=fedcv.Callback, **members):
    return type("Mine", (base,), members)()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Median", "SAM", "HighestLoss"])
def test_the_guides_callbacks_pass_their_check(name):
    check_callback(from_the_guide(name)(), **small(), rounds=3)


@pytest.mark.slow
def test_all_extension_points_together_pass_the_check():
    check_callback(*every_extension(), **small(), phases=PHASES)


@pytest.mark.parametrize(("targets", "median"), [([1, 2, 1000], 2), ([1, 2, 4, -1000], 1.5)])
def test_the_median_ignores_an_outlier_and_a_server_optimiser_comes_after_it(targets, median):
    callbacks = [FedAvgM(lr=3, momentum=0), from_the_guide("Median")()]
    assert fit(Quadratic(lr=1), Quadratics(targets), callbacks=callbacks, **ONE_STEP).model.w.item() == 3 * median


def test_an_aggregator_decides_the_buffers_too_and_a_run_has_one():
    keeps = callback(fedcv.Aggregator, aggregate=lambda _, server: server.mean("update"))
    assert fit(callbacks=[keeps]).model.stem[1].num_batches_tracked == 0
    with pytest.raises(FedCVError, match="a run has one aggregator"):
        fedcv.Trainer(callbacks=[keeps, FedDyn()])
    with pytest.raises(FedCVError, match="which clients did not upload"):
        fit(callbacks=[callback(fedcv.Aggregator, aggregate=lambda *_: {"other": torch.zeros(1)})])


@pytest.mark.parametrize("stack", [1, 2])
def test_sam_steps_with_the_gradient_from_uphill(stack):
    # At w = 0 the gradient of (w − b)² / 2 is (−3, −4), so ρ = 5 leads to (−3, −4), where it is (−6, −8).
    model, trainer = (
        Quadratic((0, 0)),
        fedcv.Trainer(callbacks=[from_the_guide("SAM")(5)], stack_clients=stack, **ONE_STEP),
    )
    assert not trainer.fit(model, Quadratics([[3, 4], [3, 4]]))["unstacked"]
    assert model.w.tolist() == pytest.approx([0.6, 0.8]) and trainer.history[0]["train/gradient_norm"] == 5


@pytest.mark.parametrize("options", [{}, {"stack_clients": 4}, {"accumulate_grad_batches": 2}])
def test_second_passes_leave_no_trace_and_repeat_the_first(options):
    def on_gradients(self, client):
        torch.testing.assert_close(client.recompute_gradients(), client.gradients(), rtol=1e-4, atol=1e-4)
        client.recompute_gradients({name: 2 * parameter for name, parameter in client.parameters.items()})

    second = callback(on_gradients=on_gradients, on_train_start=lambda _, client: client.train_copy())
    runs = []
    for callbacks in ([CVAlign(), MOON()], [CVAlign(), MOON(), second]):
        trainer = fedcv.Trainer(rounds=2, callbacks=callbacks, enable_progress_bar=False, **options)
        model = shallow(ToyModel())
        assert not trainer.fit(model, ToyData((12, 12, 12)))["unstacked"]
        runs.append((model, [row | {"seconds": 0} for row in trainer.history]))
    assert_same_weights(runs[0][0], runs[1][0])
    assert runs[0][1] == runs[1][1]


def test_a_copy_trains_from_its_own_weights_with_its_own_gradient():
    def on_train_end(self, client):
        trained = client.train_copy(
            {"w": torch.tensor([4.0])}, 2, lambda weights, slopes: slopes["w"].add_(weights["w"])
        )
        client.log("copy", trained["w"])

    # The gradient is (w − 2) + w, so two steps of 0.25 lead from 4 to 2.5 and 1.75.
    run = fit(Quadratic(lr=0.25), Quadratics([2]), callbacks=[callback(on_train_end=on_train_end)], **ONE_STEP)
    assert (run.history[0]["train/copy"], run.model.w.item()) == (1.75, 0.5)


def test_the_highest_losses_train():
    run = fit(
        Quadratic(lr=0.01),
        Quadratics([1, 9, 2, 7]),
        callbacks=[from_the_guide("HighestLoss")()],
        rounds=3,
        participation=0.5,
    )
    assert [[sent.site for sent in run.trained(round)] for round in (1, 2, 3)] == [[0, 1], [2, 3], [1, 3]]


def test_clients_are_drawn_among_the_eligible_and_may_do_different_work():
    rule = callback(
        on_eligibility=lambda _, server: server.exclude([0, 1]),
        on_sample=lambda _, server: server.set_local_work(3, epochs=3),
    )
    model, trainer = Quadratic(lr=0.5), fedcv.Trainer(callbacks=[rule], participation=0.5, stack_clients=4, **ONE_STEP)
    assert trainer.fit(model, Quadratics([8] * 4))["bytes_by_kind"]["down/local_work"] == 1
    assert model.w.item() == (4 + 7) / 2


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"on_sample": lambda _, server: setattr(server, "sampled", [9])}, "There is no client 9"),
        ({"on_sample": lambda _, server: setattr(server, "sampled", [])}, "No client was asked to train"),
        ({"on_sample": lambda _, server: server.send("x", {"x": torch.zeros(1)})}, "belong in on_round_start"),
        ({"on_round_end": lambda _, server: server.sum("updates")}, "Did you mean update?"),
        ({"on_reply": lambda _, server, i, reply: reply["update"], "single_replies": ()}, "list it in single_replies"),
        ({"on_train_end": lambda _, client: client.recompute_gradients()}, "belongs in on_gradients"),
    ],
)
def test_a_misused_extension_point_is_named(hooks, message):
    with pytest.raises(FedCVError, match=message):
        fit(callbacks=[callback(**hooks)])


def test_a_sum_is_unweighted_exact_for_integers_and_leaves_out_dropped_replies():
    found = []
    summing = callback(
        on_round_start=lambda _, server: server.expect("x", {"big": torch.tensor(0), "small": torch.zeros(())}),
        on_train_end=lambda _, c: c.send("x", {"big": torch.tensor(2**55 + c.id), "small": torch.tensor(2.0**c.id)}),
        on_round_end=lambda _, server: found.append({name: t.item() for name, t in server.sum("x").items()}),
    )
    fit(Quadratic(), Quadratics([1] * 3, sizes=[1, 5, 9]), callbacks=[summing], tamper=lambda s: s.site != 1, rounds=1)
    assert found == [{"big": 2**56 + 2, "small": 5}]


class InputMean(fedcv.Callback):
    single_replies = ()

    def on_round_start(self, server):
        server.exchange("inputs", {"inputs": {"sum": torch.zeros_like(server.weights["mean"])}})
        server.put({"mean": server.sum("inputs")["sum"] / sum(server.samples.values())})

    def on_request(self, client):
        if client.exchange == "inputs":
            client.send("inputs", {"sum": sum(batch[0].sum(0) for batch in client.batches())}, exact=True)


def test_a_phase_of_exchanges_needs_no_training_step():
    (model := pl.LightningModule()).register_buffer("mean", torch.zeros(2))
    data = Quadratics([[0, 0]] * 2, curvatures=[[1, 2], [5, 10]], sizes=[3, 1])
    run = fit(model, data, callbacks=[InputMean()], phases=[fedcv.Phase(train=False)], rounds=1)
    assert model.mean.tolist() == [2, 4] and not run.trained()
    assert run.summary["bytes_by_kind"] == {"up/inputs": 8, "up/roster": 8}


def test_an_exchange_that_only_sends_happens_and_each_client_gets_its_own_message():
    def on_request(self, client):
        client.state["got"] = client.received["own"]

    def on_round_end(self, server):
        server.exchange("tell", {}, send=lambda client_id: {"own": {"value": torch.tensor(10 * client_id)}})

    run = fit(callbacks=[callback(on_request=on_request, on_round_end=on_round_end)], rounds=1)
    assert [run.state(client_id)["got"]["value"] for client_id in range(3)] == [0, 10, 20]


def test_secret_draws_follow_from_nothing_that_the_server_knows():
    def on_train_end(self, client):
        client.update["w"] += torch.randn(3, generator=client.secret_generator)

    noisy = callback(on_train_end=on_train_end)
    runs = [
        fit(Quadratic((0,) * 3), Quadratics([[1] * 3] * 2), callbacks=[noisy], seed=0, wire="fp32") for _ in range(2)
    ]
    assert len({tuple(sent.reply["update"]["w"].tolist()) for run in runs for sent in run.trained()}) == 8
    check_callback(noisy, model=Quadratic((0,) * 3), datamodule=Quadratics([[1] * 3] * 3))


def test_a_codec_sees_every_message_and_its_bytes_are_metered():
    plain, coded = (fit(callbacks=[Personal(), *codec], wire="fp32") for codec in ([], [Negated()]))
    assert_same_weights(plain.model, coded.model)
    assert plain.summary["metrics"] == coded.summary["metrics"]
    stamped = [sent.exchange for sent in coded.sent if "stamp" in sent.message]
    assert set(stamped) == {"train", "sizes", "test", "validate"} & {sent.exchange for sent in plain.sent}
    metered = 5 * coded.summary["bytes_by_kind"]["down/stamp"] + coded.summary["scoring_bytes_by_kind"]["down/stamp"]
    assert metered == pytest.approx(len(stamped))


@pytest.mark.parametrize("hook", ["on_round_start", "on_round_end"])
def test_quantize_delivers_what_the_server_has_put(hook):
    seen, values = [], torch.tensor([64.0, 0.25, -3, 1, 2, 3, 4, 5])
    puts = callback(
        **{hook: lambda _, server: server.round == 2 and server.put({"w": values})},
        on_train_start=lambda _, client: seen.append(client.model.w.detach().clone()),
    )
    fit(Quadratic((0,) * 8), Quadratics([[1] * 8]), callbacks=[puts, Quantize(1)], rounds=3)
    assert torch.equal(seen[1 if hook == "on_round_start" else 2], values)


def test_slas_cap_counts_bytes_as_the_codec_sends_them():
    def blocks(*codec):
        run = fit(callbacks=[SLA(1.0, "1.5kB", mandatory=0, weak_weight=0, sketch_width=8), *codec], rounds=1)
        reply = run.trained()[0].reply
        assert sum(t.nbytes for kind in ("update", "buffers", "signatures") for t in reply[kind].values()) <= 1500
        return sum(value for name, value in run.history[0].items() if name.startswith("sla/weight"))

    assert blocks(Quantize(2)) > 2 * blocks()


def test_the_server_stays_on_the_cpu_for_a_callback_that_does_not_say_otherwise():
    assert needs_cpu(callback(on_round_end=lambda *_: None))
    assert needs_cpu(callback(CVAlign, on_round_end=lambda *_: None))
    assert not needs_cpu(callback(on_gradients=lambda *_: None)) and not needs_cpu(CVAlign())


@pytest.mark.parametrize("stack", [1, 3])
def test_reads_by_the_host_do_not_grow_with_the_tensors_or_the_steps(stack):
    class Reads(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default) and (
                args[0].dtype == torch.float32
            )
            return func(*args, **kwargs or {})

    def reads(layers, epochs):
        model = kind(lambda: nn.Sequential(*(nn.Linear(6, 6) for _ in range(layers))), prepare=freeze)()
        trainer = fedcv.Trainer(rounds=1, local_epochs=epochs, stack_clients=stack, enable_progress_bar=False)
        with Reads() as mode:
            trainer.fit(model, ToyData((8, 8, 8)))
        return mode.count

    assert reads(1, 1) == reads(5, 3)
