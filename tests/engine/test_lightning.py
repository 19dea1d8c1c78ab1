"""Modules and data modules that were written for Lightning's own Trainer."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from torchmetrics.classification import BinaryAUROC, BinaryF1Score

import fedcv
from callbacks import MOON, CVAlign
from fedcv import IID, ByGroup, Dirichlet, FedCVError
from tests.helpers import assert_same_weights, fit


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1), nn.Flatten(0))
        self.f1, self.auroc = BinaryF1Score(), BinaryAUROC()

    def training_step(self, batch, batch_idx):
        loss = F.binary_cross_entropy_with_logits(self.net(batch[0]), batch[1].float())
        self.log("train_loss", loss, prog_bar=True, on_step=True)
        return loss

    def validation_step(self, batch, batch_idx):
        scores = self.net(batch[0]).sigmoid()
        self.f1(scores, batch[1])
        self.auroc.update(scores, batch[1])
        self.log_dict({"f1": self.f1, "auroc": self.auroc, "positives": batch[1].float().mean()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


class Points(pl.LightningDataModule):
    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(90, 4, generator=generator)
        self.y = (self.x[:, 0] + 0.5 * torch.randn(90, generator=generator) > 0).long()

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.x[:60], self.y[:60], torch.arange(60) % 3), batch_size=10)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.x[60:], self.y[60:]), batch_size=7)


def with_methods(base, **methods):
    return type(base.__name__, (base,), methods)()


def lightning_fit(model, epochs):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(max_epochs=epochs, accelerator="cpu", limit_val_batches=0, **quiet).fit(model, Points())
    return model


def by_epoch(self):
    optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-3)
    return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def by_step(self):
    optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("configure", [Classifier.configure_optimizers, by_epoch, by_step])
def test_one_client_trains_as_lightning_does(configure):
    ours, theirs = (with_methods(Classifier, configure_optimizers=configure) for _ in range(2))
    fit(ours, Points(), rounds=3, local_epochs=2, partitioner=IID(1), wire="fp32", keep_optimizer_state=True)
    assert_same_weights(ours, lightning_fit(theirs, 6), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_hooks_fire_in_lightnings_order():
    calls = []
    hooks = ["on_fit_start", "on_fit_end", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
    hooks += [f"on_train_{what}{edge}" for what in ("", "epoch_", "batch_") for edge in ("start", "end")]
    methods = {
        hook: lambda self, *_, hook=hook: calls.append((hook, self.current_epoch, self.global_step)) for hook in hooks
    }
    lightning_fit(with_methods(Classifier, **methods), 2)
    expected, calls[:] = list(calls), []
    fit(with_methods(Classifier, **methods), Points(), rounds=1, local_epochs=2, partitioner=IID(1))
    assert calls[:-1] == expected[:-1] and calls[-1][0] == "on_fit_end"


# Under stronger skew each client has one class, and BatchNorm takes the difference between the classes away.
@pytest.mark.parametrize("partitioner", [IID(3), Dirichlet(3, alpha=5), ByGroup(key=2)])
def test_an_ordinary_module_and_data_module_federate(partitioner):
    run = fit(Classifier(), Points(), rounds=8, local_epochs=4, partitioner=partitioner)
    assert run.summary["clients"] == 3
    assert run.summary["metrics"]["val/auroc"] > 0.8
    assert run.history[-1]["train/train_loss"] < run.history[0]["train/train_loss"]


def test_metrics_are_merged_by_state_and_not_by_averaging_sites():
    class Spread(fedcv.FederatedDataModule, Points):
        def sites(self):
            parts = [TensorDataset(self.x[a:b], self.y[a:b]) for a, b in ((60, 64), (64, 90))]
            judges = [fedcv.Site("judge", validate=DataLoader(part, 7)) for part in parts]
            return [fedcv.Site("client", self.train_dataloader(), 60), *judges]

    run = fit(Classifier(), data := Spread(), wire="fp32")
    scores, labels = run.model.eval().net(data.x[60:]).sigmoid().detach(), data.y[60:]
    expected = {"auroc": roc_auc_score(labels, scores), "f1": f1_score(labels, scores > 0.5)}
    expected["positives"] = labels.float().mean().item()
    assert run.summary["metrics"] == pytest.approx({f"val/{name}": value for name, value in expected.items()})


def test_a_module_may_bring_its_own_data_skip_batches_and_freeze_layers():
    data = Points()
    data.setup("fit")

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 0 else Classifier.training_step(self, batch, batch_idx)

    model = with_methods(Classifier, training_step=training_step, train_dataloader=lambda _: data.train_dataloader())
    model.net[0].requires_grad_(False)
    model.net[1].eval()
    fedcv.Trainer(rounds=2, partitioner=IID(2), enable_progress_bar=False).fit(model)
    assert torch.equal(model.net[0].weight, Classifier().net[0].weight)
    assert model.net[1].num_batches_tracked == 0
    assert not torch.equal(model.net[3].weight, Classifier().net[3].weight)


def test_batchnorm_never_meets_a_lone_last_sample():
    sizes = []
    model = with_methods(Classifier, on_train_batch_start=lambda self, batch, index: sizes.append(len(batch[0])))
    fit(model, Points(), rounds=1, partitioner=ByGroup(groups=[0] * 21 + [1] * 39))
    assert sizes == [10, 11, 10, 10, 10, 9]


def sgd(self):
    return torch.optim.SGD(self.parameters(), lr=0.1)


def plateau(self):
    return {"optimizer": (optimizer := sgd(self)), "lr_scheduler": lr_scheduler.ReduceLROnPlateau(optimizer)}


def weighted(self):
    return DataLoader(TensorDataset(self.x, self.y), 10, sampler=WeightedRandomSampler([1] * 90, 90))


@pytest.mark.parametrize(
    ("module", "data", "options", "message"),
    [
        ({"automatic_optimization": False}, {}, {}, "manual optimisation"),
        ({"optimizer_step": lambda *_: None}, {}, {}, "Classifier.optimizer_step is not supported"),
        ({"on_save_checkpoint": lambda *_: None}, {}, {}, "on_save_checkpoint"),
        ({"configure_callbacks": lambda _: []}, {}, {}, "configure_callbacks"),
        ({"configure_optimizers": lambda self: [sgd(self), sgd(self)]}, {}, {}, "More than one optimiser"),
        ({"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}, {}, {}, "LBFGS"),
        ({"configure_optimizers": plateau}, {}, {}, "ReduceLROnPlateau"),
        ({"configure_optimizers": by_epoch}, {}, {"lr_schedule": "cosine"}, "keep one of them"),
        ({"on_train_start": lambda self: self.trainer.callback_metrics}, {}, {}, "self.trainer.callback_metrics"),
        ({"on_train_start": lambda self: self.trainer.strategy}, {}, {}, "self.trainer.strategy"),
        ({"on_train_start": lambda self: setattr(self.trainer, "should_stop", True)}, {}, {}, "should_stop"),
        ({"on_train_start": lambda self: self.logger.log_metrics({})}, {}, {}, "self.logger"),
        ({"on_train_start": lambda self: self.log("x", 1, reduce_fx="sum")}, {}, {}, "reduce_fx"),
        ({"on_train_batch_start": lambda *_: -1}, {}, {}, "on_train_batch_start"),
        ({}, {"train_dataloader": weighted}, {}, "its own sampler"),
        ({}, {"val_dataloader": lambda self: [Points.val_dataloader(self)] * 2}, {}, "More than one loader"),
        ({}, {"state_dict": lambda _: {"a": 1}}, {}, "Points.state_dict"),
        ({}, {}, {"callbacks": [pl.callbacks.EarlyStopping("f1")]}, "Lightning's own callbacks"),
        ({}, {}, {"callbacks": [MOON()]}, "MOON works on embeddings, and Classifier has no embed"),
        ({}, {}, {"callbacks": [CVAlign()]}, "CVAlign works on embeddings"),
        ({"embed": nn.Linear(1, 1)}, {}, {"callbacks": [MOON()]}, "has no embed"),
        ({}, {}, {"partitioner": ByGroup(groups=[0] + [1] * 59)}, "client 0 has a batch of one sample"),
        ({}, {}, {"partitioner": None}, "Set trainer.partitioner"),
        ({}, {}, {"partitioner": IID(61)}, "61 clients need"),
        ({}, {}, {"partitioner": ByGroup(key=0)}, "no single value at key 0"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(module, data, options, message):
    with pytest.raises(FedCVError, match=message):
        fit(with_methods(Classifier, **module), with_methods(Points, **data), **{"partitioner": IID(2), **options})


@pytest.mark.parametrize("seed", range(5))
def test_partitions_use_every_sample_once(seed):
    rng = np.random.default_rng(seed)
    samples = [{"label": rng.integers(4), "site": "abc"[rng.integers(3)]} for _ in range(rng.integers(30, 90))]
    for partitioner in (IID(7), Dirichlet(7, 0.01, key="label", min_samples=4), ByGroup(key="site")):
        shares = partitioner.split(samples, rng)
        assert sorted(np.concatenate(shares)) == list(range(len(samples)))
        assert min(map(len, shares)) >= 4
    assert [{samples[i]["site"] for i in share} for share in shares] == [{"a"}, {"b"}, {"c"}]
    assert all(map(np.array_equal, shares, ByGroup(groups=[s["site"] for s in samples]).split(samples, rng)))


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_distributions_variance(alpha):
    samples = [(0, label) for label in range(200) for _ in range(200)]
    shares = Dirichlet(5, alpha).split(samples, np.random.default_rng(0))
    proportions = np.array([np.bincount(share // 200, minlength=200) for share in shares]) / 200
    assert proportions.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)
