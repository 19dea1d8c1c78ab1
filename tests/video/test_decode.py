import json
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from fedcv import FedCVError
from fedcv.video import FlowEncoder, MotionEncoder
from fedcv.video.encoders.latents import load_latents
from fedcv.video.io.decode import each_frame, read_features, read_frames, sample_indices, stated_shape
from fedcv.video.io.manifest import Clip


def write(
    name, levels, codec="libx264", stamps=None, size=(32, 32), rotation=0, mirror=False, pixel=1, x264="", **options
):
    """A video at 10 frames a second whose frames are these grey levels or pictures."""
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(
            codec, rate=10, options={"g": "12", "qmin": "2", "qmax": "2"} | ({"x264-params": x264} if x264 else {})
        )
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.sample_aspect_ratio = Fraction(pixel)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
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


@pytest.mark.slow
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


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_turned_or_mirrored_video_is_as_a_player_shows_it(turns, mirror):
    corners = np.array([[20, 90], [160, 230]], np.uint8)
    write("a.mp4", [corners.repeat(16, 0).repeat(24, 1)], size=(32, 48), rotation=90 * turns, mirror=mirror)
    expected = np.rot90(corners, turns)[:, :: -1 if mirror else 1]
    for centre in (None, 1.0):
        frame = read_frames(Clip(Path("a.mp4"), "1", "x"), 1, (8, 8), centre)[0]
        assert frame[::7, ::7, 0] == pytest.approx(expected, abs=6)


@pytest.mark.parametrize(("name", "codec", "sound"), [("a.wmv", "wmv2", "wmav2"), ("a.avi", "mpeg4", "mp2")])
def test_a_longer_sound_track_and_a_title_in_another_encoding_do_no_harm(name, codec, sound):
    with av.open(name, "w") as container:
        container.metadata["title"] = "Camera"
        video, audio = (
            container.add_stream(codec, rate=10, options={"qmax": "2"}),
            container.add_stream(sound, rate=32000, layout="mono"),
        )
        video.codec_context.height, video.codec_context.width, audio.codec_context.bit_rate = 32, 32, 64000
        for level in [40] * 5 + [220] * 5:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.full((32, 32), level, np.uint8), format="gray")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 96000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 32000, 0
        container.mux([*video.encode(), *audio.encode(silence), *audio.encode()])
    Path(name).write_bytes(Path(name).read_bytes().replace(b"Camera", "Caméra".encode("cp1252")))
    assert levels(name, 2) == [40, 220]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "mpeg4"), ("a.avi", "libx264"), ("a.ts", "libx264"), ("a.mpg", "mpeg2video"), ("a.wmv", "wmv2")],
)
def test_segments_are_found_by_seeking_in_any_container(name, codec):
    count = 25 if codec == "mpeg2video" else 10
    with av.open(name, "w") as container:
        options = {"g": "12", "qmin": "2", "qmax": "2", "bf": "2" * (codec != "wmv2") or "0"}
        stream = container.add_stream(codec, rate=count, options=options)
        stream.codec_context.height, stream.codec_context.width = 32, 32
        for level in 5 * (np.arange(300) % 50):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32), level, np.uint8), format="gray")))
        container.mux(stream.encode())
    for first in range(3, 290, 11):
        assert levels(name, 2, first / count, (first + 4) / count) == [5 * (first % 50), 5 * ((first + 3) % 50)]


def test_segments_of_joined_recordings_whose_times_start_again():
    write("a.ts", range(0, 120, 2))
    write("b.ts", range(120, 240, 2))
    Path("both.ts").write_bytes(Path("a.ts").read_bytes() + Path("b.ts").read_bytes())
    assert levels("both.ts", 1, 4.0, 4.1) == [80] and levels("both.ts", 1, 10.0, 10.1) == [200]


def test_a_slight_overrun_is_cut_with_a_notice(caplog):
    write("a.mp4", range(0, 150, 5))
    assert levels("a.mp4", 2, start=0.5, end=4.4) == [25, 145] and "4.4 s, is cut to" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "kind", "low", "high"),
    [
        ("png", "u2", 0, 4095),
        ("tif", "u2", 7200, 7900),
        ("tif", "i4", -5, 3e6),
        ("tif", "f4", 0.01, 0.02),
        ("png", "rgb", 0, 1023),
    ],
)
def test_deep_frames_keep_their_contrast_on_one_scale(suffix, kind, low, high):
    Path("clip").mkdir()
    for number, value in enumerate(np.linspace(low, high, 4)):
        if kind != "rgb":
            Image.fromarray(np.full((4, 4), value, kind)).save(f"clip/{number}.{suffix}")
            continue
        coder = av.CodecContext.create("png", "w")
        coder.width, coder.height, coder.pix_fmt = 4, 4, "rgb48be"
        (packet,) = coder.encode(av.VideoFrame.from_ndarray(np.full((4, 4, 3), value, "u2"), format="rgb48be"))
        Path(f"clip/{number}.png").write_bytes(bytes(packet))
    assert levels("clip", 4) == [0, 85, 170, 255]


def test_the_cache_keeps_what_is_right_of_an_earlier_versions_latents(capsys):
    write("plain.mp4", range(0, 50, 5))
    write("mirrored.mp4", range(0, 50, 5), mirror=True)
    write("wide.mp4", range(0, 50, 5), pixel=2)
    clips = [Clip(Path(name), "1", "x") for name in ("plain.mp4", "mirrored.mp4", "wide.mp4")]

    def encoded_after(change):
        for index in Path("cache").rglob("*.json"):
            index.write_text(json.dumps(change(json.loads(index.read_text()))))
        load_latents(clips, FlowEncoder(), 1, Path("cache"))
        return capsys.readouterr().err.rpartition("/")[2].strip()

    assert (encoded_after(dict), encoded_after(dict)) == ("3", "")
    assert encoded_after(lambda index: {key: index[key] for key in index if key != "reader"}) == "1"
    assert encoded_after(lambda index: {key: index[key] for key in index.keys() - {"reader", "made_with"}}) == "2"
    assert encoded_after(lambda index: index | {"made_with": {"av": "14"}}) == "3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "x264", "first"),
    [
        *((name, "bframes=3:b-adapt=0:open-gop=1", 0) for name in ("a.mp4", "a.mkv", "a.avi")),
        ("late.mp4", "bframes=3:b-adapt=0:open-gop=1", 37),
        ("edited.mp4", "bframes=3:b-adapt=0:open-gop=1", -5),
        ("a.ts", "bframes=0:intra-refresh=1", 37),
    ],
)
def test_a_segment_has_the_frames_that_reading_from_the_start_gives(name, x264, first):
    write(name, range(0, 200, 5), stamps=range(first, first + 40), size=(64, 64), x264=f"scenecut=0:{x264}")

    def frames(start=None, end=None):
        found = each_frame(Clip(Path(name), "", "", start=start, end=end), None)
        return [(round(time, 3), picture((2, 2), None).tolist()) for time, picture in found]

    whole = frames()
    assert [time for time, _ in whole] == [i / 10 for i in range(40 + min(first, 0))]
    for i in range(16, 33):
        assert frames(i / 10, (i + 2) / 10) == whole[i : i + 2]


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [0, 90])
def test_pixels_that_are_not_square_are_shown_as_a_player_shows_them(rotation):
    picture = np.zeros((32, 32), np.uint8)
    picture[8:24, 12:20] = 255  # a square, in pixels that are twice as wide as high
    write("a.mp4", [picture], pixel=2, rotation=rotation)
    bright = read_frames(clip := Clip(Path("a.mp4"), "", ""), 1, (32, 32), centre=1.0)[0, ..., 0] > 128
    assert (bright.any(0).sum(), bright.any(1).sum()) == (16, 16)
    assert stated_shape(clip)[1] == (0.5 if rotation else 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side", "count", "cover"), [("a.mp4", 64, 1, True), ("a.mkv", 64, 1, False), ("a.mp4", 16, 10, False)]
)
def test_a_cover_a_poster_or_a_preview_is_not_taken_for_the_footage(name, side, count, cover):
    with av.open(name, "w") as container:
        streams = [container.add_stream(codec, rate=10) for codec in ("png" if cover else "mpeg4", "mpeg4")]
        if cover:
            streams[0].disposition, streams[0].codec_context.pix_fmt = av.stream.Disposition.attached_pic, "gray"
        for stream, size in zip(streams, (side, 32), strict=True):
            stream.codec_context.height = stream.codec_context.width = size
        for stream, greys in zip(streams, ([250] * count, range(0, 100, 10)), strict=True):
            for grey in greys:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32), grey, "u1"), format="gray")))
            container.mux(stream.encode())
    assert levels(name, 2) == [0, 90]


@pytest.mark.slow
def test_a_damaged_packet_costs_its_frame_and_most_of_them_the_clip(caplog):
    write("a.mp4", range(0, 200, 5), x264="keyint=1")
    with av.open("a.mp4") as container:
        places, content = [packet.pos for packet in container.demux()][:40], bytearray(Path("a.mp4").read_bytes())

    def damage(*numbers):
        for number in numbers:
            content[places[number] : places[number] + 4] = b"\0\7\7\7"
        Path("a.mp4").write_bytes(content)

    damage(15)
    assert levels("a.mp4", 4) == [0, 65, 130, 195] and "a damaged frame, at 1.5 s" in caplog.text
    assert levels("a.mp4", 2, 1.5, 2.0) == [80, 95]
    damage(*range(3, 36))
    assert levels("a.mp4", 2, 0.1, 0.3) == [5, 10]
    with pytest.raises(FedCVError, match="33 damaged frames"):
        levels("a.mp4", 4)


@pytest.mark.slow
def test_a_damaged_time_stamp_does_not_move_the_later_frames():
    write("a.ts", range(0, 200, 5), x264="bframes=0")
    with av.open("a.ts") as source, av.open("b.ts", "w") as target:
        stream = target.add_stream_from_template(source.streams[0])
        for number, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.pts = stream, packet.pts + 90000 * 30 * (number == 3)
            target.mux(packet)
    assert levels("b.ts", 2, 0.5, 3.1) == [25, 150]


@pytest.mark.slow
def test_a_damaged_still_costs_its_frame_and_most_of_them_the_clip(caplog):
    Path("clip").mkdir()
    for number in range(4):
        Image.new("L", (9, 9), 50 * number).save(f"clip/{number}.png")
    Path("clip/2.png").write_bytes(Path("clip/2.png").read_bytes()[:45])
    assert levels("clip", 4) == [0, 50, 50, 150] and "damaged frames 2.png" in caplog.text
    for name in "01":
        Path(f"clip/{name}.png").write_bytes(b"")
    with pytest.raises(FedCVError, match="most of its frames are damaged"):
        levels("clip", 4)
