from pathlib import Path

import numpy as np
import pytest

from fedcv import FedCVError
from fedcv.video import ClipDataModule
from fedcv.video.encoders.outliers import find_outliers
from fedcv.video.io.manifest import Clip


def features(count=40, camera="1", scale=1.0, shift=0.0):
    values = shift + scale * np.random.default_rng(0).normal(size=(count, 4, 6))
    return {Clip(Path(f"{camera}-{i}"), camera, str(i % 5)): value.astype("f4") for i, value in enumerate(values)}


@pytest.mark.parametrize(
    ("options", "place", "value"),
    [
        ({}, np.s_[:], 1e6),
        ({}, np.s_[:], 3e38),
        ({}, np.s_[2, 3], -999),
        ({"shift": 1000}, np.s_[:], 0),
        ({"scale": np.array([1e5, 1, 1, 1, 1, 1])}, np.s_[:, 2], 999),
        ({"scale": 1e-6}, np.s_[:], 1),
    ],
)
def test_corrupt_clips_are_found_though_there_are_several(options, place, value):
    latents = features(**options)
    for clip in (corrupt := list(latents)[:6]):
        latents[clip][place] = value
    assert list(find_outliers(latents)) == corrupt


def test_a_camera_or_a_class_of_another_scale_is_not_corrupt_nor_are_sparse_features():
    assert not find_outliers(features() | features(10, "2", scale=1e4) | features(2, "3", scale=50))
    assert not find_outliers({clip: value * (60 if clip.label == "0" else 1) for clip, value in features().items()})
    assert not find_outliers({clip: np.eye(50)[[max(i, 35)]] for i, clip in enumerate(features())})
    rng = np.random.default_rng(0)
    assert not find_outliers({clip: rng.lognormal(size=(4, 64)) * (rng.random(64) < 0.1) for clip in features(500)})


def test_a_lone_clip_is_held_against_the_others_or_the_models_note():
    lone = features(1, "2", scale=1e6)
    assert find_outliers(features() | lone).keys() == find_outliers(lone, largest=4).keys() == lone.keys()
    assert not find_outliers(lone) and not find_outliers(features(1, scale=30), largest=4)


def test_a_few_bad_clips_are_named_and_left_out_and_many_stop_the_run(manifest, caplog):
    def set_up(private=False):
        data = ClipDataModule(manifest)
        data.private = private
        data.setup("fit")
        return len(data.split.train + data.split.test), data.remarks()

    np.save("clips/0000.npy", np.full((4, 6), 1e6))
    np.save("clips/1000.npy", np.full((4, 6), np.inf))
    assert set_up() == (70, {"data": "2 of the clips could not be read, and were left out"})
    assert "0000.npy (line 2): its features are" in caplog.text and "1000.npy" in caplog.text
    assert set_up(private=True)[0] == 71  # there, whether a clip trains must not depend on the others
    for file in Path("clips").glob("20*.npy"):
        file.write_bytes(b"")
    with pytest.raises(FedCVError, match=r"set skip_unreadable to true \(8\)"):
        set_up()
