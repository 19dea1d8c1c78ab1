import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

from callbacks import SLA, CVAlign, VSNorm
from fedcv import FedCVError
from fedcv.run.configs import find_config, read_config
from fedcv.video import ActionClient, ClipDataModule, SyntheticClips
from fedcv.video.data.splits import split_clips
from fedcv.video.io.manifest import read_manifest
from tests.helpers import fit


def small(**options):
    return ActionClient(**{"width": 16, "depth": 2, "lr": 0.01, **options})


def data(manifest, **options):
    return ClipDataModule(manifest, **{"unseen_cameras": [3], "test_subjects": ["p4"], "feature_frames": 4, **options})


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["layer", "rms", "batch", "group"])
def test_vs_norm_learns_with_every_type_of_norm(manifest, norm):
    run = fit(
        small(norm=norm), data(manifest, num_clients=4), rounds=6, local_epochs=2, callbacks=[VSNorm(), CVAlign()]
    )
    assert run.summary["metrics"]["unseen/top1"] == run.summary["metrics"]["seen/top1"] == 1
    assert not [name for name in run.trained()[-1].reply["update"] if "norm" in name]


def test_scores_match_scikit_learn_for_every_group():
    run = fit(
        small(),
        clips := SyntheticClips(cameras=3, subjects=2, num_clients=4, unseen_cameras=[2], test_subjects="s2"),
        wire="fp32",
    )
    groups = {"seen": "13", "unseen": "2", "camera/1": "1", "camera/2": "2", "camera/3": "3"}
    expected = {}
    for group, cameras in groups.items():
        tested = [clip for clip in clips.split.test if clip.camera in cameras]
        logits = run.model.eval()(torch.tensor(np.stack([clips._latents.values[clip] for clip in tested]))).detach()
        labels = [run.model.classes.index(clip.label) for clip in tested]
        expected |= {f"{group}/top{k}": top_k_accuracy_score(labels, logits, k=k) for k in (1, 5)}
    assert run.summary["metrics"] == pytest.approx(expected)


@pytest.mark.slow
def test_the_paper_preset_has_the_papers_size():
    model = ActionClient(**read_config(find_config("model/paper"))["model"]["init_args"])
    with torch.device("meta"):
        model.build({"classes": list("abcdefghijk"), "latent_shape": [8, 48]})
    assert sum(p.numel() for p in model.backbone.blocks.parameters()) == 12 * (12 * 512**2 + 13 * 512) == 37_828_608


def test_clients_can_differ_in_their_labels_and_have_batches_of_one_size(manifest):
    def labels(**options):
        module = data(manifest, **{"num_clients": 6, "deal_by_label": True, "drop_last": True} | options)
        module.setup("fit")
        return [[batch[1].tolist() for batch in site.train] for site in module.sites() if site.train]

    whole = [batch for (batch,) in labels(batch_size=99)]  # a client's only batch stays
    assert sorted(map(sorted, map(set, whole))) == [[0], [0], [1], [1], [2], [2]]
    assert {len(batch) for client in labels(batch_size=len(whole[0]) - 1) for batch in client} == {len(whole[0]) - 1}


def test_fedcvu_traffic_by_hand(manifest):
    width, classes, features, tokens = 16, 3, 6, 4
    block = 12 * width**2 + 9 * width
    outside = (features + 1 + tokens) * width + (width + 1) * classes
    callbacks = [VSNorm(), CVAlign(), SLA(weak_weight=0, sketch_width=100)]
    run = fit(small(depth=12), data(manifest), callbacks=callbacks, evaluate_every=2)
    assert run.summary["bytes_by_kind"] == {
        "down/weights": 2 * (18 * block + 2 * outside),  # all 12 blocks, then the 6 that changed
        "up/update": 2 * (12 * block + 2 * outside),
        "up/signatures": 2 * 12 * (2 * 100 + 1),
        "down/prototypes": 2 * classes * (2 * width + 1),
        "up/class_statistics": 2 * classes * (2 * width + 4),
        "up/norms": 4 * 25 * 2 * width,
        "down/mask": 2 * 19,  # a bit for each of 151 tensors
        "up/scores": 2 * 3 * 8,
        "up/roster": 8,
    }


def test_validation_subjects_are_scored_apart_and_can_stop_a_run(manifest):
    run = fit(small(), data(manifest, val_subjects="p3"), rounds=40, monitor="val/unseen/top1", patience=2)
    assert run.summary["rounds"] < 40
    assert {"val/seen/top1", "val/camera/3/top5", "unseen/top1"} <= run.summary["metrics"].keys()


def test_a_copy_of_a_training_clip_among_the_test_clips_is_refused(manifest):
    shutil.copy(manifest.with_name("0000.npy"), manifest.with_name("2300.npy"))
    with pytest.raises(FedCVError, match=r"2300\.npy.*same content as training clip .*0000\.npy"):
        data(manifest).setup("fit")


@pytest.mark.slow
def test_a_resume_follows_the_clips_content_and_not_their_place(manifest):
    fit(small(), data(manifest), run_dir="run")
    moved = manifest.parent.rename("moved")
    fit(small(), data(moved), "last", run_dir="run", rounds=3)
    np.save(moved / "0000.npy", np.ones((3, 6)))
    with pytest.raises(FedCVError, match="different training data: camera 1"):
        fit(small(), data(moved), "last", run_dir="run", rounds=4)


def test_a_camera_name_cannot_become_a_formula(manifest):
    manifest.write_text(manifest.read_text().replace(",3,", ',"=1+1,""x""",'))
    fit(small(), data(manifest, unseen_cameras=['=1+1,"x"']), run_dir="run", rounds=1)
    with Path("run/metrics.csv").open() as file:
        header = next(csv.reader(file))
    assert 'camera/=1+1,"x"/top1' in header and not [name for name in header if name.startswith("=")]


@pytest.mark.long
def test_nixmas_has_the_protocols_split_and_trains(nixmas):
    options = read_config(find_config("nixmas"))["data"]["init_args"]
    split = split_clips(read_manifest(nixmas), options["unseen_cameras"], options["test_subjects"], None, 0.2)
    unseen = sum(clip.camera in split.unseen_cameras for clip in split.test)
    assert (len(split.train), len(split.test) - unseen, unseen) == (447, 234, 156)
    clips = ClipDataModule(nixmas, **options | {"only_cameras": [1, 4], "unseen_cameras": 4, "num_clients": 4})
    run = fit(ActionClient(width=48, depth=1, lr=4e-3), clips, rounds=8, local_epochs=2, evaluate_every=8)
    assert run.summary["metrics"]["unseen/top1"] > 0.35  # chance is 0.09
