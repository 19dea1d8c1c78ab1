import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import norm

import fedcv
from callbacks import Calibrate, Ridge, VSNorm
from fedcv import FedCVError, Phase
from fedcv.cli import main
from fedcv.privacy import noise_for
from fedcv.storage.finished import FinishedRun
from fedcv.testing.toy import ToyModel
from fedcv.video import ActionClient, ClipDataModule
from tests.callbacks.test_ridge import solve, write
from tests.deploy.sites import SITES, weights, write_clips
from tests.deploy.test_protocol import deploy
from tests.helpers import Quadratic, Quadratics, assert_same_weights, fit
from tests.releases import record

RELEASE = Path(__file__).parents[1] / "releases/0.1.0"
SMALL = "--config=clips --model.width=8 --model.depth=1 --data.feature_frames=2 --data.test_subjects=p4"
SMALL += " --trainer.rounds=2 --trainer.local_epochs=1"


def run(name, path, *options):
    return main(["fit", *SMALL.split(), f"--data.path={path}", f"--trainer.run_dir={name}", *options])


def part(manifest, name, keep):
    header, *rows = manifest.read_text().splitlines()
    (path := manifest.with_name(f"{name}.csv")).write_text("\n".join([header, *filter(keep, rows)]))
    return path


def summary(name):
    return json.loads(Path(name, "summary.json").read_text())


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def test_any_module_goes_on_as_if_it_had_not_stopped():
    options = {"wire": "fp32", "rounds": 1}
    fit(Quadratic(lr=0.5), Quadratics([8, 8]), run_dir="first", **options)
    second = fit(Quadratic(lr=0.5), Quadratics([8, 8]), init_from="first/model.safetensors", **options)
    assert second.model.w.item() == 6 and second.summary["bytes_by_kind"]["down/first_model"] == 4
    with pytest.raises(FedCVError, match=r"w had the shape \[1\], and has \[2\]"):
        fit(Quadratic((0, 0)), Quadratics([[8, 8]]), init_from="first")
    with pytest.raises(FedCVError, match=r"Quadratic, and the model is a .*ToyModel"):
        fit(ToyModel(), init_from="first")


@pytest.mark.slow
def test_classes_and_cameras_keep_what_is_theirs_by_name(manifest, caplog):
    """The old model has run and wave on cameras 2 and 3. The new data has sit and wave on cameras 1 and 2."""
    method = "--config=method/calibrate", "--config=method/vs_norm"
    old = part(manifest, "old", lambda row: ",sit," not in row and ",1," not in row)
    new = part(manifest, "new", lambda row: ",run," not in row and ",3," not in row)
    assert run("old", old, *method, "--data.num_clients=4") == 0
    before = contents("old")
    assert run("new", new, *method, "--trainer.init_from=old", "--model.lr=1e-12") == 0
    assert contents("old") == before and "the label run, which the model knows" in caplog.text
    then, now = fedcv.load_model("old"), fedcv.load_model("new")
    assert now.classes == ["run", "sit", "wave"]
    torch.testing.assert_close(now.head.weight[::2], then.head.weight)
    torch.testing.assert_close((now.head.weight[1] - then.head.weight.mean(0)).norm(), torch.dist(*then.head.weight))
    torch.testing.assert_close({camera: now.cameras[camera] for camera in "23"}, then.cameras)
    assert not torch.allclose(now.cameras["1"]["mean"], then.camera_norm.mean, atol=1e-2)
    had, has, name = FinishedRun.of("old").local_tensors(), FinishedRun.of("new").local_tensors(), "backbone.norm.bias"
    own = (had["camera 2, client 1"][name] + had["camera 2, client 2"][name]) / 2
    torch.testing.assert_close((has["camera 2"][name], has["camera 1"][name]), (own, then.backbone.norm.bias))
    assert not torch.allclose(own, then.backbone.norm.bias)


def test_ridge_solves_with_the_old_weights_as_its_prior(manifest):
    def solve(path, name, **options):
        data = ClipDataModule(path, feature_frames=2, test_subjects="p4")
        phases, model = [Phase(train=False)], ActionClient(backbone="fixed", random_features=16)
        fit(model, data, rounds=1, phases=phases, callbacks=[Ridge("direct", 2.0)], run_dir=name, **options)
        return model, data, model.head.weight.T.double() / model.head.bias.sum()

    old, _, prior = solve(part(manifest, "old", lambda row: ",sit," not in row), "old")
    model, data, found = solve(manifest, "new", init_from="old")
    assert torch.equal(model.kernel.mean, old.kernel.mean)
    latents, labels = map(torch.cat, zip(*data.train_dataloader(), strict=True))
    features, targets = (x.double() - x.double().mean(0) for x in (model.kernel(latents), torch.eye(3)[labels]))
    prior = torch.stack([prior[:, 0], 0 * prior[:, 0], prior[:, 1]], 1)
    wanted = torch.linalg.solve(features.T @ features + 2 * torch.eye(22), features.T @ targets + 2 * prior)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "stores_means"), [(0, True), (1, True), (1, False)])
def test_ridge_learns_a_new_class_and_keeps_old_ones_whose_clips_are_gone(kept, stores_means):
    write(classes=5, noise=0.6)
    head, *rows = Path("clips/clips.csv").read_text().splitlines()

    def solved(name, chosen, **options):
        Path("clips/clips.csv").write_text(
            "\n".join([head, *(row for row in rows if chosen(*map(int, row.split(",")[1:])))])
        )
        return solve(module=ActionClient(backbone="fixed", random_features=256), run_dir=name, **options)

    old = solved("old", lambda camera, label, subject: label < 4).model
    assert old.class_means[1].tolist() == [24] * 4
    if not stores_means:  # as in the model of an earlier release
        old.class_means = ()
        fedcv.save_model(old, "old/model.safetensors")
    new = solved(
        "new", lambda camera, label, subject: label == 4 or subject >= 8 or camera + subject < kept, init_from="old"
    )
    assert new.scores["seen/top1"] > 0.9


@pytest.mark.slow
def test_what_does_not_fit_is_refused_by_name_and_the_old_run_is_safe(manifest, trained, capsys):
    assert run("old", manifest) == 0
    before = contents("old")
    manifest.with_name("other.csv").write_text(manifest.read_text().replace("wave", "Wave"))
    for options, cause in {
        "--model.width=16": "model.width was 8, and is 16",
        "--model.heads=2": "model.heads was 4, and is 2",
        "--config=method/ridge": "model.backbone was transformer, and is fixed",
        "--data.feature_frames=3": "frames was 2, and is 3",
        "--config=method/calibrate": "without method/calibrate",
        f"--data.path={manifest.with_name('other.csv')}": "'wave' at that model and 'Wave'",
        f"--trainer.init_from={trained / 'network'} --model.width=16": "FlowSummaryEncoder, and is none",
        "--trainer.init_from=nowhere": "trainer.init_from: nowhere is missing",
        "--trainer.run_dir=old --trainer.overwrite=true": "where trainer.init_from is",
        "--trainer.run_dir=old --trainer.overwrite=true --trainer.init_from=old/model.safetensors": "where trainer",
        "--ckpt_path=old": "Give one of the two",
    }.items():
        assert run("new", manifest, "--trainer.init_from=old", *options.split()) == 2
        assert cause in capsys.readouterr().err
    assert contents("old") == before


@pytest.mark.slow
@pytest.mark.long
def test_it_resumes_without_the_old_run_and_is_the_same_in_two_processes(manifest):
    method = "--config=method/vs_norm", "--trainer.lr_schedule=constant", "--trainer.stack_clients=1"
    assert run("old", part(manifest, "old", lambda row: ",sit," not in row and ",3," not in row), *method) == 0
    options = *method, f"--trainer.init_from={Path('old').absolute()}", "--trainer.participation=0.4"
    assert run("whole", part(manifest, "new", lambda row: ",run," not in row), *options, "--trainer.rounds=4") == 0
    assert run("half", manifest.with_name("new.csv"), *options, "--trainer.rounds=1") == 0
    shutil.rmtree("old")
    again = "fit --config=half/config.yaml --ckpt_path=last --trainer.rounds=4 --trainer.devices=2 --report=false"
    subprocess.run([sys.executable, "-m", "fedcv", *again.split()], check=True, capture_output=True)
    torch.testing.assert_close(weights("half"), weights("whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_real_sites_go_on_as_a_simulation_does():
    write_clips()

    def model():
        return ActionClient(width=8, depth=1)

    def data(path):
        return ClipDataModule(path, feature_frames=4, test_subjects="s2", calibration="test")

    def callbacks():
        return {"callbacks": [Calibrate(), VSNorm()], "stack_clients": 1}

    for name, sites, start in (("old", SITES[:1], None), ("new", SITES, "old")):
        real = {"rounds": 2, "run_dir": f"real-{name}", "init_from": start and f"real-{start}"}
        served = deploy(model, {s: data(f"{s}/data") for s in sites}, callbacks, None, data(None), **real)
        whole = data("whole" if start else "north/data")
        simulated = fit(model(), whole, run_dir=name, init_from=start, seed=0, **callbacks())
        assert_same_weights(served.model, simulated.model)
    assert served.summary["bytes_by_kind"] == simulated.summary["bytes_by_kind"] and served.model.num_classes == 8


@pytest.mark.slow
def test_a_spent_budget_is_carried_forward(manifest, capsys, caplog):
    ridge = "--config=method/ridge", "--model.random_features=16"

    def private(name, start, epsilon, *method, unit="sample"):
        budget = f"--config=method/dp_{unit}", f"--trainer.callbacks.epsilon={epsilon}"
        return run(name, manifest, *method, *budget, *[f"--trainer.init_from={start}"] * bool(start))

    assert private("one", None, 2, *ridge) == 0
    fedcv.save_model(fedcv.load_model("one"), "copy.safetensors")
    assert private("two", "copy.safetensors", 3, *ridge) == 0
    spent = summary("two")["privacy"]
    # The Gaussian mechanism's δ at that ε, in closed form (Balle and Wang, 2018).
    mu, epsilon = np.hypot(1 / noise_for(2, 1e-5), 1 / noise_for(3, 1e-5)), spent["epsilon"]
    delta = norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.9e-5 < delta <= spent["delta"] == 1e-5 and spent["run_epsilon"] == 3 and 3 < epsilon < 5
    assert private("three", "two", 1, *ridge) == 0 and summary("three")["privacy"]["epsilon"] > epsilon
    assert private("client", "one", 1, *ridge, unit="client") == 2 and "keep the unit" in capsys.readouterr().err
    assert run("open", manifest, *ridge, "--trainer.init_from=one") == 0 and "this run is not private" in caplog.text
    assert "privacy" not in summary("open")
    assert private("again", "open", 1, *ridge) == 0 and "not private" in summary("again")["remarks"]["privacy"]

    sampled = "--trainer.rounds=1", "--data.batch_size=64"
    assert private("sgd", None, 2, *sampled) == 0 and private("more", "sgd", 2, *sampled) == 0
    assert [summary("more")["privacy"][name] for name in ("epsilon", "delta")] == [4, 2e-5]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["action", "reid", "baselines", "h2_fast", "h2"])
def test_a_run_of_the_first_release_can_be_started_from(name):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    options = f"--config={name}/config.yaml", f"--trainer.init_from={name}", "--trainer.run_dir=next"
    assert main(["fit", *options, "--model.lr=1e-5"]) == 0
    key = {"h2": "joint.encoders.0.0.weight", "h2_fast": "encoders.0.0.weight"}.get(name, "backbone.embedding.weight")
    torch.testing.assert_close(weights("next")[key], weights(name)[key], atol=1e-2, rtol=0)


@pytest.mark.slow
def test_a_deployment_of_the_first_release_can_be_started_from():
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    Path("server/run").rename("earlier")
    assert record.deploy(f"--trainer.init_from={Path('earlier').absolute()}") == [0] * 3
    assert summary("server/run")["init_from"].endswith("earlier")
