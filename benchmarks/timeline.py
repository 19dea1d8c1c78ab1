"""A timeline's event F1 on recordings that are joined from NIXMAS clips, and its time and memory, on one thread.

    python benchmarks/timeline.py accuracy RUN DATA/nixmas [--subjects rk,tola]
    python benchmarks/timeline.py tracks RUN DATA/nixmas [--subjects rk,tola]
    python benchmarks/timeline.py cost RUN DATA/nixmas

RUN is a model that trained with --data.crop motion, and without those subjects. An event is right if it has a true
one's label, and overlaps it with a temporal IoU of 0.3. The rival labels each burst of motion as a whole. With several
actors, an event must also lie in the right one's strip of the frame, and the rival is the timeline without tracks.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch
from recordings import Event, Scene, join, matches, noisy, side_by_side, write

import fedcv
from fedcv.video.io.decode import each_frame
from fedcv.video.io.layouts import read_clips
from fedcv.video.io.manifest import Clip
from fedcv.video.io.motion import Watcher

SCENES = {
    "still stretches, noise 4": Scene(),
    "noise 10": Scene(noise=10),
    "empty stretches, moving about": Scene(moves=True, empty=True, still=(1.0, 3.0), codec="mpeg4"),
    "twice the size, in 320 × 240": Scene(size=(240, 320), zoom=2),
    "no stretches": Scene(still=(0, 0)),
}


def bursts(model: fedcv.ClientModule, path: Path) -> list[Event]:
    watcher, spans = Watcher(), list[list[float]]()
    for number, (second, picture) in enumerate(each_frame(Clip(path, "", ""), None)):
        if number % 2 == 0 and watcher.moved_at_last(picture(None, None)):
            spans += [[second - 0.08, second]] * (not spans or second - spans[-1][1] > 1)
            spans[-1][1] = second - 0.04
    rows = "".join(f"{path},{start},{end}\n" for start, end in spans if end - start > 0.4)
    (manifest := path.with_suffix(".csv")).write_text(f"path,start,end\n{rows}")
    found = model.predict(manifest)
    return list(zip(found["start"], found["end"], found["label"], strict=True))


def accuracy(run: str, clips: list[Clip], folder: Path) -> None:
    model = fedcv.load_model(run)
    print("| Recording | Timeline | Whole bursts |")
    for name, scene in SCENES.items():
        tallies = np.zeros((2, 2))
        for camera in sorted({clip.camera for clip in clips}):
            own = [(clip.path, clip.label) for clip in clips if clip.camera == camera]
            true = join(path := folder / "joined.mp4", random.Random(camera).sample(own, 22), scene, int(camera))
            columns = model.timeline(path).columns()
            found = list(zip(columns["start"], columns["end"], columns["label"], strict=True))
            tallies += [[2 * matches(events, true), len(events) + len(true)] for events in (found, bursts(model, path))]
        print(f"| {name} |", " | ".join(f"{hits / count:.2f}" for hits, count in tallies), "|", flush=True)
    rng, count = np.random.default_rng(0), 0
    for deviation in (2, 5, 10, 20, 40):
        write(path, noisy([np.full((120, 160), 110)] * 750, deviation, rng), 25)
        count += len(model.timeline(path).columns()["label"])
    print(f"Events in 30 s each of noise alone, with deviations from 2 to 40: {count}")


def tracks(run: str, clips: list[Clip], folder: Path) -> None:
    model, scene = fedcv.load_model(run), Scene(size=(96, 80))
    print("| Actors | By track | Without tracks, at any place |")
    for count in (2, 3):
        tallies = np.zeros((2, 2))
        for camera in sorted({clip.camera for clip in clips}):
            own = random.Random(camera).sample([(c.path, c.label) for c in clips if c.camera == camera], 5 * count)
            true = side_by_side(path := folder / "all.mp4", [own[n::count] for n in range(count)], scene, int(camera))
            apart = model.timeline(path, by_track=True, detector="motion").recordings[0].events
            whole = model.timeline(path).recordings[0].events
            for strip, events in enumerate(true):
                inside = [e for e in apart if (e.box[0] + e.box[2] / 2) // scene.size[1] == strip]
                tallies[0, 0] += 2 * matches([(*e[:2], model.answers[e.label]) for e in inside], events)
            everyone = [event for events in true for event in events]
            tallies[1, 0] += 2 * matches([(*e[:2], model.answers[e.label]) for e in whole], everyone)
            tallies[:, 1] += len(apart) + len(everyone), len(whole) + len(everyone)
        print(f"| {count} |", " | ".join(f"{hits / total:.2f}" for hits, total in tallies), "|", flush=True)


def repeat(source: Path, target: Path, seconds: float) -> None:
    """The same packets again and again."""
    with av.open(str(target), "w") as output:
        stream, offset, base = None, 0, 0
        while stream is None or offset * base < seconds:
            with av.open(str(source)) as container:
                own = container.streams.video[0]
                stream, base = stream or output.add_stream_from_template(own), own.time_base
                for packet in container.demux(own):
                    if packet.dts is not None:
                        packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                        output.mux(packet)
                offset += own.duration


def cost(run: str, clips: list[Clip], folder: Path) -> None:
    """Each is a whole command, with its start-up."""
    own = [(clip.path, clip.label) for clip in clips if clip.camera == "1"][:33:3]
    busy = Scene(size=(720, 1280), zoom=4, still=(0, 0))
    print("| Recording | Seconds | Times as fast as it plays | Peak MB |")
    for scene, minutes in ((Scene(size=(240, 320)), 6), (Scene(size=(240, 320)), 60), (busy, 3)):
        join(folder / "part.mp4", own, scene)
        repeat(folder / "part.mp4", path := folder / "whole.mp4", 60 * minutes)
        with av.open(str(path)) as container:
            length = container.duration / av.time_base
        command = [sys.executable, "-m", "fedcv", "predict", run, str(path), "--timeline"]
        started = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        os.sched_setaffinity(child.pid, [min(os.sched_getaffinity(0))])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(1)
        seconds, kind = time.perf_counter() - started, f"{length / 60:.0f} min of {scene.size[1]} × {scene.size[0]}"
        print(f"| {kind} | {seconds:.0f} | {length / seconds:.1f} | {usage.ru_maxrss / 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("accuracy", "tracks", "cost"))
    parser.add_argument("run")
    parser.add_argument("data", type=Path)
    parser.add_argument("--subjects", default="rk,tola")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [clip for clip in read_clips(options.data)[1] if clip.subject in options.subjects.split(",")]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDCV_CACHE"] = scratch
        {"accuracy": accuracy, "tracks": tracks, "cost": cost}[options.what](options.run, chosen, Path(scratch))
