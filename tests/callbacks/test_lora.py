"""Low-rank adapters: what trains, what travels, and the plain model that a run ends with."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedcv
from callbacks import FedPer, LoRA
from fedcv.data.policy import SitePolicy
from fedcv.storage.adapters import merged
from fedcv.testing.toy import ToyData
from tests.deploy.test_protocol import deploy
from tests.helpers import assert_same_weights, fit

pytestmark = pytest.mark.slow  # importing peft takes seconds
SIZES = (12, 20, 16)


class Net(fedcv.ClientModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        convolution = nn.Conv2d(1, 4, 3, padding=2, dilation=2, padding_mode="replicate")
        self.backbone = nn.Sequential(
            *(nn.Unflatten(1, (1, 2, 3)), convolution, nn.Flatten(), nn.Tanh()),
            *(nn.Linear(24, width), nn.Tanh(), nn.Linear(width, width)),
        )
        self.head = nn.Linear(width, 3)

    def loss(self, batch):
        return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def test_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class One(ToyData):
    def __init__(self, number):
        super().__init__(SIZES)
        self._number = number

    def sites(self):
        return [super().sites()[self._number]]


def run(model=None, *callbacks, ckpt_path=None, **options):
    options = {"wire": "fp32", "seed": 0, **options}
    return fit(model or Net(), ToyData(SIZES), ckpt_path, callbacks=[LoRA(rank=2), *callbacks], **options)


def loss_at(site, model):
    return model.eval().loss(next(iter(ToyData(SIZES).sites()[site].test))).item()


def test_the_global_layers_are_the_mean_of_the_clients_and_change_by_the_rank():
    trained = []

    class Watch(fedcv.Callback):
        def on_train_end(self, client):
            own = {name: tensor.detach().clone() for name, tensor in fedcv.model_tensors(client.model).items()}
            trained.append(merged(own, own))

    start, model = Net().state_dict(), run(None, Watch(), rounds=1).model
    assert model.state_dict().keys() == start.keys() and all(each.requires_grad for each in model.parameters())
    for name, tensor in model.state_dict().items():
        mean = sum(size * own[name] for size, own in zip(SIZES, trained, strict=True)) / sum(SIZES)
        torch.testing.assert_close(tensor, mean, rtol=0, atol=2e-7)
        change = (tensor - start[name]).view(len(tensor), -1)
        if name.startswith("backbone"):
            assert torch.linalg.matrix_rank(change, atol=1e-6) == (2 if name.endswith("weight") else 0)


def test_only_b_and_the_head_travel_and_are_written_in_each_round():
    width, done = 256, run(Net(256), run_dir="run", keep_checkpoints=2)
    values = 2 * (4 + width + width) + 3 * (width + 1)
    assert done.summary["bytes_by_kind"]["up/update"] == done.summary["bytes_by_kind"]["down/weights"] == 2 * 4 * values
    full = fit(Net(width), ToyData(SIZES), wire="fp32").summary["bytes_per_client"]
    assert done.summary["bytes_per_client"] < full / 20
    assert Path("run/checkpoints/round-00002/server.safetensors").stat().st_size < 4 * values + 10_000
    assert Path.samefile(*Path("run/checkpoints").glob("*/frozen-*"))


def test_a_run_resumes_and_its_stored_model_is_the_one_that_was_scored_and_the_start_of_another():
    whole = run(run_dir="run", keep_checkpoints=2)
    assert_same_weights(run(ckpt_path="run/checkpoints/round-00001").model, whole.model)
    assert_same_weights(stored := fedcv.load_model("run", Net), whole.model)
    assert loss_at(3, stored) == pytest.approx(whole.summary["metrics"]["unseen/loss"], abs=1e-6)
    assert torch.equal(
        run(init_from="run", rounds=1, lr_scale=1e-12).model.backbone[4].weight, stored.backbone[4].weight
    )


@pytest.mark.parametrize("personal", [False, True])
def test_real_sites_under_their_default_policy_build_the_same_adapters(personal):
    def options():
        return {"callbacks": [LoRA(rank=2), *[FedPer(["*.lora_B"])] * personal], "wire": "fp32", "rounds": 2}

    real = deploy(Net, {name: One(i) for i, name in enumerate("abcd")}, options, policy=SitePolicy(), run_dir="server")
    simulated = fit(Net(), ToyData(SIZES), seed=0, run_dir="run", **options())
    assert "down/frozen_weights" not in real.summary["bytes_by_kind"]
    assert_same_weights(real.model, simulated.model, 1e-5)
    assert_same_weights(fedcv.load_model("server", Net), real.model)
    at_site = fedcv.load_model(next(Path("b").glob("2*")), Net, "client 1")
    assert_same_weights(at_site, fedcv.load_model("run", Net, "client 1"), 1e-5)


def test_an_unseen_site_gets_the_mean_of_personal_adapters():
    done = run(None, FedPer(["*.lora_B"]), run_dir="run")
    own = [fedcv.load_model("run", Net, number) for number in range(3)]
    assert loss_at(1, own[1]) == pytest.approx(done.summary["by_client"]["seen/loss"]["clients"]["client 1"], abs=1e-6)
    mean = sum(size * model.backbone[1].weight for size, model in zip(SIZES, own, strict=True)) / sum(SIZES)
    torch.testing.assert_close(done.model.backbone[1].weight, mean)
    assert (mean - Net().backbone[1].weight).abs().max() > 1e-3
    again = run(None, FedPer(["*.lora_B"]), init_from="run", rounds=1, lr_scale=1e-12, run_dir="again")
    assert_same_weights(fedcv.load_model("again", Net, 1), again.model, 1e-7)  # they are not added a second time


def test_code_that_reads_a_layers_weight_gets_its_adapter_too():
    model, x, lora = Net(), torch.randn(2, 3, 8), LoRA()
    model.backbone = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    lora.adapt_model(model.eval())
    with torch.no_grad():
        model.backbone.linear1.lora_B["federated"].weight.normal_()
        adapted = model.backbone(x), model.backbone.linear1.weight
        lora.restore_model(model)
        torch.testing.assert_close((model.backbone(x), model.backbone.linear1.weight), adapted)


def test_which_layers_get_adapters():
    def trainable(prepare=lambda layers: None, **options):
        prepare((model := Net()).backbone)
        LoRA(**options).adapt_model(model)
        return {name.partition(".lora_B")[0] for name, each in model.named_parameters() if each.requires_grad}

    head, layers = {"head.weight", "head.bias"}, {"backbone.1", "backbone.4", "backbone.6"}
    assert trainable() == trainable(lambda body: body.requires_grad_(False)) == head | layers
    assert trainable(lambda body: body[1].requires_grad_(False)) == head | layers - {"backbone.1"}
    assert trainable(lambda body: body.append(body[6])) == head | layers - {"backbone.6"}
    assert trainable(layers=["*.4", "head"], train=["backbone.6.bias"]) == {"backbone.4", "head", "backbone.6.bias"}
    with pytest.raises(fedcv.FedCVError, match=r"nothing matches 'body' in layers.*backbone\.4"):
        trainable(layers=["body"])
    with pytest.raises(fedcv.FedCVError, match="no Linear or Conv2d layer"):
        trainable(train=["*"])


def test_without_peft_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(fedcv.FedCVError, match=r"fedcv\[lora\]"):
        run()
