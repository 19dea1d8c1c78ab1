import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fedcv import FedCVError
from fedcv.video import MotionEncoder
from fedcv.video.data.synthetic import write_video
from fedcv.video.encoders import latents
from fedcv.video.io.manifest import Clip, read_manifest


@pytest.fixture
def clips():
    for number in range(4):
        write_video(Path(f"{number}.mp4"), np.random.default_rng(number).integers(0, 255, (6, 16, 16, 3), np.uint8))
    return [Clip(Path(f"{number}.mp4"), "1", "x", line=number + 2) for number in range(4)]


@pytest.fixture
def decoded(monkeypatch):
    names, read = [], latents.read_frames
    monkeypatch.setattr(latents, "read_frames", lambda clip, *rest: names.append(clip.path.name) or read(clip, *rest))
    return names


def load(clips, encoder=None):
    return latents.load_latents(clips, encoder or MotionEncoder(), 4, Path("cache"), skip_unreadable=False)


def test_each_clip_is_decoded_once_for_each_encoder_setting(clips, decoded):
    first = load(clips[:3])
    second = load(clips)
    assert sorted(decoded) == ["0.mp4", "1.mp4", "2.mp4", "3.mp4"]
    assert np.array_equal(first.values[clips[0]], second.values[clips[0]])
    source = second.values[clips[0]]
    while not isinstance(source, np.memmap):
        source = source.base
    assert source.filename.is_relative_to(Path.cwd() / "cache")
    assert load(clips, MotionEncoder(grid=(2, 2))).shape == (8, 4)
    assert len(decoded) == 8


def test_runs_that_start_together_share_the_work(clips, decoded):
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(load, [clips, clips])
    assert len(decoded) == 4 and one.checksums == other.checksums


def test_a_changed_clip_is_noticed_though_its_size_and_date_are_kept(manifest):
    clips = read_manifest(manifest)
    before, stat = load(clips).values[clips[0]], clips[0].path.stat()
    np.save(clips[0].path, -np.load(clips[0].path))
    os.utime(clips[0].path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert np.array_equal(load(clips).values[clips[0]], -before)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [("*.npy", lambda raw: raw[:-9]), ("*.npy", lambda raw: raw[:-4] + b"\1\2\3\4"), ("*.json", lambda raw: raw[:20])],
)
def test_a_damaged_cache_is_mended(clips, decoded, pattern, damage):
    expected = load(clips).checksums
    path = min(Path("cache").rglob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    assert load(clips).checksums == expected
    count = len(decoded)
    assert load(clips).checksums == expected
    assert len(decoded) == count > 4


def test_interrupted_encoding_keeps_what_was_done(clips):
    class Interrupted(MotionEncoder):
        batch_size = 1

        def encode(self, clips):
            if len(calls) == 2 and not resumed:
                raise KeyboardInterrupt
            calls.append(1)
            return super().encode(clips)

    calls, resumed = [], False
    with pytest.raises(KeyboardInterrupt):
        load(clips, Interrupted())
    resumed = True
    load(clips, Interrupted())
    assert len(calls) == 4


def test_unreadable_clips_are_listed_together(clips):
    clips[1].path.write_bytes(b"")
    clips[3].path.write_text("not a video")
    with pytest.raises(FedCVError, match=r"(?s)1\.mp4 \(line 3\).*3\.mp4 \(line 5\)"):
        load(clips)


@pytest.mark.parametrize(
    ("array", "message"), [(np.full((4, 6), np.nan), "NaN or infinity"), (np.ones((4, 5)), "5 dimensions, not 6")]
)
def test_bad_features_are_named(manifest, array, message):
    clips = read_manifest(manifest)
    np.save(clips[0].path, array)
    with pytest.raises(FedCVError, match=rf"\(line 2\): .*{message}"):
        load(clips)
