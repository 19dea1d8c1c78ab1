import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fedcv
from benchmarks.recordings import write
from fedcv.cli import main
from fedcv.video.serving.exported import _Function
from tests.service.footage import MOVES, RATE, picture, record, write_clips
from tests.service.test_timeline import assert_same_events, events
from tests.test_docs import blocks

pytestmark = pytest.mark.slow

RELEASE = Path(__file__).parents[1] / "releases/0.1.0"


def exported(run, *options):
    assert main(["export", str(run), "-o", "model.onnx", *options]) == 0
    assert str(Path(fedcv.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("model.onnx")
    return session, {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.parametrize("run", ["action", "reid"])
def test_a_model_of_the_first_release_gives_its_answers_on_one_cameras_clips(run, capsys):
    session, about = exported(RELEASE / run, "--camera=2")
    assert "The encoder is not inside the file" in capsys.readouterr().out
    model = fedcv.load_model(RELEASE / run)
    (output,) = session.run(None, {"latents": np.load(RELEASE / "features.npy").reshape(-1, 2, 4)})
    if run == "action":
        wanted = model.predict(RELEASE / "clips.csv", camera="2")
        assert [about["classes"][number] for number in output.argmax(1)] == wanted["label"]
        assert output.max(1) == pytest.approx(wanted["confidence"], abs=1e-4)
    else:
        nearest = np.sort(output @ output.T)[:, -2]
        assert nearest == pytest.approx(model.predict(RELEASE / "clips.csv", top=1, camera="2")["similarity"], abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("run", ["h2", "cca"])
def test_clusters_from_any_views(run):
    rng, views = np.random.default_rng(0), dict(np.load(RELEASE / "views.npz"))
    if run == "cca":
        np.savez("views.npz", **(views := views | {"a": np.exp(views["a"])}))
        options = "--config multiview --data.path views.npz --data.num_clients 2 --model.num_clusters auto"
        assert main(["fit", *options.split(), "--model.random_features=20"]) == 0
    session, about = exported(folder := "runs/1" if run == "cca" else RELEASE / run)
    present = np.array([[True, True], [True, False], [False, True]])[rng.integers(3, size=60)]
    np.savez("new.npz", a=views["a"], b=views["b"], mask=present)
    given = {f"view_{n}": np.where(present[:, [n]], views[v], np.nan).astype("f4") for n, v in enumerate("ab")}
    (output,) = session.run(None, given | {"present": present})
    wanted = fedcv.load_model(folder).predict("new.npz", mask="mask")
    assert output.argmax(1).tolist() == wanted["cluster"] and output.shape[1] == len(about["classes"])
    assert output.max(1) == pytest.approx(wanted["confidence"], abs=1e-3)


def test_nothing_is_written_if_onnxruntime_disagrees_or_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(_Function, "forward", lambda self, x: (x.sum(1) + torch.compiler.is_exporting(),))
    assert main(["export", str(RELEASE / "action")]) == 2 and "differ by 1" in capsys.readouterr().err
    assert main(["export", str(RELEASE / "action"), "--camera=9"]) == 2 and "1, 2" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["export", str(RELEASE / "action")]) == 2 and "fedcv[onnx]" in capsys.readouterr().err
    assert not list(Path().glob("*.onnx*"))


def test_the_guide_from_footage_to_a_timeline_and_an_exported_model(trained, capsys):
    shutil.copytree(trained / "clips", "clips")
    write_clips("april", MOVES, people=3)
    shutil.copy("april/up00.mp4", "new.mp4")
    true, page = record("monday.mp4", ("shake", "down"), still=1.5), "docs/service.md"
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?m)^fedcv (.*)", block.replace("\\\n", " ")):
            small = ["--model.random_features=256"] * line.startswith("fit")
            assert "$CAMERA" in line or main(shlex.split(line, comments=True) + small) == 0, line
    assert_same_events(events("monday.csv"), true)
    assert "does not know the labels up (6)" in capsys.readouterr().out
    assert Image.open("monday.png").width > 500 and fedcv.load_model("runs/april").predict("new.mp4")["label"] == ["up"]
    (without,), (_, with_torch) = blocks(page, "python"), blocks("docs/video.md", "python")
    script = f"import sys; sys.modules['torch'] = None\n{without}"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "up\n"
    exec(with_torch, {})
    assert capsys.readouterr().out == "up\n"
    write(Path("new.mp4"), [picture("right", step) for step in np.linspace(1, 0, 20)], RATE)  # no class goes left
    exec(without, {})
    assert capsys.readouterr().out == "unknown\n"
    assert fedcv.load_model("runs/april").predict("new.mp4")["label"] == ["unknown"]


def test_the_program_that_calibrates_a_camera(manifest):
    fit = "fit --config clips --config method/ridge --config method/calibrate --model.random_features 16"
    assert main([*fit.split(), f"--data.path={manifest}", "--trainer.run_dir=runs/calibrated"]) == 0
    shutil.copytree("clips", "new", ignore=shutil.ignore_patterns("*.csv", "[12]*"))
    exec(blocks("docs/video.md", "python")[0], scope := {})
    labels = [("run", "sit", "wave")[int(Path(path).stem[2])] for path in scope["columns"]["path"]]
    assert scope["columns"]["label"] == labels and "door" in fedcv.load_model("door.safetensors").cameras
