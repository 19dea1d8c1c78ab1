import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedcv
from fedcv.cli import main

RELEASE = Path(__file__).parents[1] / "releases/0.1.0"


def evaluate(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_the_runs_scores(scores, run):
    by_camera = {f"camera/{c}/{n}": v for c, part in scores.get("by_camera", {}).items() for n, v in part.items()}
    own = json.loads(Path(run, "summary.json").read_text())["metrics"]
    own = {name: value for name, value in own.items() if name not in ("balance", "silhouette", "agreement")}
    assert own and {name: (scores | by_camera)[name] for name in own} == pytest.approx(own, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--config=method/ridge --model.random_features=64",
        "--config=method/calibrate --config=method/fedcvu_plus --model.norm=batch --model.depth=3 "
        "--trainer.callbacks.mandatory=0 --trainer.precision=bf16-mixed",
    ],
)
def test_a_runs_own_test_clips_give_its_own_scores(options, capsys):
    """The classes overlap, so that any other model would get other clips right."""
    rng, rows = np.random.default_rng(0), ["path,camera,label,subject,start,end"]
    cells = list(np.ndindex(3, 6, 3, 12))
    np.save("f.npy", np.array([np.eye(6)[label] + camera + rng.normal(size=6) for camera, label, _, _ in cells]))
    rows += [f"f.npy,{camera},c{label},s{person},{i},{i + 1}" for i, (camera, label, person, _) in enumerate(cells)]
    Path("clips.csv").write_text("\n".join(rows))
    base = "fit --config=clips --data.path=clips.csv --data.unseen_cameras=2 --data.test_subjects=s2 --model.width=8"
    base += " --data.num_clients=4 --data.feature_frames=2 --trainer.local_epochs=1 --data.batch_size=64"
    assert main([*base.split(), *options.split(), "--trainer.rounds=3"]) == 0
    scores = evaluate(capsys, "runs/1", "clips.csv", "--subjects=s2")
    assert_the_runs_scores(scores, "runs/1")
    assert scores.get("own_models") == (["0", "1"] if "fedcvu" in options else None)
    assert scores["top1"] == pytest.approx(np.mean([part["top1"] for part in scores["by_class"].values()]))
    labels = fedcv.load_model("runs/1").predict("clips.csv")["label"]
    right = np.mean([label == f"c{cell[1]}" for label, cell in zip(labels, cells, strict=True)])
    assert evaluate(capsys, "runs/1/model.safetensors", "clips.csv")["top1"] == pytest.approx(right)


@pytest.mark.slow
@pytest.mark.parametrize(("run", "people"), [("action", "s2"), ("baselines", "s2"), ("reid", "2-3")])
def test_so_do_those_of_the_first_release(run, people, capsys):
    assert_the_runs_scores(evaluate(capsys, RELEASE / run, RELEASE / "clips.csv", "--subjects", people), RELEASE / run)


@pytest.mark.slow
def test_clusters_are_scored_as_in_their_run(capsys):
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    views = {name: 2 * np.eye(3)[labels] + rng.normal(size=(150, 3)) for name in "ab"}
    np.savez("views.npz", y=labels, **views)
    options = "--config multiview --config method/kmeans --data.path views.npz --data.multi_view_fraction 1"
    assert main(["fit", *options.split()]) == 0
    scores = evaluate(capsys, "runs/1", "views.npz")
    assert_the_runs_scores(scores, "runs/1")
    assert scores["acc"] == pytest.approx(np.mean([part["acc"] for part in scores["by_class"].values()]))
    np.savez("more.npz", y=np.where(np.arange(150) < 9, 7, labels), **views)
    assert evaluate(capsys, "runs/1", "more.npz")["unknown_labels"] == {"7": 9}
    np.savez("bare.npz", **views)
    assert main(["evaluate", "runs/1", "bare.npz"]) == 2 and "no labels" in capsys.readouterr().err
    assert evaluate(capsys, RELEASE / "h2", RELEASE / "views.npz")["samples"] == 60


def test_labels_are_matched_by_name_and_nothing_is_dropped_silently(trained, capsys):
    shutil.copytree(trained / "clips", "clips")
    Path("clips/broken.mp4").write_text("not a video")
    rows = ["shake00.mp4,Shake", "down00.mp4,down", "right00.mp4,=jump", "right01.mp4,", "broken.mp4,down"]
    Path("clips/new.csv").write_text("\n".join(["path,label", *rows]))
    run = str(trained / "ridge")
    assert (
        main(["evaluate", run, "clips/new.csv", "--skip_unreadable=false"]) == 2
        and "broken.mp4" in capsys.readouterr().err
    )
    scores = evaluate(capsys, run, "clips/new.csv")
    assert scores["top1"] == scores["top5"] == pytest.approx(2 / 3) and scores["known/top1"] == 1
    assert (scores["unknown_labels"], scores["unlabelled"], scores["unreadable"]) == ({"=jump": 1}, 1, 1)
    assert main(["evaluate", run, "clips/new.csv", "--skip_unreadable=true"]) == 0
    assert "does not know the labels =jump (1)" in capsys.readouterr().out
    Path("clips/new.csv").write_text("path,label,split\ndown00.mp4,down,train\nright00.mp4,jump,test")
    assert main(["evaluate", run, "clips/new.csv"]) == 2 and "knows none of the labels jump" in capsys.readouterr().err
    assert evaluate(capsys, run, "clips/new.csv", "--split=all")["clips"] == 2
    assert main(["evaluate", run, "clips/new.csv", "--views=a"]) == 2 and "not apply" in capsys.readouterr().err
