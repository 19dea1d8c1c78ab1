from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import fedcv
from benchmarks.recordings import noisy, write
from fedcv.video.io.manifest import Clip
from fedcv.video.serving.empty import emptiness, note_empty_classes
from tests.service.footage import RATE, picture

pytestmark = pytest.mark.slow

SCENE = (128 + 400 * gaussian_filter(np.random.default_rng(0).normal(size=(64, 96)), 3)).clip(0, 255).astype("u1")
FOOTAGE = {
    "black": ([np.zeros((64, 48), "u1")] * 20, 0, "blank"),
    "lens cap": ([np.full((64, 48), 20, "u1")] * 20, 4, "blank"),
    "frozen": ([SCENE] * 20, 0, "still"),
    "empty scene": ([SCENE] * 20, 10, "still"),
    "action": ([picture("down", step / 20) for step in range(20)], 4, ""),
    "pan": ([SCENE[:, step : step + 48] for step in range(0, 40, 2)], 0, ""),
}


def clip(name, label=""):
    frames, noise, _ = FOOTAGE[name]
    write(path := Path(f"{name}.mp4"), noisy(frames, noise, np.random.default_rng(0)), RATE)
    return Clip(path, "", label)


@pytest.mark.parametrize("name", FOOTAGE)
def test_noise_is_no_motion_and_a_pan_is(name):
    assert emptiness(clip(name), np.zeros(0)) == FOOTAGE[name][2]


def test_an_empty_clip_gets_no_label_and_counts_as_wrong(trained, caplog):
    model, names = fedcv.load_model(trained / "ridge"), ["action", "black", "frozen"]
    Path("broken.mp4").write_text("not a video")
    Path("new.csv").write_text("path,label\nbroken.mp4,down\n" + "".join(f"{clip(name).path},down\n" for name in names))
    found = model.predict("new.csv")
    assert found["label"] == ["down", "", ""] and found["confidence"][1:] == [0, 0]
    assert all(f"{name}.mp4" in caplog.text for name in ("broken", "black", "frozen"))
    scores = model.evaluate("new.csv")
    assert (scores["top5"], len(scores["empty"]), scores["unreadable"]) == (pytest.approx(1 / 3), 2, 1)


def test_a_class_that_trained_on_still_clips_is_still_given(trained):
    clips = [clip("frozen", "idle"), clip("empty scene", "idle"), clip("action", "down")]
    assert note_empty_classes(clips, dict.fromkeys(clips)) == {"idle": "still"}
    footage = (model := fedcv.load_model(trained / "ridge")).read(clips[:1], None, None)
    assert footage.unanswered(["idle"]) == {0}
    model.run_notes["empty_classes"] = {"idle": "still"}
    assert model.read([*clips[:2], clip("black")], None, None).unanswered(["idle", "down", "idle"]) == {1, 2}
