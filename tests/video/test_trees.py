"""Folders as the field distributes them. Every file is used or reported, and no clip is in two splits."""

import random
from itertools import product
from pathlib import Path

import pytest

from fedcv import FedCVError
from fedcv.video.data.splits import split_clips
from fedcv.video.io.decode import frame_files
from fedcv.video.io.layouts import survey


def build(*names):
    for path in (Path("data", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return Path("data")


def read(*names):
    found = survey(build(*names))
    clips = [" ".join(filter(None, (c.camera, c.label, c.subject, c.role or c.split))) for c in found.clips]
    return found.layout, clips, sum(map(len, found.left_out.values()))


LAYOUTS = [
    ("train/sit/a.mp4 Val/sit/b.3gp", "split/label/clip", ["1 sit train", "1 sit val"], 0),
    ("test_set/n/sit/a.h264 training/n/sit/b.avi", "split/camera/label/clip", ["n sit test", "n sit train"], 0),
    ("n/test/sit/a.mp4 n/train/sit/b.mp4", "camera/split/label/clip", ["n sit test", "n sit train"], 0),
    ("sit/test/a.mp4 sit/train/b.mp4", "label/split/clip", ["1 sit test", "1 sit train"], 0),
    ("n/bus/a.mp4 n/train/b.mp4 n/bus/a.xyz", "camera/label/clip", ["n bus", "n train"], 1),
    ("sit/cam1/a.mp4 sit/cam2/b.mp4", "label/camera/clip", ["cam1 sit", "cam2 sit"], 0),
    ("flow/n/sit/a/1.jpg rgb/n/sit/a/1.jpg", "camera/label/clip", ["n sit"], 1),
    ("n/sit/a/flow/1.jpg n/sit/a/rgb/1.jpg", "camera/label/clip", ["n sit"], 1),
    (
        "n/sit/a/flow_x_1.jpg n/sit/a/flow_x_2.jpg n/sit/a/img_1.jpg n/sit/a/img_2.jpg n/sit/a/cover.jpg",
        "camera/label/clip",
        ["n sit"],
        3,
    ),
    (
        "query/0007/0019/0007_C2_F0001_X00191.jpg train/0001/0001/0001C6F0001X3.jpg",
        "DukeMTMC-VideoReID",
        ["2 7 query", "6 1 train"],
        0,
    ),
    ("images/cam1/person001/a.png sequences/cam2/person001/a_1.png", "iLIDS-VID", ["2 1"], 1),
    (
        "multi_shot/cam_a/person_0003/1.png multi_shot/cam_b/person_0201/1.png single_shot/cam_a/person_0003.png",
        "PRID 2011",
        ["a 3", "b 201b"],
        1,
    ),
    ("rgb/S001C002P003R002A013_rgb.avi ir/S001C002P003R002A013_ir.avi", "NTU RGB+D", ["2 A013 3"], 1),
    (
        "v1/test/0000/0000_000_03_0303noon_0015_0.jpg v1/train/0000/0000_000_01_0303morning_0015_0.jpg "
        "v1/train/0000/0000_001_14_0303morning_0020_1.jpg",
        "MSMT17",
        ["3 test 0 test", "1 0 train", "14 0 train"],
        0,
    ),
]


@pytest.mark.parametrize(("names", "layout", "clips", "left_out"), LAYOUTS)
def test_a_layout_is_read_as_its_names_say(names, layout, clips, left_out):
    assert read(*names.split()) == (layout, clips, left_out)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("sit/a.mp4 wave/b.mp4", "its folders are sit, wave.*path,camera,label"),
        ("train/cam1/a.mp4 val/cam1/b.mp4", "no layout fits"),
        ("a/b/c/d.mp4", "no layout fits"),
        ("train/sit/a.mp4 val/sit/b.mp4 extra/sit/c.mp4", "look like splits, but extra"),
        ("n/sit/a/left1.jpg n/sit/a/left2.jpg n/sit/a/right1.jpg n/sit/a/right2.jpg", r"a path such as a/left\*.jpg"),
        ("people/train/7/a.jpg people/test/8/b.jpg", "lie in people, which would be the only label"),
        ("n/sit/7/7_c1_0.jpg n/sit/7/7_c2_1.jpg", "stills from cameras 1, 2"),
        ("notes.txt", "It has notes.txt"),
    ],
)
def test_an_unknown_layout_is_refused_with_what_was_seen(names, message):
    with pytest.raises(FedCVError, match=message):
        read(*names.split())


def test_msmt17s_lists_mark_its_queries():
    names = [f"0004/0004_00{camera}_0{camera}_0113afternoon_0902_0.jpg" for camera in (1, 2)]
    (build(*(f"mask_test_v2/{name}" for name in names)) / "list_query.txt").write_text(f"{names[1]} 4\n")
    assert [(clip.camera, clip.role) for clip in survey(Path("data")).clips] == [("1", "gallery"), ("2", "query")]


def test_a_manifest_chooses_one_of_the_sequences_in_a_folder():
    build("a/left1.jpg", "a/left10.jpg", "a/left2.jpg", "a/right1.jpg")
    Path("data/clips.csv").write_text("path,camera,label\na/left*.jpg,1,sit")
    found = survey(Path("data"))
    assert [file.stem for file in frame_files(found.clips[0])] == ["left1", "left2", "left10"]
    assert list(found.left_out) == ["not in the manifest"]


@pytest.mark.parametrize("seed", range(40))
def test_every_file_is_used_or_reported_and_none_is_in_two_splits(seed):
    rng, names, rows = random.Random(seed), [], ["path,camera,label,split"]
    splits, listed = rng.choice([[""], ["train", "val"], ["train", "val", "test"]]), seed % 3 == 0
    for split, camera, label, number in product(splits, "ns", ("sit", "wave"), range(3)):
        clip = str(Path(*rng.choice([(split, camera)] if seed % 2 else [(camera, split)]), label, str(number)))
        if rng.random() < 0.4:
            kinds = ["img", *rng.sample(["flow_x", "flow_y"], rng.randrange(3))]
            names += [f"{clip}/{kind}_{frame}.jpg" for kind in kinds for frame in range(rng.randint(1, 3))]
        else:
            names.append(clip := f"{clip}.{rng.choice(['mp4', 'MOV', '3gp', 'h264'])}")
        rows += [f"{clip},{camera},{label},{split}"] * (not number or rng.random() < 0.8)
        names.append(
            str(rng.choice(Path(clip).parents[:-1]) / rng.choice(["a.txt", ".DS_Store", "cover.jpg", "b.xyz"]))
        )
    root = build(*names)
    if listed:
        (root / "clips.csv").write_text("\n".join(rows))
    found = survey(root)
    split = split_clips(found.clips, None, None, None, 0.3)
    used = [file for clip in split.train + split.val + split.test for file in frame_files(clip)]
    reported = [file for files in found.left_out.values() for file in files]
    assert sorted(used + reported) == sorted({root.absolute() / name for name in names})
    assert len(found.clips) == (len(rows) - 1 if listed else 12 * len(splits))
    assert not any({"val", "test"} & set(clip.path.relative_to(root.absolute()).parts) for clip in split.train)
