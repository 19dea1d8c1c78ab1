"""Any LightningModule trains as under Lightning's own Trainer, stacked or not, or is refused by name."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from callbacks import SLA, FedAdam, FedDyn, FedProx, Quantize, Scaffold, VSNorm
from fedcv import FedCVError
from tests.engine.module_kinds import ALONE, STACKS, Base, doing, freeze, kind, linear, setting, words
from tests.helpers import fit

pytestmark = pytest.mark.filterwarnings("ignore")
KINDS = STACKS | ALONE


def loader(seed=0, count=14, **options):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(TensorDataset(torch.randn(count, 6, generator=generator), torch.arange(count) % 3), 5, **options)


class Sites(fedcv.FederatedDataModule):
    def __init__(self, *loaders):
        super().__init__()
        self.loaders = loaders

    def sites(self):
        return [fedcv.Site(f"client {i}", one, len(one.dataset)) for i, one in enumerate(self.loaders)]


def federate(model, *loaders, **options):
    options = {"rounds": 1, "local_epochs": 2, "wire": "fp32", "enable_progress_bar": False, **options}
    return fedcv.Trainer(accelerator="cpu", **options).fit(model, Sites(*loaders))


def lightning(model, data=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(max_epochs=2, accelerator="cpu", **quiet, **options).fit(model, data or loader())
    return model


def assert_close(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, cls in KINDS.items() if not cls.random])
def test_clients_with_the_same_data_end_with_lightnings_weights(name):
    expected = lightning(KINDS[name]())
    assert not torch.equal(expected.head.bias, Base().head.bias) or name in ("SparseAdam", "a hook after accumulation")
    for clients, stack in ((1, 1), (2, 2)):  # the next test holds a stack to clients that take turns
        federate(model := KINDS[name](), *(loader() for _ in range(clients)), stack_clients=stack)
        assert_close(model, expected)


@pytest.mark.long
@pytest.mark.parametrize("name", KINDS)
def test_unequal_clients_end_alike_stacked_or_not(name, capsys):
    models = KINDS[name](), KINDS[name]()
    for model, stack in zip(models, (1, 4), strict=True):
        loaders = [loader(seed, count, shuffle=True) for seed, count in enumerate((14, 14, 14, 13))]
        summary = federate(model, *loaders, rounds=2, stack_clients=stack)
    assert_close(*models)
    assert capsys.readouterr().err.count("one client at a time") == len(summary["unstacked"])
    assert bool(summary["unstacked"]) == (name in ALONE), summary["unstacked"]


@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize(
    "option", [{"gradient_clip_val": 0.2}, {"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}]
)
def test_the_trainers_options_mean_what_lightnings_do(option, stack):
    federate(model := Base(), loader(count=20), loader(count=20), stack_clients=stack, **option)
    expected = lightning(Base(), loader(count=20), **option)
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), rtol=0, atol=3e-3 if "precision" in option else 1e-6
    )


@pytest.mark.slow
def test_a_compiled_module_trains_its_original():
    federate(torch.compile(model := Base(), backend="eager"), loader(), loader(), stack_clients=2)
    assert_close(model, lightning(Base()))


def test_lazy_layers_get_their_shapes_and_nothing_else_from_a_batch():
    def lazy():
        return kind(
            lambda: nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d()), doing(lambda s, x: s.average.add_(1))
        )()

    federate(start := lazy(), loader(), lr_scale=1, phases=[fedcv.Phase(train=False)])
    assert start.layer[1].num_batches_tracked == 0 and not start.average.any()
    federate(model := lazy(), loader(), loader(), stack_clients=2)
    assert_close(model, lightning(start))


def test_a_client_too_small_for_a_batch_gets_a_short_one():
    federate(model := Base(), loader(count=3, drop_last=True))
    assert_close(model, lightning(Base(), loader(count=3)))


@pytest.mark.parametrize(
    "options", [{"callbacks": [FedProx(0.5)]}, {"callbacks": [Scaffold()]}, {"gradient_clip_val": 0.1}]
)
def test_sparse_gradients_meet_callbacks_and_clipping_as_dense_ones_do(options):
    plain = {"configure_optimizers": lambda self: SGD(self.parameters(), lr=0.1)}
    models = [
        kind(lambda sparse=sparse: nn.Embedding(4, 6, sparse=sparse), words, **plain)() for sparse in (True, False)
    ]
    for model in models:
        federate(model, loader(0), loader(1), rounds=2, **options)
    assert_close(*models)


def test_the_module_comes_back_with_nothing_of_a_client():
    model = kind(middle=doing(lambda self, x: self.notes.append(x)), prepare=setting(notes=lambda _: []))()
    federate(model, loader())
    assert not model.notes and model.head.weight.grad is None and "log" not in vars(copy.deepcopy(model))


class Meddler(fedcv.Callback):
    def on_train_start(self, client):
        for parameter in client.model.parameters():
            parameter.data += 0.01

    def on_gradients(self, client):
        for parameter in client.model.parameters():
            parameter.grad = torch.ones_like(parameter) / 100

    def on_train_end(self, client):
        for name, _ in client.model.named_parameters():
            client.update[name] = client.update[name] + 0.01

    def on_server_update(self, server, update):
        for name in server.parameters:
            update[name] = update[name] + 0.01

    def on_round_end(self, server):
        server.put({name: weight * 0.99 for name, weight in server.parameters.items()})

    def on_global_model(self, server, weights):
        weights |= {name: weights[name] * 0.99 for name in server.parameters}


@pytest.mark.slow
@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize(
    "callbacks",
    [[], [Meddler()], [FedDyn()], [Scaffold(), FedAdam(), Quantize(2)], [VSNorm(), SLA(1.0, blocks=["layer.*"])]],
    ids=lambda callbacks: "+".join(type(callback).__name__ for callback in callbacks),
)
def test_a_frozen_tensor_never_travels_and_no_callback_changes_it(callbacks, stack):
    met = []

    def prepare(self):
        for layer in (self.first, *self.layer[:2]):
            layer.requires_grad_(False)

    cls = kind(lambda: nn.Sequential(linear(), nn.LayerNorm(6), nn.LayerNorm(6), linear()), prepare=prepare)
    watch = type("Watch", (fedcv.Callback,), {"on_update_sent": lambda _, c: met.append(c.model.first.weight.clone())})
    model, start = cls(), cls()
    options = {"rounds": 3, "wire": "bf16", "stack_clients": stack}
    summary = federate(model, loader(0), loader(1), callbacks=[*callbacks, watch()], **options)
    frozen = {name: tensor for name, tensor in start.named_parameters() if not tensor.requires_grad}
    assert all(torch.equal(model.get_parameter(name), tensor) for name, tensor in frozen.items())
    assert met and all(torch.equal(weight, start.first.weight) for weight in met)
    assert "down/frozen_weights" not in summary["bytes_by_kind"]
    run = fit(cls(), Sites(loader(0), loader(1)), callbacks=callbacks)
    crossed = {n for s in run.sent for message in (s.message, s.reply) for tensors in message.values() for n in tensors}
    assert "head.weight" in crossed and not crossed & frozen.keys()


def test_a_layer_that_is_unfrozen_once_stays_so_and_the_run_resumes_exactly():
    cls = kind(
        prepare=freeze,
        on_train_epoch_start=lambda s: s.current_epoch == 1 and s.first.requires_grad_(True),
        configure_optimizers=lambda self: SGD(self.parameters(), lr=0.1),
    )
    options = {"rounds": 3, "local_epochs": 1, "wire": "fp32"}
    whole = fit(cls(), Sites(loader(), loader()), run_dir="run", keep_checkpoints=3, **options).model
    expected = cls()
    pl.Trainer(max_epochs=3, accelerator="cpu", barebones=True).fit(expected, loader())
    assert_close(whole, expected)
    for done in (1, 2):
        resumed = fit(cls(), Sites(loader(), loader()), f"run/checkpoints/round-0000{done}", **options).model
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


class Extra(nn.Identity):
    def get_extra_state(self):
        return 1


class Twice(SGD):
    def step(self, closure):
        closure()
        super().step(closure)


def copied_layers(self):
    self.copies = [copy.deepcopy(self.first), copy.deepcopy(self.head)]


def only_copies(self, batch, batch_idx):
    return self.criterion(self.copies[1](self.copies[0](batch[0])), batch[1])


def resize(self, x):
    self.average = torch.cat([self.average, x.detach()[0]])


MISTAKES = {
    "moved no trainable weight.*copy of a layer": kind(prepare=copied_layers, training_step=only_copies),
    "moved no trainable weight.*not in the optimiser": kind(
        linear, lambda _, x: x, configure_optimizers=lambda self: SGD(self.layer.parameters(), lr=0.1)
    ),
    "moved no trainable weight.*Raise the learning rate": kind(
        configure_optimizers=lambda self: SGD(self.parameters(), lr=1e-20)
    ),
    "depends on no trainable weight": kind(criterion=lambda _, x, y: x.detach().sum()),
    "not one of the module's parameters": kind(
        prepare=copied_layers, configure_optimizers=lambda self: SGD(self.copies[0].parameters(), lr=0.1)
    ),
    "resizing average": kind(middle=doing(resize)),
    "resizing head.bias": kind(middle=doing(lambda s, _: setattr(s.head, "bias", nn.Parameter(torch.ones(3))))),
    "resizing late": kind(middle=doing(lambda self, x: self.register_buffer("late", x.detach()[0]))),
    "Extra.get_extra_state": kind(Extra),
    "training_epoch_end": kind(training_epoch_end=lambda self, outputs: None),
    "dataloader_iter": kind(training_step=lambda self, dataloader_iter: None),
    "Twice, an optimiser that evaluates the loss again": kind(configure_optimizers=lambda s: Twice(s.parameters())),
    "interval must be one of": kind(
        configure_optimizers=lambda self: {
            "optimizer": (optimizer := SGD(self.parameters())),
            "lr_scheduler": {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "batch"},
        }
    ),
    "does not use the lazy layer.weight": kind(lambda: nn.LazyLinear(6), lambda _, x: x),
}


@pytest.mark.slow
@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_train_is_an_error_that_names_the_cause(message, stack):
    with pytest.raises(FedCVError, match=message):
        federate(
            MISTAKES[message](), loader(0), loader(1), stack_clients=stack, callbacks=[FedProx()] * ("copy" in message)
        )


def test_a_rate_of_zero_asks_for_no_move():
    model = kind(configure_optimizers=lambda self: SGD(self.parameters(), lr=0))()
    assert federate(model, loader(), rounds=2)["rounds"] == 2
