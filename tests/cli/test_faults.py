"""Bad input and faults, through the command. Each ends in the right result, or in a message without a traceback."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from fedcv.cli import main
from fedcv.engine.server.round import Rounds
from fedcv.video.data.synthetic import write_video
from tests.processes import Command, after

CLIPS = (
    "fit --config clips --data.path clips --data.feature_frames 2 --model.width 8 --model.depth 2 --trainer.rounds 3"
)
VIEWS = "fit --config multiview --data.path views --trainer.rounds 2 --model.num_clusters 2"
RESUME = "fit --config a/config.yaml --ckpt_path last"


def refused(command, capsys):
    assert main(command.split()) == 2
    return capsys.readouterr().err.partition("error: ")[2]


def model(folder):
    return Path(folder, "model.safetensors").read_bytes()


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture
def views():
    Path("views").mkdir()
    for name in "ab":
        Path(f"views/{name}.csv").write_text("id,p,q\n" + "".join(f"s{i},{i % 2},{i}.5\n" for i in range(24)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.num_clusters 30", "24 samples are too few for 30 clusters"),
        ("--model.num_clusters 5000", "from 2 to 1000"),
        ("--data.num_clients 25", "25 clients need 75 samples"),
        ("--data.sites lonely.csv", "south has 1 samples"),
        ("--data.path holed", "feature 2 of sample s3 is empty, NaN or infinite"),
        ("--config method/h2_fast --model.hidden [100000,100000]", "The limit is 4,000,000,000"),
    ],
)
def test_views_that_cannot_be_clustered(views, options, message, capsys):
    Path("lonely.csv").write_text("id,site\n" + "".join(f"s{i},{'north' if i else 'south'}\n" for i in range(24)))
    Path("holed").mkdir()
    Path("holed/a.csv").write_text(Path("views/a.csv").read_text().replace(",3.5", ",inf"))
    assert message in refused(f"{VIEWS} {options}", capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.width 1000000", "parameters are too many"),
        ("--model.depth 1000000", "blocks are too many"),
        ("--data.feature_frames 1000000000", "frames of a clip are too many"),
        (
            "--data.path v.csv --data.encoder fedcv.video.MotionEncoder --data.encoder.size [9999,9999]",
            "pixels in a clip's",
        ),
        ("--data.path huge.csv", "bytes of text are too many"),
        ("--data.num_clients 1000000000000", "only 54 training clips"),
        ("--data.only_cameras 7", "there is no camera 7"),
    ],
)
def test_sizes_beyond_the_limits_are_refused_before_they_are_allocated(manifest, options, message, capsys):
    Path("v.csv").write_text(manifest.read_text().replace(".npy", ".mp4"))
    with Path("huge.csv").open("wb") as sparse:
        sparse.truncate(2 * 10**9)
    assert message in refused(f"{CLIPS} {options}", capsys)


def test_running_out_of_memory_is_explained(manifest, monkeypatch, capsys):
    monkeypatch.setattr(Rounds, "run", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert main(CLIPS.split()) == 1
    assert "error: Out of memory. Lower data.batch_size" in capsys.readouterr().err


@pytest.mark.slow
def test_bad_clips_are_named_and_can_be_skipped(manifest, capsys):
    np.save("clips/0000.npy", np.full((4, 6), np.nan))
    halve(Path("clips/0001.npy"))
    error = refused(f"{CLIPS} --data.skip_unreadable=false", capsys)
    assert "0000.npy (line 2): its features hold NaN" in error and "0001.npy (line 3): it is not a whole" in error
    assert main([*CLIPS.split(), "--data.skip_unreadable=true"]) == 0


def test_a_truncated_video_is_named(capsys):
    frames = np.random.default_rng(0).integers(0, 255, (4, 20, 32, 32, 3), np.uint8)
    for number, clip in enumerate(frames):
        write_video(Path(f"{number}.mp4"), clip)
    halve(Path("2.mp4"))
    halve(Path("3.mp4"))
    Path("clips.csv").write_text("path,camera,label\n" + "".join(f"{n}.mp4,1,{n % 2}\n" for n in range(4)))
    assert "2.mp4 (line 4): it cannot be decoded" in refused(f"{CLIPS} --data.path clips.csv", capsys)


@pytest.mark.slow
def test_a_truncated_cache_is_mended_and_a_changed_clip_or_a_truncated_checkpoint_stops_a_resume(manifest, capsys):
    assert main([*CLIPS.split(), "--trainer.run_dir=a"]) == 0
    for number, path in enumerate(sorted(Path("cache").glob("latents-*/*/[!.]*"))):
        if number % 3:
            halve(path)
    assert main([*CLIPS.split(), "--trainer.run_dir=b"]) == 0 and model("a") == model("b")

    clips = {path: np.load(path) for path in Path("clips").glob("0*.npy")}
    for path, values in clips.items():
        np.save(path, values + 1)
    assert "different training data: camera 1" in refused(RESUME, capsys)
    for path, values in clips.items():
        np.save(path, values)
    halve(next(Path("a").glob("checkpoints/*/server.safetensors")))
    assert "server.safetensors is missing or damaged" in refused(RESUME, capsys)
    assert model("a") == model("b")


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (fill_disk, 1, "safetensors: File too large."),
        (lambda: os.kill(os.getpid(), signal.SIGINT), 128 + signal.SIGINT, "Stopped."),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), 128 + signal.SIGTERM, "Stopped."),
    ],
    ids=["full disk", "ctrl-c", "sigterm"],
)
def test_a_run_that_is_stopped_says_how_to_go_on_and_loses_nothing(manifest, fault, status, message):
    def prepare():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        after(Rounds, "run", lambda rounds, _: rounds.server.round == 2 and fault())()

    options = f"{CLIPS} --config method/scaffold"
    command = Command(".", *options.split(), "--trainer.run_dir=a", prepare=prepare)
    assert command.status() == status and message in command.log and RESUME in command.log
    assert [path.name for path in Path("a/checkpoints").iterdir()] == ["round-00001"]
    assert main(RESUME.split()) == main([*options.split(), "--trainer.run_dir=b"]) == 0
    assert model("a") == model("b")


@pytest.mark.slow
def test_runs_that_start_together_share_a_cache_but_not_a_folder(manifest):
    def pause():
        after(
            Rounds, "run", lambda rounds, _: os.kill(os.getpid(), signal.SIGSTOP) if rounds.server.round == 1 else None
        )()

    options = [*CLIPS.split(), f"--data.path={manifest}"]
    first = Command("one", *options, "--trainer.run_dir=../a", prepare=pause)
    beside = Command("two", *options, "--trainer.run_dir=../b")
    os.waitid(os.P_PID, first.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    same = Command("three", *options, "--trainer.run_dir=../a", "--trainer.overwrite=true")
    assert same.status() == 2 and "Another run is using" in same.log
    os.kill(first.process.pid, signal.SIGCONT)
    assert first.status() == beside.status() == 0 and model("a") == model("b")
    assert sum(len(json.loads(path.read_text())["rows"]) for path in Path("cache").glob("*/*/*.json")) == 72


@pytest.mark.slow
def test_refused_commands_change_nothing_on_disk(manifest, capsys):
    def disk():
        return {p: p.is_file() and p.read_bytes() for p in Path().rglob("*") if p.parts[0] != "cache"}

    assert main([*CLIPS.split(), "--trainer.rounds=1", "--trainer.run_dir=a"]) == 0
    Path("old.csv").write_text("mine")
    before = disk()
    for command in (
        f"{CLIPS} --data.only_cameras 7",
        f"{CLIPS} --trainer.run_dir a --trainer.overwrite true --data.val_subjects p3 --trainer.monitor val/top",
        "predict a nowhere -o old.csv --overwrite",
        "calibrate a clips -o old.csv --overwrite",
        "export a --client nobody -o old.csv --overwrite",
        "report a --scores none -o new/report",
        "keys new/keys --host host:1 --sites north",
    ):
        assert refused(command, capsys) and disk() == before, command


def test_sigterm_is_not_lost_in_a_finaliser(monkeypatch):
    class Finalised:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("fedcv.cli.commands.FederatedCLI", lambda arguments: (not Finalised(), time.sleep(60)))
    assert main(["fit", "--config=demo"]) == 128 + signal.SIGTERM
