"""The CUDA path, on a real device: make test-cuda. A test that needs an extra is skipped without it."""

import csv
import json
from itertools import product
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import fedcv
from callbacks import SLA, CVAlign, FedAvgM, Quantize, Scaffold, VSNorm
from fedcv.run.configs import shipped_configs
from fedcv.testing.toy import ToyData
from fedcv.video import FlowEncoder, ImageEncoder, MotionEncoder, VideoVAE
from tests.cli.test_command import run, summary
from tests.engine.every_algorithm import CASES, train, write_data
from tests.engine.test_samples import Clipped
from tests.engine.test_stacking import Net
from tests.helpers import assert_same_weights
from tests.video import trees

pytestmark = pytest.mark.slow

CLUSTERING = (
    "cca",
    "dsimvc",
    "energy",
    "fcuif",
    "feddmvc",
    "fmcsc",
    "h2",
    "hcp",
    "hfmvc",
    "kmeans",
    "linear",
    "proimp",
)
EXTRAS = {
    **dict.fromkeys(("dp_client", "dp_sample"), ("cryptography", "dp_accounting")),
    **dict.fromkeys(("secure_sum", "site_policy"), ("cryptography",)),
    "lora": ("peft",),
}


@pytest.fixture(autouse=True)
def gpu(request):
    if not request.config.getoption("cuda"):
        pytest.skip("needs a GPU: run make test-cuda")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU: PyTorch finds no CUDA device")


def fit(model, sizes=(24, 24, 22, 40), ckpt_path=None, **options):
    options = {"rounds": 3, "local_epochs": 2, "wire": "fp32", "accelerator": "cuda", **options}
    return model, fedcv.Trainer(enable_progress_bar=False, **options).fit(model, ToyData(sizes), ckpt_path)


def without_dropout():
    return Net(lambda net, x: F.layer_norm(x, (6,), net.first.bias + 1, net.second.bias), momentum=0.9)


@pytest.mark.parametrize("case", CASES)
def test_replayed_stacks_end_as_single_clients_do(case):
    write_data()
    (model, expected), (stacked, found) = (train(case, accelerator="cuda", stack_clients=n) for n in (1, 8))
    assert_same_weights(stacked, model, 2e-2 if case in ("Quantize", "all", "h2") else 1e-4)
    assert found["bytes_by_kind"] == expected["bytes_by_kind"]
    assert not found["unstacked"].keys() - {"gate"}
    assert case not in ("action", "reid") or not found["cuda_graphs"]["obstacle"]
    assert "PyTorch says" not in str(found["cuda_graphs"]["obstacle"])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_graph_gives_the_bits_that_its_code_gives_with_each_clients_own_dropout(precision):
    def noisy():
        return Net(lambda net, x: F.dropout(x, 0.3) + torch.rand(6, device=x.device), torch.optim.AdamW)

    (model, found), (plain, _) = (fit(noisy(), precision=precision, replay=replay) for replay in (True, False))
    assert found["cuda_graphs"]["replays"] > 10
    assert_same_weights(model, plain)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("sizes", [(24,), (24,) * 4])
@pytest.mark.parametrize("masked", [False, True])
def test_a_users_attention_is_graphed_alone_or_stacked(masked, sizes, precision):
    def attend(net, x):
        tokens = net.wide(x).unflatten(1, (32, 16))
        mask = torch.ones(32, 32, dtype=torch.bool, device=x.device).tril() if masked else None
        tokens = F.scaled_dot_product_attention(*[tokens[:, None]] * 3, attn_mask=mask)[:, 0]
        return x + net.attention(tokens).mean(1)[:, :6]

    model = Net(attend)
    model.wide, model.attention = nn.Linear(6, 512), nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    found = fit(model, sizes, precision=precision)[1]
    assert found["paths"] == {"train": "graphed"}, found["unstacked"]


def test_stacked_samples_get_their_own_clipped_gradients(capsys):
    assert_same_weights(*(fit(Net(), (8, 8), callbacks=[Clipped()], stack_clients=n)[0] for n in (1, 8)), 1e-4)
    assert "at a time" not in capsys.readouterr().err


def test_ridge_ignores_the_setting_for_tf32():
    write_data()
    exact = train("ridge", accelerator="cuda")[0]
    torch.set_float32_matmul_precision("high")
    try:
        assert_same_weights(train("ridge", accelerator="cuda")[0], exact, 1e-6)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_step_that_cannot_be_recorded_runs_as_code_and_leaves_the_generator_usable():
    def waiting():
        return Net(lambda net, x: F.dropout(x, 0.3) * torch.tensor([2.0], device=x.device))

    (model, found), (single, _) = (fit(waiting(), stack_clients=size) for size in (4, 1))
    assert not found["cuda_graphs"]["replays"] and not found["unstacked"]
    assert_same_weights(model, single, 1e-5)


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(first, then):
    options = {"callbacks": [Scaffold(), FedAvgM()], "keep_checkpoints": 3}
    whole, _ = fit(without_dropout(), accelerator=first, run_dir="run", **options)
    resumed, _ = fit(without_dropout(), ckpt_path="run/checkpoints/round-00001", accelerator=then, **options)
    assert_same_weights(resumed, whole, 1e-4)


def test_a_stack_that_runs_out_of_memory_is_halved_with_the_same_result(capsys):
    def greedy():
        return Net(lambda net, x: x + 0 * x.detach()[:1, :1].repeat(2**14, 2**14).sum())  # 1 GB for each client

    expected, _ = fit(greedy(), (8,) * 8, rounds=2, stack_clients=2)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3.5 * 2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        model, found = fit(greedy(), (8,) * 8, rounds=2, stack_clients=8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert found["stack_clients"] == 2 and "too small for a stack of 4" in capsys.readouterr().err
    assert_same_weights(model, expected, 1e-5)


def test_the_server_and_the_clients_state_are_on_the_gpu():
    class Watch(fedcv.Callback):
        any_device = True

        def on_round_end(self, server):
            assert all(tensor.is_cuda for tensor in server.weights.values())

        def on_train_start(self, client):
            assert client.round == 1 or all(t.is_cuda for t in client.state.stored["quantize_residual"].values())

    model, data, _ = CASES["FedAvg"]()
    callbacks = [VSNorm(), CVAlign(), SLA(), Quantize(), Watch()]
    assert fedcv.Trainer(rounds=2, accelerator="cuda", callbacks=callbacks).fit(model, data)["rounds"] == 2


def commands():
    """For each shipped method but finetune, which trains on pictures below."""
    clips = "--data.path clips --data.unseen_cameras [2] --data.feature_frames 4 --data.num_clients 4"
    network = f"--config clips {clips} --model.width 8 --model.depth 12 --trainer.rounds 3"
    people = f"--config reid {clips} --data.test_subjects 4-7 --data.sampled_tokens 2"
    views, found = "--config multiview --data.path views.npz --data.num_clients 4", {}
    for name in (name for name in shipped_configs() if name.startswith("method/") and name != "method/finetune"):
        clusters = name.removeprefix("method/").startswith(CLUSTERING)
        found[name] = f"{views if clusters else network} --config {name}"
        if clusters and not name.endswith(("cca", "kmeans", "hcp_imsc")):
            found[name] += " --model.hidden [16] --trainer.local_epochs 3 --trainer.rounds 5"
    found["method/ridge"] = f"--config clips {clips} --config method/ridge"
    found["reid"] = f"{people} --config method/fedcvu --model.depth 12 --trainer.rounds 2"
    found["reid with ridge"] = f"{people} --config method/ridge"
    return found


@pytest.mark.parametrize("method", commands())
def test_every_shipped_method_trains_in_bf16_and_predicts_on_both_devices(method, capsys):
    for library in EXTRAS.get(method.removeprefix("method/"), ()):
        pytest.importorskip(library)
    write_data()
    assert run(f"fit {commands()[method]} --trainer.accelerator cuda --trainer.precision bf16-mixed") == 0
    assert "differs" not in str(summary("runs/1")["unstacked"])
    if method in ("method/alone", "method/hcp_imsc"):  # they have no model for new data
        assert summary("runs/1")["metrics"]
        return
    path, tables = "views.npz" if "views.npz" in commands()[method] else "clips", []
    for device in ("cuda", "cpu"):
        assert run(f"predict runs/1 {path} --device {device} -o {device}.csv") == 0
        tables.append(list(csv.DictReader(Path(f"{device}.csv").read_text().splitlines())))
    answer = next(name for name in ("label", "cluster", "match_path", "rank") if name in tables[0][0])
    assert sum(a[answer] == b[answer] for a, b in zip(*tables, strict=True)) > 0.9 * len(tables[0])
    capsys.readouterr()
    assert run("test --config runs/1/config.yaml --json --trainer.accelerator cpu --trainer.precision 32-true") == 0
    assert json.loads(capsys.readouterr().out).keys() == summary("runs/1")["metrics"].keys()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "recipe", ["model/resnet18", "method/finetune --model.layers [1,2] --model.relight 0 --trainer.warmup_rounds 1"]
)
def test_a_backbone_learns_from_pixels(recipe, precision):
    pytest.importorskip("transformers")
    trees.image_model("resnet", "net")
    rows = ["path,camera,label"]
    for who, camera, take in product(range(8), range(3), range(3)):
        Image.fromarray(trees.picture(who, 32, 16)).save(path := f"{who}{camera}{take}.png")
        rows.append(f"{path},{camera},p{who}")
    Path("people.csv").write_text("\n".join(rows))
    data = "--data.path people.csv --data.encoder.frames 1 --data.encoder.size [32,16] --data.batch_size 8"
    data += " --data.unseen_cameras 2 --data.test_subjects p5,p6,p7"
    options = f"--model.backbone net --model.train_from 1 --trainer.rounds 6 --trainer.precision {precision}"
    assert run(f"fit --config reid --config {recipe} {data} {options} --trainer.accelerator cuda") == 0
    assert summary("runs/1")["metrics"]["unseen/mAP"] > 0.8 and "differs" not in str(summary("runs/1")["unstacked"])


@pytest.mark.parametrize(
    ("config", "path", "score"), [("nixmas", "nixmas", "unseen/top1"), ("bdgp", "multiview/BDGP.mat", "acc")]
)
def test_bf16_scores_as_fp32_does_on_real_data(config, path, score, real):
    command = f"fit --config {config} --data.path {real(path)} --trainer.accelerator cuda --trainer.precision"
    assert run(f"{command} 32-true") == run(f"{command} bf16-mixed") == 0
    assert summary("runs/2")["metrics"][score] == pytest.approx(summary("runs/1")["metrics"][score], abs=0.02)


@pytest.mark.parametrize("kind", ["flow", "motion", "image", "vae"])
def test_an_encoder_gives_the_cpus_latents(kind):
    shape = {"frames": 5, "size": (32, 16)}
    if kind == "image":
        pytest.importorskip("transformers")
        trees.image_model("dinov2", "model")
    elif kind == "vae":
        pytest.importorskip("diffusers")
        trees.vae("wan", "model")
    make = {
        "flow": lambda device: FlowEncoder(2, 2, (2, 2), (32, 16), device),
        "motion": lambda device: MotionEncoder(2, 2, (2, 2), (32, 16), device),
        "image": lambda device: ImageEncoder("model", device=device, **shape),
        "vae": lambda device: VideoVAE("model", device=device, **shape),
    }[kind]
    clips = torch.randint(256, (2, 5, 32, 16, 3), dtype=torch.uint8)
    with torch.no_grad():
        found, expected = (make(device).encode(clips) for device in ("cuda", "cpu"))
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-2, atol=1e-2)
