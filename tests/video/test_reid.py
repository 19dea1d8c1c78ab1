import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import fedcv
from callbacks import Calibrate, VSNorm
from fedcv import FedCVError
from fedcv.run.configs import find_config, read_config
from fedcv.testing import check_callback
from fedcv.testing.toy import ToyModel
from fedcv.video import ActionClient, ClipDataModule, MotionEncoder, ReIDClient, ReIDDataModule
from fedcv.video.camera_norm import measure, merge
from fedcv.video.data.tracklets import IdentityBatches
from tests.cli.test_command import METHODS, run, summary
from tests.clust.test_command import rows
from tests.helpers import assert_same_weights, fit
from tests.video import trees


@pytest.fixture
def people():
    """Synthetic features of 24 people. Each camera has its own offset, and four dimensions are mostly noise."""
    rng, lines = np.random.default_rng(0), ["path,camera,label"]
    looks, offsets = rng.normal(size=(24, 16)), 4 * rng.normal(size=(3, 16))
    nuisance = np.linalg.qr(rng.normal(size=(16, 4)))[0].T
    Path("people").mkdir()
    for person, camera in np.ndindex(24, 3):
        if (person + camera) % 12 or person >= 12:  # some people are seen by one training camera only
            noise = (3 * rng.normal(size=(8, 4)) + 2 * rng.normal(size=4)) @ nuisance
            np.save(f"people/{person}-{camera}.npy", looks[person] + offsets[camera] + noise)
            lines.append(f"{person}-{camera}.npy,{camera + 1},{person + 1}")
    Path("people/clips.csv").write_text("\n".join(lines))
    return "people"


def data(**options):
    defaults = {"unseen_cameras": 3, "test_subjects": "13-24", "feature_frames": 8, "sampled_tokens": 1}
    return ReIDDataModule(path="people", **defaults | {"calibration": "test"} | options)


def model(**options):
    torch.manual_seed(0)
    return ReIDClient(**{"width": 8, "depth": 1, "lr": 0.03, "loss_weights": {"compactness": 10}} | options)


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
def test_training_beats_the_frozen_features_and_calibration_beats_none(people, pooled):
    frozen, trained = (
        fit(model(lr=lr), data(), callbacks=[Calibrate()], rounds=rounds, local_epochs=2, pooled=pooled).summary
        for lr, rounds in ((0, 1), (0.03, 6))
    )
    scores = trained["metrics"]
    assert scores["unseen/mAP"] > max(frozen["metrics"]["unseen/mAP"], scores["uncalibrated/mAP"]) + 0.15
    assert (scores["unseen/queries"], scores["seen/queries"]) == (12, 24) and "test clips" in trained["remarks"][
        "calibration"
    ]


@pytest.mark.slow
def test_calibrating_on_other_people_or_not_at_all(people):
    scores = {
        how: fit(model(lr=0), data(calibration=how), callbacks=[Calibrate()], rounds=1).summary["metrics"]
        for how in ("test", "others", "none")
    }
    assert scores["none"]["unseen/mAP"] == scores["test"]["uncalibrated/mAP"] == scores["others"]["uncalibrated/mAP"]
    assert scores["none"]["unseen/mAP"] < scores["others"]["unseen/mAP"] != scores["test"]["unseen/mAP"]


PRIVATE = ["method/dp_client", "method/dp_sample", "method/secure_sum"]
UNCALIBRATED = "--trainer.callbacks [] --data.calibration null"


def command(overlays):
    options = "--data.unseen_cameras 3 --data.num_clients 4 --model.width 8 --model.heads 1 --trainer.rounds 2"
    return run(f"fit --config reid {overlays} --data.path people --trainer.local_epochs 1 {options}")


# The config has the first, the second is for actions, and test_backbone has the third.
# The others differ from one that is here only on the server.
NOTHING_NEW = {
    f"method/{name}"
    for name in [
        "calibrate",
        "labels_first",
        "finetune",
        "fedadagrad",
        "fedyogi",
        "fedavgm",
        "krum",
        "trimmed_mean",
        "fednova",
        "global_scores",
    ]
}


FOR_CLASSIFIERS = {"method/fedproto": "FedProto is for classifiers", "method/heterofl": "cannot tell how to narrow"}


@pytest.mark.parametrize("method", FOR_CLASSIFIERS)
def test_an_overlay_for_classifiers_is_refused(people, method, capsys):
    assert command(f"--config {method}") == 2 and FOR_CLASSIFIERS[method] in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("method", sorted(set(METHODS) - NOTHING_NEW - set(PRIVATE) - FOR_CLASSIFIERS.keys()))
def test_every_overlay_trains(people, method):
    assert command(f"--config {method}") == 0
    assert summary("runs/1")["metrics"]["seen/mAP" if method == "method/alone" else "unseen/mAP"] > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["method/dp_client", "method/dp_sample"])
def test_privacy_refuses_calibration_by_name(people, method, capsys):
    assert command(f"--config {method}") != 0
    assert "Calibrate" in capsys.readouterr().err


@pytest.mark.slow
def test_without_calibration_it_trains_under_a_secure_sum_and_with_client_privacy(people):
    for overlay in ("", "--config method/secure_sum", "--config method/dp_client"):
        assert command(f"{UNCALIBRATED} {overlay}") == 0
    plain, secure, private = (summary(f"runs/{number}") for number in (1, 2, 3))
    assert secure["metrics"]["unseen/mAP"] == pytest.approx(plain["metrics"]["unseen/mAP"], abs=0.02)
    assert 0 < private["privacy"]["epsilon"] <= 8


def test_a_client_leaves_alone_the_identities_that_it_never_sees(people):
    run = fit(model(), data(num_clients=4), callbacks=[Calibrate()], rounds=1)
    moved = [sent.reply["update"]["identities"].any(1) for sent in run.trained()]
    assert [int(rows.sum()) for rows in moved] == [6, 5, 6, 5] and not (moved[0] & moved[1]).any()
    assert not any("camera_norm" in name for sent in run.trained() for part in sent.reply.values() for name in part)
    assert len([sent for sent in run.sent if sent.exchange == "camera_norm"]) == 4


@pytest.mark.slow
def test_local_identities_train_alike_whatever_each_camera_calls_its_people(people):
    def train():
        return fit(model(), data(identities="local"), callbacks=[Calibrate()], rounds=1).model

    linked, manifest = train(), Path("people/clips.csv")
    assert len(linked.classes) == 22 and linked.classes[0] == "camera 1, person 1"
    manifest.write_text(re.sub(r",2,(\d|1[012])$", lambda m: f",2,{13 - int(m[1])}", manifest.read_text(), flags=re.M))
    assert_same_weights(linked, train())


def test_local_identities_are_scored_only_if_they_are_named_as_held_out(people):
    (source := data(identities="local", test_subjects=None, unseen_cameras=None)).setup("fit")
    assert (len(source.split.train), source.split.test) == (69, [])
    with pytest.raises(FedCVError, match="an unseen camera can be scored only on people whose labels are the same"):
        data(identities="local", test_subjects=None).setup("fit")
    with pytest.raises(FedCVError, match="would push apart"):
        model(batch_softmax=False).build_once(source.describe())


def test_calibrate_passes_the_check(people):
    check_callback(Calibrate(), VSNorm(), model=model(), datamodule=data(num_clients=3), rounds=2)


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[1] * 7, [9, 1, 2, 5, 1], [30, 1], [3]])
@pytest.mark.parametrize("length", [1, 3, 10])
def test_batches_are_balanced_and_draws_span_the_tracklet(counts, length):
    torch.manual_seed(0)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    latents = [np.array([[row, token] for token in range(length)]) for row in range(len(labels))]
    loader = IdentityBatches(latents, labels, identities=3, instances=2, tokens=4)
    for epoch in (epochs := [list(loader) for _ in range(20)]):
        assert len(epoch) == len(loader)
        assert {int(row) for drawn, _ in epoch for row in drawn[:, 0, 0]} == set(range(len(labels)))
        for drawn, names in epoch:
            assert list(Counter(names.tolist()).values()) == [2] * min(3, len(counts))
            assert (labels[drawn[:, 0, 0]] == names).all() and (drawn[..., 1].diff() > 0).all()
    assert {int(t) for epoch in epochs for drawn, _ in epoch for t in drawn[..., 1].flatten()} == set(range(length))


@pytest.mark.parametrize(("protocol", "gallery"), [("official", 24), ("torchreid", 15)])
def test_the_galleries_of_the_two_protocols(protocol, gallery):
    encoder = MotionEncoder(1, 1, (2, 2), (16, 16))
    clips = ReIDDataModule(trees.mars(), protocol=protocol, unseen_cameras=[5, 6], encoder=encoder)
    clips.setup("fit")
    batches = [batch for site in clips.sites() for batch in site.test]
    assert [sum(int(batch[column][:, 0].sum()) for batch in batches) for column in (3, 4)] == [6, gallery]


def test_merged_norms_equal_those_of_all_clips():
    one, other = torch.randn(5, 3, 4) + 2, 3 * torch.randn(2, 3, 4)
    rows = torch.cat([one, other]).flatten(0, 1)
    expected = {"mean": rows.mean(0), "scale": rows.std(0, correction=0)}
    torch.testing.assert_close(merge([measure([one]), measure([other])], [5, 2]), expected)
    torch.testing.assert_close(measure([one, other]), expected)


@pytest.mark.slow
def test_calibrate_and_predict_repeat_the_runs_scores(people, capsys):
    trained = fit(model(), data(), callbacks=[Calibrate()], rounds=4, local_epochs=2, run_dir="run", wire="fp32")
    Path("people/new.tsv").write_text("path\n" + "".join(f"{person}-2.npy\n" for person in range(12, 24)))
    gallery = [f"{person}-{camera}.npy,{camera + 1},{person + 1}\n" for person in range(12, 24) for camera in (0, 1)]
    Path("people/gallery.csv").write_text("path,camera,label\n" + "".join(gallery))

    def first_right(source):
        capsys.readouterr()
        assert run(f"predict {source} people/new.tsv --camera door --gallery people/gallery.csv --top 1") == 0
        printed = capsys.readouterr()
        hits = [int(Path(row["path"]).stem[:2]) + 1 == int(row["match_label"]) for row in rows(printed.out)]
        return pytest.approx(np.mean(hits)), "door is not calibrated" in printed.err

    assert run("calibrate run people/new.tsv --camera door") == 0
    assert run("calibrate run people/new.tsv --camera door") == 2  # it would replace the first
    assert first_right("run") == (trained.summary["metrics"]["uncalibrated/cmc1"], True)
    assert first_right("run/calibrated.safetensors") == (trained.summary["metrics"]["unseen/cmc1"], False)

    loaded = fedcv.load_model("run/calibrated.safetensors")
    assert set(loaded.cameras) == {"1", "2", "door"} and loaded.classes == [str(number) for number in range(1, 13)]
    among = loaded.predict("people/gallery.csv", top=99)
    assert len(among["path"]) == 24 * 23 and all(map(str.__ne__, among["path"], among["match_path"]))


@pytest.mark.slow
def test_an_action_model_loads_with_its_encoder_and_classes(capsys):
    clips = ClipDataModule(trees.mcad(), encoder=MotionEncoder(2, 1, (2, 2), (16, 16)))
    trained = fit(ActionClient(width=8, depth=1), clips, run_dir="run").model
    loaded = fedcv.load_model("run")
    assert loaded.classes == ["A01", "A02"] and (loaded.encoder.frames, list(loaded.encoder.grid)) == (3, [2, 2])
    assert loaded.predict("mcad") == trained.predict("mcad") and not loaded.training
    loaded.encoder = MotionEncoder()
    with pytest.raises(FedCVError, match="not the one that the model trained on"):
        loaded.predict("mcad")
    mistakes = {"calibrate run mcad": "method/calibrate", "predict run mcad --gallery mcad": "--gallery does not apply"}
    for command, cause in (mistakes | {"predict mcad mcad": "no finished run"}).items():
        assert run(command) == 2 and cause in capsys.readouterr().err


def test_a_model_file_cannot_name_foreign_code():
    fit(type("Own", (ToyModel,), {"__module__": "mine"})(), run_dir="run")
    with pytest.raises(FedCVError, match="not fedcv's"):
        fedcv.load_model("run")


def test_mistakes(people):
    Path("people/alone.csv").write_text("path,camera,label\n" + "".join(f"{p}-1.npy,1,{p}\n" for p in range(10)))
    with pytest.raises(FedCVError, match="No test query can be scored"):
        fit(model(), ReIDDataModule(path="people/alone.csv"))
    with pytest.raises(FedCVError, match="needs camera calibration"):
        fit(model(), data())
    with pytest.raises(FedCVError, match=r"set data\.calibration"):
        fit(model(), data(calibration=None), callbacks=[Calibrate()])
    with pytest.raises(FedCVError, match="ReIDClient"):
        fit(ActionClient(), data(calibration=None))


def test_the_mars_preset_has_cross_entropy_over_all_identities_and_no_triplets():
    model = ReIDClient(**read_config(find_config("mars"))["model"]["init_args"], width=8, depth=1)
    model.build({"classes": list("abcde"), "latent_shape": [2, 4], "protocol": "official"})
    embedding, labels = torch.nn.functional.normalize(torch.randn(4, 512)), torch.tensor([1, 1, 3, 3])
    logits = embedding @ torch.nn.functional.normalize(model.identities).T / 0.1
    terms = model.loss_terms(None, embedding, labels)
    assert list(terms) == ["cross_entropy"]
    torch.testing.assert_close(terms["cross_entropy"], torch.nn.functional.cross_entropy(logits, labels))
