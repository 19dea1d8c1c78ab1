"""FedPer, Ditto, FedSAM, FedNova and the simplest rivals; scores by client, and a client's own model."""

import csv
import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn

import fedcv
from callbacks import SLA, ClientDP, Ditto, FedAdam, FedNova, FedPer, FedSAM, Rivals, SecureSum, TrainAlone, VSNorm
from fedcv import FedCVError
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyData, ToyModel
from tests.cli.test_command import run, summary
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit


class Scored(Quadratic):
    def test_step(self, batch, batch_idx):
        self.log("w", self.w[0])


class Tested(Quadratics):
    __test__ = False

    def sites(self):
        return [fedcv.Site(s.name, s.train, s.samples, test=s.train, groups=("seen",)) for s in super().sites()]


def by_client(trained, name):
    return list(trained.summary["by_client"][name]["clients"].values())


def test_fedper_by_hand():
    class Headed(Quadratic):
        def __init__(self):
            super().__init__(lr=0.25)
            self.head = nn.Linear(1, 1, bias=False)
            nn.init.zeros_(self.head.weight)

        def training_step(self, batch, batch_idx):
            return ((self.w + self.head.weight - batch[1]) ** 2).mean() / 2

        def test_step(self, batch, batch_idx):
            self.log("head", self.head.weight)

    # Round 1 moves both weights by 1 and by 3, so w is 2. Then the errors are 1 and 7: w is 3, the heads 1.25 and 4.75.
    trained = fit(Headed(), Tested([4, 12]), callbacks=[FedPer(unseen="initial")], wire="fp32")
    assert (trained.model.w.item(), trained.model.head.weight.item()) == (3, 0)
    assert by_client(trained, "seen/head") == [1.25, 4.75] and by_client(trained, "global/seen/head") == [0, 0]
    assert not any("head.weight" in tensors for sent in trained.sent for tensors in sent.reply.values())
    assert "head.weight never left the clients" in trained.summary["remarks"]["local layers"]

    # By default the global head is their mean, which a secure sum gives too. A head that never trained is not in it.
    for others in ([], [SecureSum()]):
        trained = fit(Headed(), Tested([4, 12, 4, 12, 99]), callbacks=[FedPer(), NotTheLast(), *others], wire="fp32")
        assert trained.model.head.weight.item() == pytest.approx(3) and "local layers" not in trained.summary["remarks"]
    private = fit(Headed(), Tested([4, 12]), callbacks=[FedPer(), ClientDP()])
    assert private.model.head.weight.item() == 0 and "up/head" not in private.summary["bytes_by_kind"]


class NotTheLast(fedcv.Callback):
    def on_eligibility(self, server):
        server.exclude([max(server.samples)])


def test_ditto_by_hand():
    # From x = 0, v goes to 1 and 3, and x to 2. Then v's gradients are −3 + 2 (1 − 2) and −9 + 2 (3 − 2).
    trained = fit(Scored(lr=0.25), Tested([4, 12]), callbacks=[Ditto(pull=2)], wire="fp32")
    assert by_client(trained, "seen/w") == [2.25, 4.75] and by_client(trained, "global/seen/w") == [3.5, 3.5]
    found = trained.summary["by_client"]["seen/w"]
    assert (found["mean"], found["std"], found["worst_tenth"]) == (3.5, 1.25, 2.25)
    assert trained.summary["personal"] == ["seen"]


def test_fedsam_by_hand():
    # g = (−3, −4), so the point is (−0.3, −0.4), where the gradient is (−3.3, −4.4).
    trained = fit(Quadratic((0, 0)), Quadratics([[3, 4]]), rounds=1, callbacks=[FedSAM(0.5)], wire="fp32")
    assert trained.model.w.tolist() == pytest.approx([0.33, 0.44])


@pytest.mark.parametrize(
    ("options", "changes", "steps"),
    [
        ({}, (4, 7), (1, 3)),
        ({"momentum": 0.5}, (4, 10), (1, 1 + 1.5 + 1.75)),
        ({"momentum": 0.5, "nesterov": True}, (6, 8.875), (1.5, 1.5 + 1.75 + 1.875)),
        ({"optimizer": torch.optim.Adam, "betas": (0.0, 0.0)}, (0.5, 1.5), (1, 3)),
    ],
)
def test_fednova_by_hand(options, changes, steps):
    data = Quadratics([8, 8], sizes=[1, 3], batch_size=1)
    trained = fit(Quadratic(lr=0.5, **options), data, rounds=1, callbacks=[FedNova()], wire="fp32")
    normalised = changes[0] / steps[0] / 4 + 3 * changes[1] / steps[1] / 4
    assert trained.model.w.item() == pytest.approx((steps[0] + 3 * steps[1]) / 4 * normalised)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [1, 8])
@pytest.mark.parametrize(("callback", "tolerance"), [(FedSAM(0), 0), (FedNova(), 1e-6), (Ditto(), 0), (Rivals(), 0)])
def test_they_reduce_to_fedavg(callback, tolerance, stack):
    def train(*callbacks):
        model = ToyModel()
        options = {"rounds": 3, "local_steps": 3, "wire": "fp32", "stack_clients": stack, "enable_progress_bar": False}
        return model, fedcv.Trainer(callbacks=list(callbacks), **options).fit(model, ToyData((8,) * 4))

    (model, found), (plain, expected) = train(callback), train()
    assert_same_weights(model, plain, tolerance or 1e-6 * (stack > 1))
    assert found["bytes_by_kind"]["up/update"] == expected["bytes_by_kind"]["up/update"]


def test_the_rivals_by_hand():
    # FedAvg ends at 3.5. Alone, a client covers 7/16 of its way. Fine-tuning at half the rate covers an eighth.
    options = {"wire": "fp32", "callbacks": [Rivals(finetune_lr_scale=0.5)]}
    trained = fit(Scored(lr=0.25), Tested([4, 12]), **options)
    assert by_client(trained, "alone/seen/w") == [1.75, 5.25] and trained.summary["personal"] == []
    assert by_client(trained, "finetuned/seen/w") == [3.5625, 4.5625]
    alone = fit(Scored(lr=0.25), Tested([4, 12]), callbacks=[TrainAlone()])
    assert by_client(alone, "seen/w") == [1.75, 5.25] and "up/update" not in alone.summary["bytes_by_kind"]
    ending = fit(
        Scored(lr=0.25), Tested([4, 12]), lr_schedule="cosine", **options
    )  # its last rate is not fine-tuning's
    assert by_client(ending, "finetuned/seen/w")[0] == pytest.approx(7 / 8 * ending.model.w.item() + 4 / 8)


@pytest.mark.slow
def test_the_rivals_pass_the_check_and_training_alone_has_no_global_scores():
    check_callback(Rivals(), VSNorm(), rounds=2, evaluate_every=2, datamodule=ToyData((4, 6)))
    check_callback(TrainAlone(), rounds=2, evaluate_every=2, datamodule=ToyData((4, 6)))
    assert set(fit(callbacks=[TrainAlone()]).summary["metrics"]) == {"seen/loss", "seen/top1"}
    for other in (FedAdam(), SLA()):
        with pytest.raises(FedCVError, match="nothing is shared"):
            fit(callbacks=[TrainAlone(), other])


def test_the_worst_loss_is_the_highest():
    found = fit().summary["by_client"]["seen/loss"]
    assert found["worst_tenth"] == max(found["clients"].values()) and len(found["clients"]) == 5


def test_a_partitioner_gives_clients_samples_of_their_own_to_score():
    class Plain(LightningDataModule):
        def train_dataloader(self):
            return ToyData((40, 40)).train_dataloader()

    partitioner = fedcv.IID(4, test_fraction=0.25)
    for site in partitioner.clients(Plain(), 0, False):
        assert site.samples == 15 and not set(site.train.dataset.indices) & set(site.test.dataset.indices)
    assert len(by_client(fit(data=Plain(), partitioner=partitioner, callbacks=[Ditto()]), "seen/top1")) == 4


@pytest.mark.long
@pytest.mark.parametrize("method", ["ditto", "fedper", "alone"])
def test_a_clients_model_can_be_selected_and_is_the_one_that_was_scored(manifest, method, capsys):
    header, *rows = manifest.read_text().split()
    swapped = {"2,run": "2,sit", "2,sit": "2,run"}  # so that no one model suits all cameras
    rows = [next((row.replace(f",{a}", f",{b}") for a, b in swapped.items() if f",{a}" in row), row) for row in rows]
    manifest.write_text("\n".join([header, *rows]))
    Path("clips/own.csv").write_text("\n".join([header, *(row for row in rows if ",2," in row and "p4" in row)]))
    options = "--data.feature_frames 2 --model.width 8 --trainer.rounds 6 --data.test_subjects p4 --model.lr 0.03"
    assert run(f"fit --config clips --config method/{method} --data.path clips/clips.csv {options}") == 0
    assert "used its own model" in capsys.readouterr().out
    scored = summary("runs/1")["by_client"]["seen/top1"]["clients"]["camera 2"]
    labels = [row["label"] for row in csv.DictReader(Path("clips/own.csv").read_text().split())]
    assert fedcv.load_model("runs/1", client="camera 2").predict("clips/own.csv")["label"] == labels and scored == 1
    assert run("evaluate runs/1 clips/own.csv --json --client 0") == 0
    assert json.loads(capsys.readouterr().out)["top1"] < 0.5
    assert run("predict runs/1 clips/own.csv --client 2") == 2 and "could be camera 2" in capsys.readouterr().err
    assert run("predict runs/1 clips/own.csv --client lobby") == 2 and "'camera 1' (0)" in capsys.readouterr().err
    assert run("predict runs/1 clips/own.csv") == 2 * (method == "alone")
