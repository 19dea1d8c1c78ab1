import csv
import itertools
import random
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedcv
from benchmarks.recordings import Scene, join, matches, noisy, write
from fedcv.cli import main
from fedcv.video import sample_frames
from fedcv.video.io import decode
from fedcv.video.io.layouts import read_clips
from fedcv.video.io.motion import crop_to_motion
from fedcv.video.serving.timeline.search import Search
from tests.service.footage import RATE, picture, record


def events(path="out.csv", name=None):
    rows = csv.DictReader(Path(path).read_text().splitlines())
    assert rows.fieldnames == ["path", "start", "end", "label", "confidence"]
    return [(float(r["start"]), float(r["end"]), r["label"]) for r in rows if name in (None, Path(r["path"]).name)]


def assert_same_events(found, true, within=0.35):
    assert [event[2] for event in found] == [event[2] for event in true]
    assert np.array([e[:2] for e in found]) == pytest.approx(np.array([e[:2] for e in true]), abs=within)


def timeline(run, path, *options):
    return main(["predict", str(run), str(path), "--timeline", "-o", "out.csv", "--overwrite", *options])


# The crop


@pytest.mark.parametrize("seed", range(4))
def test_a_figure_anywhere_in_a_noisy_frame_is_cropped_as_in_a_tight_one(seed):
    rng, steps = np.random.default_rng(seed), np.linspace(0, 1, 12)
    centre = rng.integers(25, 95), rng.integers(25, 135)
    tight = [picture("right", step) for step in steps]
    wide = noisy([picture("right", step, (120, 160), centre) for step in steps], 5, rng)
    one, other = (crop_to_motion([np.dstack([f] * 3) for f in frames], (32, 24)) for frames in (tight, wide))
    assert one.shape == (12, 32, 24, 3) and one.max() > 200
    assert np.abs(one.astype(int) - other).mean() < 4
    assert (other[:, :4] == other[0, :4]).all()  # where nothing moves, the noise stands still


def test_noise_a_cut_black_bars_and_a_change_of_light_are_no_motion():
    rng, ground = np.random.default_rng(0), picture("down", 0)
    cases = {
        "noise": noisy([ground] * 9, 15, rng),
        "cut": [ground] * 4 + [picture("down", 1)] * 4,
        "bars": (np.pad(frame, 40) for frame in noisy([ground] * 9, 15, rng)),
        "light": [np.pad(ground // 2 + 14 * step, 20) for step in range(9)],
    }
    for name, frames in cases.items():
        assert crop_to_motion([np.dstack([frame] * 3) for frame in frames], (32, 24)) is None, name


def test_a_clip_without_motion_keeps_its_whole_frame():
    write(Path("still.mp4"), noisy([picture("down", 0, (96, 128))] * 20, 4, np.random.default_rng(0)), RATE)
    assert np.array_equal(*(sample_frames("still.mp4", 5, (32, 24), crop=crop) for crop in ("none", "motion")))


def test_the_model_remembers_its_crop_and_the_cache_tells_it_apart(trained):
    for label in ("down", "right", "shake"):
        frames = [picture(label, step, (96, 128), (30, 100)) for step in np.linspace(0, 1, 22)]
        Path("new", label).mkdir(parents=True)
        write(Path("new", label, "a.mp4"), noisy(frames, 4, np.random.default_rng(0)), RATE)
    fedcv.load_model(trained / "network").predict("new")
    model = fedcv.load_model(trained / "ridge")
    assert model.predict("new")["label"] == ["down", "right", "shake"] and model.evaluate("new")["top1"] == 1


# The search


def test_the_search_tells_actions_apart_without_a_pause_and_bridges_one_inside_an_action():
    true = [(2, 4, 0), (4, 7, 1), (20, 23, 2)]

    def classify(windows):
        shares = [[max(0, min(b, d) - max(a, c)) / (max(b, d) - min(a, c)) for c, d, _ in true] for a, b in windows]
        return [(int(np.argmax(row)), max(row)) for row in shares]

    search = Search([1.5, 2, 3], 0.3, classify)
    for tick in range(300):
        search.add(tick / 10, 20 <= tick <= 70 or 200 <= tick <= 210 or 220 <= tick <= 230 or tick == 280)
    assert_same_events(search.events(), true, within=0.21)


# The command


@pytest.mark.slow
@pytest.mark.parametrize("run", ["ridge", "network"])
def test_events_are_found_at_their_times(trained, run, capsys):
    true = record("day.mp4", wide=run == "ridge", noise=4 * (run == "ridge"))
    assert timeline(trained / run, "day.mp4") == 0
    assert_same_events(events(), true)
    said = capsys.readouterr().err
    assert re.search(r"Windows of 1.2, 1.[67], 2 s \(from the training clips", said) and "Seconds read" in said
    assert ("from the validation clips" in said) == (run == "ridge")


@pytest.mark.slow
def test_motion_that_never_trained_is_an_unknown_event(trained):
    true = record("day.mp4", ("up",), still=1)
    assert timeline(trained / "ridge", "day.mp4") == 0
    assert_same_events(events(), [(*true[0][:2], "unknown")])


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "codec"), [(3, "libx264"), (12, "libx264"), (30, "mpeg4")])
def test_noise_alone_gives_no_events(trained, noise, codec):
    write(Path("noise.mp4"), noisy([np.full((96, 128), 90)] * 60, noise, np.random.default_rng(0)), RATE, codec)
    for run in ("ridge", "network"):
        assert timeline(trained / run, "noise.mp4", "--threshold=0") == 0 and events() == []


@pytest.mark.slow
def test_times_follow_the_stamps_when_the_rate_changes_or_still_frames_are_left_out(trained):
    times = np.concatenate([np.arange(0, 5.5, 1 / 50), np.arange(7.2, 10, 1 / 8), np.arange(10, 15, 1 / 25)])
    true = record("day.mkv", times=times)
    assert timeline(trained / "ridge", "day.mkv") == 0
    assert_same_events(events(), true)


@pytest.mark.slow
def test_a_segment_and_a_folder_of_frames(trained, capsys):
    true = record("day.mp4", ("shake", "down"))
    Path("part.csv").write_text("path,start,end\nday.mp4,6.5,10.5\n")
    assert timeline(trained / "ridge", "part.csv") == 0
    assert_same_events(events(), true[1:2])
    Path("frames").mkdir()
    for number, (_, frame) in enumerate(
        itertools.islice(decode.each_frame(read_clips(Path("day.mp4"), False)[1][0], None), 80)
    ):
        Image.fromarray(frame(None, None)).save(f"frames/{number}.bmp")
    assert timeline(trained / "ridge", "frames") == 2 and "--frame_rate" in capsys.readouterr().err
    assert timeline(trained / "ridge", "frames", f"--frame_rate={RATE}") == 0
    assert_same_events(events(), true[:1])


@pytest.mark.slow
def test_bad_files_are_named_and_cost_nothing_of_the_others(trained, capsys, caplog):
    Path("week").mkdir()
    true = record("week/whole.mp4", ("shake", "down"), still=1)
    record("week/cut.avi", ("shake", "down", "right"), still=1, codec="mpeg4")
    content = Path("week/cut.avi").read_bytes()
    Path("week/cut.avi").write_bytes(content[: len(content) * 2 // 5])
    Path("week/empty.mp4").touch()
    record("week/brief.mp4", times=np.arange(0, 0.3, 1 / RATE))
    assert timeline(trained / "ridge", "week") == 2
    said = capsys.readouterr().err
    assert "cut.avi: it is cut short" in said and "empty.mp4: it cannot be decoded" in said
    assert "brief.mp4 lasts 0.33 s, which is shorter than the shortest window" in caplog.text
    assert_same_events(events(name="whole.mp4"), true)
    assert_same_events(events(name="cut.avi"), true[:1])
    Path("week/whole.mp4").unlink()
    assert timeline(trained / "ridge", "week", "--skip_unreadable=true") == 0


@pytest.mark.slow
def test_each_frame_is_decoded_once_and_memory_does_not_grow(trained, monkeypatch):
    model, peaks, decoded, timed = fedcv.load_model(trained / "ridge"), [], [], decode.timed_frames
    monkeypatch.setattr(decode, "timed_frames", lambda *given: (decoded.append(f[0]) or f for f in timed(*given)))
    for repeats in (2, 4):
        record("day.mp4", ("shake", "right") * repeats, still=0)
        decoded.clear()
        tracemalloc.start()
        model.timeline("day.mp4", windows=[1.5])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert decoded == sorted(set(decoded))
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.slow
def test_options_override_and_mistakes_are_named(trained, capsys, caplog):
    true, run = record("day.mp4", ("down",)), trained / "ridge"
    assert timeline(run, "day.mp4", "--windows=1,2", "--threshold=0.2") == 0
    assert "Windows of 1, 2 s (as given). Least confidence 0.20 (as given)" in capsys.readouterr().err
    assert_same_events(events(), true)
    assert timeline(run, "day.mp4", "--threshold=1") == 0 and events() == []
    assert timeline(trained / "network", "day.mp4") == 0 and "train with --data.crop motion" in caplog.text
    mistakes = {"--windows=0": "--windows", "--windows=a": "not a number", "--threshold=50": "0 to 1"}
    for option, cause in (mistakes | {"--top=2": "--top does not apply", "--picture=a.txt": ".png"}).items():
        assert timeline(run, "day.mp4", option) == 2 and cause in capsys.readouterr().err
    assert main(["predict", str(run), "day.mp4", "--windows=2"]) == 2 and "--timeline" in capsys.readouterr().err


@pytest.mark.slow
def test_a_model_without_notes_takes_the_defaults(trained, capsys):
    model, true = fedcv.load_model(trained / "ridge"), record("day.mp4", ("down",))
    model.run_notes = {}
    fedcv.save_model(model, "old.safetensors")
    assert timeline("old.safetensors", "day.mp4") == 0 and "a default: see --windows" in capsys.readouterr().err
    assert_same_events(events(), true)


@pytest.mark.slow
def test_no_output_replaces_an_input(trained, capsys):
    shutil.copytree(trained / "ridge", "run")
    Path("week").mkdir()
    record("week/day.mp4", ("down",))
    Path("list.csv").write_text("path\nweek/day.mp4\n")
    Path("link.png").symlink_to("week/day.mp4")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for command in (
        "predict run week/day.mp4 --timeline -o week/day.mp4",
        "predict run week --timeline -o week/../week/day.mp4",
        "predict run list.csv --timeline --picture link.png",
        "predict run list.csv -o list.csv",
        "predict run week -o run/config.yaml",
        "export run -o run/model.safetensors",
        "export run/model.safetensors -o run/model.safetensors",
    ):
        assert main([*command.split(), "--overwrite"]) == 2 and "inputs" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.long
def test_held_out_people_off_centre_in_a_noisy_recording(nixmas):
    options = "--config nixmas --config method/ridge --data.crop motion --data.only_cameras 2 --data.num_clients 1"
    assert main(["fit", *options.split(), "--data.unseen_cameras=[]", f"--data.path={nixmas}"]) == 0
    clips = [(c.path, c.label) for c in read_clips(nixmas)[1] if c.subject in ("rk", "tola") and c.camera == "2"]
    true = join(Path("joined.mp4"), random.Random(0).sample(clips, 12), Scene(size=(96, 112)))
    assert timeline("runs/1", "joined.mp4") == 0
    assert 2 * matches(events(), true) / (len(events()) + len(true)) >= 0.6


@pytest.mark.parametrize("seed", range(20))
def test_no_event_is_given_late_even_in_unbroken_motion(seed):
    rng, given = np.random.default_rng(seed), []
    search = Search([1.3, 2.6, 4.5], 0.3, lambda windows: [(int(rng.integers(4)), rng.random()) for _ in windows])
    for now in np.arange(0, 40, 0.1):
        search.add(now, True)
        given += [(event, now) for event in search.settled(now)]
    assert len(given) > 5 and max(now - event.end for event, now in given) < 2.5
    assert all(first.end <= second.start for (first, _), (second, _) in itertools.pairwise(given))
