import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from fedcv import FedCVError
from fedcv.video import MotionEncoder
from fedcv.video.io.decode import read_features, read_frames, sample_indices
from fedcv.video.io.manifest import Clip


def write(name, levels, codec="libx264", stamps=None, size=(32, 32), rotation=0, **options):
    """A video at 10 frames a second whose frames are these grey levels or pictures."""
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, rate=10, options={"g": "12", "qmin": "2", "qmax": "2"})
        stream.height, stream.width = size
        if rotation:
            stream.set_display_rotation(rotation)
        for index, level in enumerate(levels):
            frame = av.VideoFrame.from_ndarray(np.full(size, level, np.uint8), format="gray")
            frame.pts, frame.time_base = index if stamps is None else stamps[index], Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def levels(name, count, start=None, end=None):
    frames = read_frames(Clip(Path(name), "1", "x", start=start, end=end), count, (8, 6))
    assert frames.shape == (count, 8, 6, 3)
    return pytest.approx(frames.mean((1, 2, 3)).tolist(), abs=2)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 15, 100])
def test_samples_span_the_clip(length):
    indices = sample_indices(length, 8)
    assert (len(indices), indices[0], indices[-1]) == (8, 0, length - 1)
    assert 0 <= np.diff(indices).min() >= np.diff(indices).max() - 1


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.ts", "libx264"), ("a.h264", "libx264")],
)
def test_whole_videos_and_segments(name, codec):
    write(name, range(0, 205, 5), codec)
    assert levels(name, 5) == [0, 50, 100, 150, 200]
    assert levels(name, 3, start=2.0, end=3.1) == [100, 125, 150]


def test_a_short_video_repeats_frames():
    write("a.mp4", [10, 200])
    assert levels("a.mp4", 4) == [10, 10, 200, 200]
    write("b.mp4", [90])
    assert levels("b.mp4", 2) == [90, 90]


def test_a_variable_frame_rate_is_sampled_by_time():
    write("a.mkv", [0, 10, 20, 30, 100, 200], stamps=[0, 1, 2, 3, 20, 40])
    assert levels("a.mkv", 3) == [0, 100, 200]


def test_rotation_metadata_is_applied():
    picture = np.zeros((32, 48), np.uint8)
    picture[:, 24:] = 255  # a quarter turn anticlockwise brings the right half to the top
    write("a.mp4", [picture], size=(32, 48), rotation=90)
    frame = read_frames(Clip(Path("a.mp4"), "1", "x"), 1, (12, 8))[0]
    assert frame[:5].min() > 240 and frame[7:].max() < 15


def test_a_long_video_is_not_held_in_memory():
    write("a.avi", np.linspace(0, 240, 2500), "mpeg4")
    tracemalloc.start()
    frames = read_frames(Clip(Path("a.avi"), "1", "x"), 3, (64, 64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frames.mean((1, 2, 3)).tolist() == pytest.approx([0, 120, 240], abs=4)
    assert peak < 2500 * 64 * 64 * 3 / 3


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.mp4", "mpeg4", {"movflags": "faststart"}),
        ("a.mkv", "mpeg4", {}),
        ("a.avi", "mpeg4", {}),
    ],
)
def test_a_truncated_video_is_refused(name, codec, options):
    write(name, np.random.default_rng(0).integers(0, 255, (60, 32, 32)), codec, **options)
    Path(name).write_bytes((whole := Path(name).read_bytes())[: len(whole) // 2])
    with pytest.raises(FedCVError, match=r"cut short|cannot be decoded"):
        levels(name, 4)


def test_a_segment_beyond_the_video_is_refused():
    write("a.mp4", range(20))
    with pytest.raises(FedCVError, match=r"end is 15 s, but it lasts only 2\.00 s"):
        levels("a.mp4", 4, start=1, end=15)


def test_frame_folders_sort_by_number_and_mix_sizes_and_depths():
    Path("clip").mkdir()
    for number in range(1, 12):
        Image.new("L" if number % 2 else "RGB", (10 + number, 9), "#" + f"{number * 20:02x}" * 3).save(
            f"clip/f{number}.PNG"
        )
    Image.fromarray(np.full((4, 4), 240 * 257, np.uint16)).save("clip/f12.png")
    for litter in ("Thumbs.db", "._f1.PNG"):
        Path("clip", litter).write_bytes(b"\0")
    assert levels("clip", 12) == list(range(20, 260, 20))
    assert levels("clip", 2, start=1, end=4) == [40, 80]


def test_features_are_sampled_and_never_unpickled():
    np.save("a.npy", np.arange(10).reshape(5, 2))
    assert read_features(Clip(Path("a.npy"), "1", "x"), 3).tolist() == [[0, 1], [4, 5], [8, 9]]
    for array, message in ((np.array([{}]), "not a whole .npy file"), (np.zeros(3), r"not \(frames, dimensions\)")):
        np.save("a.npy", array)
        with pytest.raises(FedCVError, match=message):
            read_features(Clip(Path("a.npy"), "1", "x"), 3)


def test_the_motion_encoder_by_hand():
    # One pixel of the top cell's four turns white in the first of the first token's two differences: √(1 / 8).
    clip = torch.zeros(1, 5, 4, 2, 3, dtype=torch.uint8)
    clip[0, 1:, 0, 0] = 255
    latents = MotionEncoder(tokens=2, differences=2, grid=(2, 1), size=(4, 2)).encode(clip)
    torch.testing.assert_close(latents, torch.tensor([[[8**-0.5, 0], [0, 0]]]))
