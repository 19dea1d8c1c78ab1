import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from fedcv import FedCVError
from fedcv.video import ClipDataModule
from fedcv.video.io.decode import frame_files, read_frames
from fedcv.video.io.layouts import read_clips
from tests.cli.test_command import run, summary
from tests.clust.test_command import rows
from tests.video import trees

pytestmark = pytest.mark.slow


def facts(path, labelled=True):
    layout, clips = read_clips(Path(path), labelled)
    return layout, [(clip.camera, clip.label, clip.split, clip.role, len(frame_files(clip))) for clip in clips]


def test_market_stills():
    for name in (
        "bounding_box_train/0002_c1s1_000451_03",
        "query/0007_c3s2_000001_00",
        "bounding_box_test/-1_c6s1_1_0",
    ):
        trees.save(f"market/{name}.jpg", 1)
    Path("market/query/Thumbs.db").touch()
    expected = [("1", "2", "train", "", 1), ("3", "7", "test", "query", 1), ("6", "-1", "test", "gallery", 1)]
    assert facts("market") == ("Market-1501", expected)
    assert facts("market/query") == ("Market-1501", [("3", "7", "", "", 1)])
    assert read_frames(read_clips(Path("market"))[1][0], 3, (8, 4)).shape == (3, 8, 4, 3)
    trees.save("market/query/holiday.jpg", 1)
    with pytest.raises(FedCVError, match=r"holiday\.jpg"):
        facts("market")


def test_ward():
    for name in ("000100010001", "000100010002", "000100020001", "001200010001"):
        trees.save(f"ward/frames/{name}.png", 1)
    expected = [("1", "1", "", "", 2), ("2", "1", "", "", 1), ("1", "12", "", "", 1)]
    assert facts("ward") == facts("ward/frames") == ("WARD", expected)


def test_a_tree_of_cameras_labels_and_clips():
    trees.film("tree/hall/sit/a.mp4", 1)
    for name in ("hall/sit/a.jpg", "hall/wave/b/1.png", "hall/wave/b/10.png", "hall/wave/b/2.png", "yard/sit/c/1.png"):
        trees.save(f"tree/{name}", 1)
    Path("tree/.DS_Store").touch()
    layout, clips = read_clips(Path("tree"))
    assert [(c.camera, c.label, c.path.name) for c in clips] == [
        ("hall", "sit", "a.mp4"),
        ("hall", "wave", "b"),
        ("yard", "sit", "c"),
    ]
    assert layout == "camera/label/clip" and [file.stem for file in frame_files(clips[1])] == ["1", "2", "10"]
    trees.film("tree/hall/stray.mp4", 1)
    with pytest.raises(FedCVError, match=r"stray\.mp4"):
        facts("tree")
    assert [len(facts(path, False)[1]) for path in ("tree", "tree/hall/wave/b", "tree/hall/sit/a.mp4")] == [4, 1, 1]


def test_real_ward(real, capsys):
    assert run(f"inspect {real('ward')} --json") == 0
    assert json.loads(capsys.readouterr().out).items() >= {"samples": 210, "classes": 70, "cameras": 3}.items()
    assert sum(len(clip.frames) for clip in read_clips(real("ward"))[1]) == 4786


def test_the_real_mars_metadata_through_the_loader(real):
    shutil.copytree(real("mars_info"), "mars/info")
    Path("mars/info").chmod(0o755)
    for split in ("train", "test"):
        tracks = scipy.io.loadmat(f"mars/info/tracks_{split}_info.mat")[f"track_{split}_info"]
        Path(f"mars/info/{split}_name.txt").write_text("\n".join(f"{n:07d}.jpg" for n in range(tracks[:, 1].max())))
    clips = read_clips(Path("mars"))[1]
    assert Counter(clip.role for clip in clips) == {"": 8298, "both": 1980, "gallery": 10200}
    assert sum(clip.role == "gallery" and clip.label != "-1" for clip in clips) == 9330


def test_unreadable_clips_are_listed_together_and_skipped_only_on_request(manifest):
    Path("clips/0000.npy").unlink()
    Path("clips/0001.npy").write_text("not an array")
    np.save("clips/0010.npy", np.ones((4, 2)))
    with pytest.raises(FedCVError, match=r"(?s)\(3\):.*0000.npy.*does not exist.*0001.npy.*0010.npy.*2 dimensions"):
        ClipDataModule(manifest).setup("fit")
    data = ClipDataModule(manifest, skip_unreadable=True)
    data.setup("fit")
    assert len(data.split.train + data.split.test) == 72 - 3


SMALL = "--data.encoder.name vae --data.encoder.frames 5 --data.encoder.size [16,16] --data.encoder.grid [2,1] "
SMALL += (
    "--data.num_clients 4 --model.width 16 --model.heads 2 --model.depth 8 --trainer.rounds 1 --trainer.accelerator cpu"
)


def fit_test_predict(config, predict, capsys):
    assert run(f"fit --config {config} --config method/fedcvu {SMALL}") == 0
    capsys.readouterr()
    assert run("test --config runs/1/config.yaml --json") == 0
    assert json.loads(capsys.readouterr().out) == summary("runs/1")["metrics"]
    assert run(f"predict runs/1 {predict}") == 0
    return summary("runs/1"), rows(capsys.readouterr().out)


@pytest.mark.long
def test_mars_with_the_vae(capsys):
    trees.vae("wan", "vae")
    found, table = fit_test_predict(
        f"mars --data.path {trees.mars()}", "mars/bbox_test/0011 --gallery mars --top 3", capsys
    )
    assert (found["metrics"]["unseen/queries"], found["metrics"]["seen/queries"]) == (6, 3)
    assert found["remarks"]["protocol"].startswith("official")
    assert [row["rank"] for row in table] == ["1", "2", "3"]  # an untrained VAE leaves the order to rounding
    assert float(table[0]["similarity"]) == pytest.approx(1, abs=0.01)  # the query is in the gallery


def test_mcad_with_the_vae(capsys, caplog):
    trees.vae("cogvideox", "vae")
    found, table = fit_test_predict(f"mcad --data.path {trees.mcad()}", "mcad/ID0001 --top 2", capsys)
    assert {"camera/PTZ04/top1", "camera/Cam05/top1", "unseen/top1"} <= found["metrics"].keys()
    assert "lacks the test subjects ID0004, ID0013" in caplog.text  # of its eight, this tree has 1 and 3
    assert len(table) == 16 and {row["label"] for row in table[:2]} == {"A01", "A02"}
    assert float(table[0]["confidence"]) + float(table[1]["confidence"]) == pytest.approx(1, abs=1e-3)
