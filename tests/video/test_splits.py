import random
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from fedcv import FedCVError
from fedcv.video.data.splits import deal_clients, split_clips
from fedcv.video.io.manifest import Clip

CLIPS = [
    Clip(Path(f"{camera}{subject}{label}"), camera, label, subject, line=line)
    for line, (camera, subject, label) in enumerate(product(("01", "02", "03"), "abcde", "xy"), 2)
]


def split(clips=CLIPS, unseen=None, test=None, val=None):
    return split_clips(clips, unseen, test, val, 0.2)


def make_up(clips):
    return "".join(sorted({c.camera[1] for c in clips})), "".join(sorted({c.subject for c in clips})), len(clips)


@pytest.mark.parametrize(("unseen", "test"), [([3], ["a", "b"]), ("03", "a, b"), (3, "a,b")])
def test_cameras_and_subjects_are_held_out_together(unseen, test):
    found = split(unseen=unseen, test=test, val="c")
    assert make_up(found.train) == ("12", "de", 8)
    assert make_up(found.test) == ("123", "ab", 12)
    assert make_up(found.val) == ("123", "c", 6)


def test_a_number_names_a_camera_that_a_spreadsheet_wrote_as_a_decimal():
    assert split([replace(c, camera=f"{c.camera[1]}.0") for c in CLIPS], unseen=[3]).unseen_cameras == ["3.0"]


def test_by_default_a_share_of_the_subjects_is_held_out():
    found = split(unseen=[3])
    assert len(found.test) == 6 and len(found.train) == 16
    assert not {c.subject for c in found.train} & {c.subject for c in found.test}


@pytest.mark.parametrize(("clips", "test"), [([replace(c, subject="") for c in CLIPS], None), (CLIPS, [])])
def test_without_subjects_unseen_cameras_are_tested_whole(clips, test):
    found = split(clips, unseen=[3], test=test)
    assert [sum(c.camera == camera for c in found.test) for camera in ("01", "02", "03")] == [2, 2, 10]
    assert len(found.train) == 16


def marked(rule):
    return [replace(clip, split=rule(clip)) for clip in CLIPS]


def test_the_split_column_decides_but_an_unseen_camera_never_trains():
    found = split(marked(lambda c: {"a": "test", "b": "val"}.get(c.subject, "train")), unseen=[3])
    assert [make_up(part) for part in (found.train, found.val, found.test)] == [
        ("12", "cde", 12),
        ("123", "b", 6),
        ("123", "a", 6),
    ]


def segments(boundary):
    return [
        Clip(Path("long.mp4"), "1", "x", "", "train", 0, 10),
        Clip(Path("long.mp4"), "1", "x", "", "test", boundary, 20),
    ]


def test_segments_of_one_recording_may_touch():
    assert len(split(segments(10)).test) == 1


BY_LABEL = marked(lambda clip: "test" if clip.label == "x" else "train")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "a", "val": "a"}, "leaks: a is in both"),
        ({"clips": BY_LABEL}, "leaks: subject a trains in .*line"),
        ({"clips": BY_LABEL, "test": "a"}, "leaks: a is in data.test_subjects"),
        ({"clips": segments(9)}, "leaks: test clip .* shares footage"),
        ({"clips": [*CLIPS, replace(CLIPS[0], subject="b")], "test": "a"}, "shares footage"),
        ({"clips": [*CLIPS, replace(CLIPS[0], subject="")], "test": "a"}, "has no subject"),
        ({"clips": [*CLIPS, replace(CLIPS[0], split="test")]}, "has no split"),
        ({"unseen": [7]}, "no camera 7. The cameras are 01, 02, 03"),
        ({"unseen": [1, 2, 3]}, "every camera"),
        ({"test": list("abcde")}, "No clip is left"),
    ],
)
def test_leaks_and_mistakes_are_refused(options, message):
    with pytest.raises(FedCVError, match=message):
        split(**options)


@pytest.mark.parametrize("seed", range(10))
def test_every_client_has_one_camera_and_every_clip_one_client(seed):
    rng = random.Random(seed)
    clips = rng.sample(CLIPS, rng.randint(5, 30))
    count = rng.randint(3, len(clips))
    dealt = deal_clients(clips, count)
    assert sum(map(len, dealt.values())) == count
    assert sorted(c.line for shares in dealt.values() for share in shares for c in share) == sorted(
        c.line for c in clips
    )
    for camera, shares in dealt.items():
        assert all({clip.camera for clip in share} == {camera} for share in shares)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_impossible_numbers_of_clients_are_refused():
    for count, message in ((2, "needs a client"), (31, "only 30 training clips")):
        with pytest.raises(FedCVError, match=message):
            deal_clients(CLIPS, count)
