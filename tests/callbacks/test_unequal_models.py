"""FedRep, FedProto and HeteroFL, whose clients hold different models."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcv
from callbacks import (
    MOON,
    ClientDP,
    FedAdam,
    FedPer,
    FedProto,
    FedProx,
    FedRep,
    HeteroFL,
    SampleDP,
    SecureSum,
    TrainAlone,
)
from callbacks.heterofl.widths import Widths
from fedcv import Clock, FedCVError, SitePolicy
from fedcv.data.policy import Refusal
from fedcv.testing.toy import ToyData, ToyModel
from fedcv.video.models.transformer import VideoTransformer
from tests.helpers import Quadratic, Quadratics, Tapped, assert_same_weights, fit, shallow


class Chain(LightningModule):
    """head(body(x)), with all weights 1, and the loss (output − y)² / 2."""

    def __init__(self, hidden=1, classes=1, bias=False, lr=0.1):
        super().__init__()
        self.body, self.head, self.lr = nn.Linear(1, hidden, bias=False), nn.Linear(hidden, classes, bias=bias), lr
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def training_step(self, batch, batch_idx):
        return (self.head(self.body(batch[0])) - batch[1]).square().mean() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_fedrep_by_hand():
    """With the body at 1, two steps take the heads from 1 to 1.38 and 1.76. Each body then steps by h (y − h) / 10."""
    run = fit(Chain(), Quadratics([3, 5]), callbacks=[FedRep(head_epochs=2)], rounds=1, wire="fp32")
    assert [run.state(i)["_own"]["head.weight"].item() for i in (0, 1)] == pytest.approx([1.38, 1.76])
    assert run.model.body.weight.item() == pytest.approx(1 + (1.38 * 1.62 + 1.76 * 3.24) / 20)
    assert run.model.head.weight.item() == pytest.approx((1.38 + 1.76) / 2)
    assert all(sent.reply["update"].keys() == {"body.weight"} for sent in run.trained())


class Embedder(Chain):
    """Its own loss moves only the head."""

    def __init__(self):
        super().__init__(classes=3, bias=True)

    def embed(self, batch):
        return self.body(batch[0]), batch[1]

    def training_step(self, batch, batch_idx):
        return self.head.bias.sum()


class Labelled(fedcv.FederatedDataModule):
    def sites(self):
        held = [([1.0, 4.0], [0, 1]), ([3.0, 9.0], [0, -1])]
        loaders = [DataLoader(TensorDataset(torch.tensor(x)[:, None], torch.tensor(y)), 2) for x, y in held]
        return [fedcv.Site(f"client {i}", loader, 2) for i, loader in enumerate(loaders)]


def test_fedproto_by_hand():
    """The means start at 2 and 4. In round 2, a body's gradient is the mean of 2 λ (x − c) x: −0.5, and 1.5."""
    run = fit(Embedder(), Labelled(), callbacks=[FedProto(pull=0.5)], wire="fp32")
    assert [run.state(i)["_own"]["body.weight"].item() for i in (0, 1)] == pytest.approx([1.05, 0.85])
    means = torch.tensor([(1.05 + 3 * 0.85) / 2, 4 * 1.05])
    points = torch.linspace(-20, 20, 400)[:, None]
    assert run.model.head.weight[:2, 0].tolist() == pytest.approx(means.tolist())
    assert torch.equal(run.model.head(points).argmax(1), (points - means).abs().argmin(1))  # never the third class
    assert run.model.body.weight.item() == pytest.approx(0.95)
    assert run.state(0)["head"]["head.bias"].tolist() == pytest.approx([0.8] * 3)


@pytest.mark.parametrize(("unseen", "models"), [("mean", 1), ("initial", 0)])
def test_under_fedproto_a_model_travels_only_for_unseen_sites_and_only_once(unseen, models):
    run = fit(shallow(ToyModel()), ToyData((4, 8)), callbacks=[FedProto(unseen=unseen)])
    assert [sent.site for sent in run.sent if sent.exchange == "own_model"] == [0, 1] * models
    assert "up/update" not in run.summary["bytes_by_kind"] and "seen/top1" in run.history[0]
    assert ["unseen/top1" in row for row in run.history] == [False, bool(models)]


def test_heterofl_by_hand():
    """Both clients put out 2: the narrow one doubles its one unit. Their gradients are −1, and 2 × −3."""
    data = Quadratics([3, 5], sizes=[1, 3])
    run = fit(Chain(hidden=2), data, callbacks=[HeteroFL([1, 0.5])], rounds=1, wire="fp32")
    for layer in (run.model.body, run.model.head):
        assert layer.weight.flatten().tolist() == pytest.approx([1 + (0.1 + 3 * 0.6) / 4, 1.1])
    narrow = run.trained()[1]
    assert [t.numel() for t in (*narrow.message["weights"].values(), *narrow.reply["update"].values())] == [1] * 4


def test_heterofl_at_full_width_is_fedavg():
    hetero, plain = (fit(shallow(ToyModel()), callbacks=c, participation=0.8) for c in ([HeteroFL([1.0])], []))
    assert_same_weights(hetero.model, plain.model)
    assert hetero.summary["bytes_by_kind"] == plain.summary["bytes_by_kind"]


def test_running_statistics_come_from_the_clients_of_full_width():
    hetero = fit(shallow(ToyModel()), ToyData((8, 6)), callbacks=[HeteroFL({"* 1": 0.5}), FedProx()], rounds=1)
    for name, change in hetero.trained()[0].reply["buffers"].items():
        start = shallow(ToyModel()).get_buffer(name)
        torch.testing.assert_close(hetero.model.get_buffer(name), start + change)
    assert not any(change.any() for change in hetero.trained()[1].reply["buffers"].values())


def test_the_slowest_clients_get_the_narrowest_models():
    clock = Clock(speed=[1, 4], bandwidth=1e9, latency=0)
    run = fit(Chain(hidden=2), Quadratics([3, 5]), callbacks=[HeteroFL([1, 0.5])], rounds=1, clock=clock)
    assert ["width" in sent.message for sent in run.trained()] == [True, False]
    assert run.summary["simulated_seconds"] == 0.5


def test_a_narrow_transformer_keeps_the_leading_part_of_each_head():
    model = nn.Sequential(VideoTransformer(3, 5, width=8, depth=1, heads=2), nn.Linear(8, 2))
    widths, whole = Widths(model, narrows=True), {name: own.clone() for name, own in model.named_parameters()}
    with widths.narrowed(model, 0.5):
        twin = nn.Sequential(VideoTransformer(3, 5, width=4, depth=1, heads=2), nn.Linear(4, 2))
        assert [own.shape for own in model.parameters()] == [own.shape for own in twin.parameters()]
        rows = [0, 1, 4, 5, 8, 9, 12, 13, 16, 17, 20, 21]
        assert torch.equal(model[0].blocks[0].qkv.weight, whole["0.blocks.0.qkv.weight"][rows, :4])
        assert model(torch.ones(7, 3, 5)).shape == (7, 2)
    torch.testing.assert_close(dict(model.named_parameters()), whole, rtol=0, atol=0)


class Rigid(Chain):
    def training_step(self, batch, batch_idx):
        return self.head(self.body(batch[0]).view(len(batch[0]), 2)).sum()


@pytest.mark.parametrize(
    ("model", "make", "message"),
    [
        (Quadratic, HeteroFL, "no hidden layer"),
        (lambda: Rigid(2), HeteroFL, "Rigid does not run with narrower layers"),
        (lambda: Chain(2).requires_grad_(False), HeteroFL, "train"),
        (Chain, lambda: HeteroFL([0.5]), "no client has the ratio 1"),
        (Chain, lambda: HeteroFL([1, 0]), "ratios must be in"),
        (Chain, lambda: HeteroFL({"north": 0.5}), "none of client 0, client 1 matches 'north'"),
        (Chain, FedProto, "FedProto works on embeddings"),
    ],
)
def test_mistakes_are_named(model, make, message):
    with pytest.raises(FedCVError, match=message):
        fit(model(), Quadratics([3, 5]), callbacks=[make()])


@pytest.mark.parametrize(
    "pair",
    [
        *((method, SampleDP) for method in (FedRep, FedProto, HeteroFL)),
        *((HeteroFL, other) for other in (ClientDP, SecureSum, MOON, FedPer)),
        *((FedProto, other) for other in (ClientDP, FedAdam, FedPer, TrainAlone)),
        (FedRep, FedPer),
    ],
)
def test_a_pair_that_cannot_work_is_refused(pair):
    with pytest.raises(FedCVError, match=r"cannot be combined with .+: .+"):
        Tapped(callbacks=[method() for method in pair])


def test_under_the_sites_default_policy():
    options = {"data": ToyData((12, 16)), "site_policy": SitePolicy()}
    for method in (FedRep, FedProto):
        run = fit(shallow(ToyModel()), callbacks=[method()], **options)
        assert run.summary["protection"] == ["secure_sum", "minimum_count"] and "unseen/top1" in run.summary["metrics"]
    with pytest.raises(Refusal, match=r"HeteroFL .* --allow single_replies"):
        fit(callbacks=[HeteroFL()], **options)


def test_fedrep_keeps_its_head_at_a_private_client():
    run = fit(Chain(), Quadratics([3, 5]), callbacks=[FedRep(), ClientDP()], rounds=1)
    assert "up/head" not in run.summary["bytes_by_kind"] and run.summary["privacy"]["unit"] == "client"
