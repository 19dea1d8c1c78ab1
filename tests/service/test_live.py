import json
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedcv
from benchmarks.cameras import LOGIN, Camera
from fedcv.cli import main
from fedcv.video.io import live
from fedcv.video.io.addresses import hide_secrets, without_secrets
from fedcv.video.serving.timeline.search import Search
from tests.service.footage import record
from tests.service.test_timeline import assert_same_events

PASSWORD = LOGIN.partition(":")[2]


class Hurried(Camera):
    """It plays at once whatever it has, however busy the machine is. Its second viewer comes at the end of the cut."""

    now = 0

    def _second(self):
        return self.now

    def _packets(self):
        yield from super()._packets()
        self.now += 10 + 2 * self.now


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text(":@/?#&=%' \\Ж", max_size=4), st.sampled_from(["u:{}@cam:554/a", "cam/a?pw={}", "cam/user=u&pw={}&c=1"]))
def test_no_part_of_a_password_is_shown_wherever_it_stands(middle, form):
    address = f"rtsp://{form.format(f'XX{middle}XX')}"
    assert without_secrets(address) in ("rtsp://cam:554", "rtsp://cam", "rtsp://…")
    assert "XX" not in hide_secrets(f"{address}, {address!r} or {Path(address)}", [f"--gallery={address}"])


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(0, 999))
def test_whatever_the_model_says_events_come_once_in_order_and_soon(seed):
    rng, found = np.random.default_rng(seed), []
    search = Search([1.5, 2, 3], 0.3, lambda windows: [(int(rng.integers(3)), rng.random()) for _ in windows])
    for tick, moving in enumerate(np.repeat(rng.random(60) < 0.7, 7)):
        search.add(tick / 10, moving)
        found += search.settled(tick / 10)
        assert all(tick / 10 - event.end < 2.4 for event in search._best.events)
    times = [second for event in found + search.events() for second in event[:2]]
    assert times and times == sorted(times)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_a_stream_that_is_cut_gives_its_files_events_and_the_gap(trained, scheme, monkeypatch, capfd, caplog):
    monkeypatch.setattr(live, "_BEHIND", np.inf)
    monkeypatch.setattr(live, "_HELD", 999)
    record("day.ts", ("shake", "right", "down"), key_frames=5)
    model = fedcv.load_model(trained / "ridge")
    first, _, last = model.timeline("day.ts").recordings[0].events
    monkeypatch.setattr(live, "_RETRIES", (0.01, 0.01))
    records = []
    with Hurried(Path("day.ts"), cut=(6, 10), speed=1e6).serving(scheme) as address:
        for found in model.watch(address):
            records.append(found)
            if len(records) == 3:
                break
    before, gap, after = records
    assert [found["type"] for found in records] == ["event", "gap", "event"] and before["end"] < gap["start"] < gap[
        "end"
    ]
    found = [(before["start"], before["end"], before["label"])]
    found += [(after["start"] - gap["end"] + 10, after["end"] - gap["end"] + 10, after["label"])]
    assert_same_events(found, [(*event[:2], model.classes[event.label]) for event in (first, last)])
    start, end = (datetime.fromisoformat(before[key]) for key in ("start_time", "end_time"))
    assert start.tzinfo and (end - start).total_seconds() == pytest.approx(before["end"] - before["start"], abs=0.01)
    assert PASSWORD not in json.dumps(records) + caplog.text + "".join(capfd.readouterr()) and "Lost" in caplog.text


@pytest.mark.slow
def test_the_command_writes_lines_and_names_mistakes_without_the_password(trained, capfd):
    true, run = record("day.ts", ("down",), still=1, key_frames=5), str(trained / "ridge")
    with Camera(Path("day.ts"), speed=1e6).serving("http") as address:
        assert main(["predict", run, address, "--timeline", "--seconds=2.9", "-o", "out.jsonl"]) == 0
        for words, cause in (
            (
                ["predict", run, address.replace("admin", "guest"), "--timeline", "-o", "out.jsonl", "--overwrite"],
                "401",
            ),
            (["predict", run, address], "needs --timeline"),
            (["predict", run, address, "--timeline", "--picture=a.png"], "not for a stream"),
            (["predict", run, address.replace("http", "ftp"), "--timeline"], "starts with"),
            (["track", address], "127.0.0.1"),
        ):
            assert main(words) == 2
            assert cause in (said := capfd.readouterr().err) and PASSWORD not in said
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert_same_events([(e["start"], e["end"], e["label"]) for e in lines if e["type"] == "event"], true)


@pytest.mark.slow
def test_frames_that_wait_too_long_are_dropped_and_reported(trained, monkeypatch, caplog):
    def connect(camera):
        for number in range(100):
            camera._last = number / 10
            camera._put(live.Frame(number / 10, None), time.monotonic() - 5)
            assert len(camera._held) <= live._HELD
        camera._finite = True

    monkeypatch.setattr(live.Camera, "_connect", connect)
    (found,) = fedcv.load_model(trained / "ridge").watch("rtsp://127.0.0.1")
    assert (found["type"], found["frames"]) == ("dropped", 100) and "dropped 100 frames" in caplog.text
