"""Ridge regression and discriminant analysis from sums, against scikit-learn and SciPy on pooled data."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn import linear_model
from sklearn.metrics.pairwise import rbf_kernel

import fedcv
from callbacks import Calibrate, Discriminant, FedProx, Ridge
from fedcv import FedCVError, Phase
from fedcv.cli import main
from fedcv.testing import check_callback
from fedcv.video import ActionClient, ClipDataModule, ReIDClient, ReIDDataModule
from fedcv.video.models.kernel import KernelFeatures
from tests.deploy.test_protocol import deploy
from tests.helpers import Tapped, assert_same_weights, fit

FEATURES = 64


def write(
    change=lambda clip, camera, label: clip, classes=4, noise=1.5, camera_of=lambda camera, label: camera, subjects=12
):
    """Synthetic features of three cameras."""
    rng, rows = np.random.default_rng(0), ["path,camera,label,subject"]
    centres = rng.normal(size=(classes, 4, 6))
    Path("clips").mkdir(exist_ok=True)
    for camera, subject, label in np.ndindex(3, subjects, classes):
        clip = change(centres[label] + noise * rng.normal(size=(4, 6)), camera, label)
        np.save(f"clips/{camera}-{subject}-{label}.npy", clip)
        rows.append(f"{camera}-{subject}-{label}.npy,{camera_of(camera, label)},{label},{subject}")
    Path("clips/clips.csv").write_text("\n".join(rows))


def data(cls=ClipDataModule, **options):
    return cls("clips", **{"test_subjects": "8-11", "feature_frames": 4, **options})


def model(**options):
    return ActionClient(**{"backbone": "fixed", "random_features": FEATURES, **options})


def solve(*callbacks, module=None, clips=None, rounds=5, **options):
    clips, phases = clips or data(), [Phase(rounds=rounds, train=False)]
    run = fit(module or model(), clips, callbacks=list(callbacks or [Ridge()]), phases=phases, rounds=None, **options)
    run.clips, run.scores = clips, run.summary["metrics"]
    return run


def arrays(clips, part):
    latents, labels = clips._examples(getattr(clips.split, part))
    return torch.from_numpy(np.stack(latents)), labels


def error_against_scikit_learn(run):
    latents, labels = arrays(run.clips, "train")
    last, features = run.history[-1], run.model.kernel(latents).double().numpy()
    pooled = linear_model.Ridge(last["ridge/penalty"]).fit(features, np.eye(run.model.num_classes)[labels])
    tested = arrays(run.clips, "test")[0]
    ours = run.model(tested).detach().numpy() / last["ridge/sharpness"]
    return np.abs(ours - pooled.predict(run.model.kernel(tested).double().numpy())).max()


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["direct", "gradients"])
def test_every_partition_gives_scikit_learns_solution(solver):
    runs = []
    for camera_of, options in [
        (lambda camera, label: camera, {}),
        (lambda camera, label: camera, {"num_clients": 96 if solver == "direct" else 9}),  # as few as one clip each
        (lambda camera, label: label, {}),  # one class each
        (lambda camera, label: 0, {}),
    ]:
        write(camera_of=camera_of)
        rounds = 1 if solver == "direct" else 20
        runs.append(solve(Ridge(solver), clips=data(**options), rounds=rounds, wire="fp32", evaluate_every=99))
        assert error_against_scikit_learn(runs[-1]) < 1e-4
    runs.append(solve(Ridge(solver), rounds=rounds, pooled=True))
    for run in runs[1:]:
        assert_same_weights(run.model, runs[0].model, 2e-3)


@pytest.mark.slow
def test_conjugate_gradients_converge_and_rounding_costs_little():
    write()

    def error(rounds, wire="fp32"):
        return error_against_scikit_learn(solve(Ridge(penalty=0.1, steps=1), rounds=rounds, wire=wire))

    errors = [error(rounds) for rounds in (1, 4, 8, 20)]
    assert errors == sorted(errors, reverse=True) and errors[0] > 0.1 and errors[-1] < 1e-4
    assert error(20, "bf16") < 0.02


def test_the_features_approximate_the_gaussian_kernel():
    torch.manual_seed(0)
    clips = torch.randn(1, 1, 40) + torch.linspace(0, 2, 30)[:, None, None] * torch.randn(30, 1, 40)
    waves = KernelFeatures((1, 40), 8192, 1, None, None)(clips)[:, :8192]
    rows = (clips[:, 0] - clips.mean(2)) / clips.std(2, correction=0)
    assert np.abs((waves @ waves.T).numpy() - rbf_kernel(rows, gamma=1.5 / (2 * 40))).max() < 0.02


def test_the_features_are_the_same_in_every_version_and_for_a_mirror_image():
    clips, order = torch.arange(48.0).view(2, 4, 6).sin(), [1, 0, 2, 3, 5, 4]
    features = KernelFeatures((4, 6), 4, 0.7, order, None)
    assert features(clips)[0, :5].tolist() == pytest.approx([0.244, 0.0254, -0.4524, 0.5337, 0.0081], abs=1e-4)
    torch.testing.assert_close(features(clips[..., order]), features(clips))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda clip, camera, label: clip * 1e-6,
        lambda clip, camera, label: clip * 10.0 ** np.arange(-3, 9, 2) + 1e3 * 10.0 ** np.arange(-3, 9, 2),
    ],
)
def test_the_features_units_do_not_matter(change):
    write()
    plain = solve()
    write(change)
    assert solve().scores == pytest.approx(plain.scores, abs=0.07) and plain.scores["seen/top1"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda clip, camera, label: np.hstack([clip, np.full((4, 1), 1e6), np.zeros((4, 1))]),
        lambda clip, camera, label: np.random.default_rng(abs(int(clip.sum() * 1e6))).normal(3 * label, 1, (4, 6)),
    ],
    ids=["constant features", "only the level tells"],
)
def test_awkward_features(change):
    write(change, classes=2, noise=0.5)
    assert solve().scores["seen/top1"] == 1


def test_a_class_with_one_clip_is_learnt():
    write(noise=0.2)
    lines = Path("clips/clips.csv").read_text().splitlines()
    rare = [line for line in lines if line.split(",")[2] == "3" and int(line.split(",")[3]) < 8][1:]
    Path("clips/clips.csv").write_text("\n".join(line for line in lines if line not in rare))
    assert solve().scores["seen/top1"] == 1


@pytest.mark.parametrize("noise", [1.5, 3, 100])
def test_confidences_are_probabilities(noise):
    write(classes=12, noise=noise)
    run = solve(module=model(random_features=512))
    latents, labels = arrays(run.clips, "test")
    confidence, predicted = run.model(latents).softmax(1).max(1)
    assert confidence.mean().item() == pytest.approx((predicted == labels).float().mean().item(), abs=0.1)


def test_clips_without_labels_join_in_stages_and_end_as_if_they_were_labelled():
    write(noise=0.5)
    run = solve(Ridge("direct", 0.1), clips=data(unlabelled_cameras=[1, 2]), wire="fp32")
    counted = [0] * 5
    for sent in run.sent:
        if sent.exchange == "class_sums" and sent.round > 1:
            counted[sent.round - 1] += int(sent.reply["class_sums"]["counts"].sum())
    assert all(
        32 + share * 64 <= n <= 40 + share * 64 for n, share in zip(counted[1:], (0.4, 0.6, 0.8, 1), strict=True)
    )
    run.clips = data()
    run.clips.setup("fit")
    assert error_against_scikit_learn(run) < 1e-4


def test_calibration_removes_what_differs_between_cameras():
    write(lambda clip, camera, label: clip * 4.0**camera + 20 * camera * np.arange(6), noise=0.5)
    run = solve(Ridge(), Calibrate(), clips=data(unseen_cameras=2, calibration="test", num_clients=2))
    assert run.scores["unseen/top1"] == run.scores["seen/top1"] == 1 and run.scores["uncalibrated/top1"] < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("returns", [True, False])
def test_a_client_that_drops_out_is_in_every_sum_or_in_none(returns, monkeypatch):
    write()
    deliver = Tapped.deliver

    def lossy(self, call, messages):
        away = (call.round == 2 if returns else call.round >= 2) and call.exchange != "test"
        return ((site, reply) for site, reply in deliver(self, call, messages) if not (away and site == 2))

    monkeypatch.setattr(Tapped, "deliver", lossy)
    run = solve(rounds=20, wire="fp32", evaluate_every=99)
    if not returns:
        run.clips = data(only_cameras=[0, 1])
        run.clips.setup("fit")
    assert error_against_scikit_learn(run) < 1e-4


def scatters(latents, labels):
    rows, labels = latents.flatten(0, 1).double().numpy(), labels.repeat_interleave(latents.shape[1]).numpy()
    rows = (rows - rows.mean(0)) / rows.std(0)
    means = np.stack([rows[labels == label].mean(0) for label in labels])
    within = (rows - means).T @ (rows - means)
    return within + 0.5 * np.trace(within) / len(within) * np.eye(len(within)), means.T @ means


def test_discriminant_analysis_is_scipys_generalised_eigenproblem():
    write(classes=70, subjects=1)
    clips = data(ReIDDataModule, test_subjects="60-69", num_clients=9)
    run = solve(module=ReIDClient(backbone="fixed"), clips=clips, wire="fp32")
    latents, labels = arrays(clips, "train")
    ratios, directions = scipy.linalg.eigh(*scatters(latents, labels)[::-1])
    rows, tested = latents.flatten(0, 1), torch.from_numpy(np.stack(clips._values(clips.split.test)))
    embedded = ((tested.mean(1) - rows.mean(0)) / rows.std(0)).double().numpy() @ directions
    expected = torch.nn.functional.normalize(torch.tensor(embedded * np.maximum(ratios / (ratios + 0.6), 40 / 60)))
    found = run.model(tested).double()
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=1e-4, rtol=0)
    assert {sent.round for sent in run.sent if sent.exchange == "scatter"} == {1}


@pytest.mark.long
@pytest.mark.parametrize("reid", [False, True])
def test_check_callback(reid):
    write(classes=6)
    module = ReIDClient(backbone="fixed") if reid else model()
    options = {"test_subjects": "4-5"} if reid else {"unlabelled_cameras": 1}
    clips = data(ReIDDataModule if reid else ClipDataModule, calibration="test", **options)
    phases = [Phase(rounds=3, train=False)]
    check_callback(Calibrate(), Ridge(steps=2), model=module, datamodule=clips, phases=phases, rounds=3)


@pytest.mark.slow
def test_real_sites_reach_the_simulations_model():
    write()
    options = {"phases": [Phase(rounds=5, train=False)], "wire": "fp32"}
    sites = {f"site{camera}": data(only_cameras=camera, calibration="none") for camera in range(3)}
    server = ClipDataModule(test_subjects="8-11", feature_frames=4, calibration="none")
    run = deploy(model, sites, lambda: {"callbacks": [Calibrate(), Ridge()]}, server_data=server, **options)
    simulated = solve(Calibrate(), Ridge(), clips=data(calibration="none"), wire="fp32")
    assert_same_weights(run.model, simulated.model, 1e-5)


@pytest.mark.slow
def test_the_command_fits_tests_and_predicts(capsys):
    write(noise=0.5)
    options = "--data.path clips --data.unseen_cameras 2 --data.feature_frames 4 --trainer.run_dir run"
    assert main(["fit", "--config=clips", "--config=method/ridge", *options.split()]) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    capsys.readouterr()
    assert main(["test", "--config=run/config.yaml", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == summary["metrics"] and summary["metrics"]["unseen/top1"] == 1
    assert main(["predict", "run", "clips", "-o", "out.csv"]) == 0
    rows = list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert all(row["path"].endswith(f"-{row['label']}.npy") and float(row["confidence"]) > 0.5 for row in rows)
    assert fedcv.load_model("run").classes == list("0123")


def test_training_can_go_on_from_the_solution():
    write(noise=0.5)
    phases = [Phase(train=False), Phase()]
    run = fit(model(lr=1e-3), data(), callbacks=[Ridge(), FedProx()], phases=phases)
    assert run.history[1]["replies"] == 3 and run.summary["metrics"]["seen/top1"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: solve(module=model(random_features=10**9)), "model.random_features"),
        (lambda: solve(Ridge("direct"), module=model(random_features=20_000)), "use gradients"),
        (lambda: solve(module=ActionClient(depth=1)), "backbone fixed"),
        (lambda: solve(Discriminant()), "needs a ReIDClient"),
        (lambda: solve(Ridge(), FedProx()), "FedProx acts on training"),
        (lambda: fit(model(), data(), callbacks=[Ridge()]), "rounds without training"),
        (lambda: (write(lambda clip, *_: clip * 0 + 7), solve()), "Every feature is constant"),
        (lambda: (write(lambda clip, *_: clip * np.nan), solve()), "NaN or infinity"),
        (
            lambda: (
                write(lambda clip, *_: np.tile(clip, 2001), classes=4),
                solve(module=ReIDClient(backbone="fixed"), clips=data(ReIDDataModule, test_subjects="2-3")),
            ),
            "data.encoder",
        ),
    ],
)
def test_mistakes(attempt, cause):
    write()
    with pytest.raises(FedCVError, match=cause):
        attempt()


def test_nixmas(nixmas):
    """Two cameras only, to keep the encoding short."""
    options = f"--data.path={nixmas} --data.only_cameras=1,4 --data.unseen_cameras=4 --trainer.run_dir=run"
    assert main(["fit", "--config=nixmas", "--config=method/ridge", "--data.num_clients=4", *options.split()]) == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["metrics"]["unseen/top1"] > 0.75 and summary["bytes_per_client"] < 2e6
