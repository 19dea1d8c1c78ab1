"""A live timeline against that of its file, and its memory over an hour. The camera is a stand-in on 127.0.0.1.

    python benchmarks/live.py cut RUN DATA/nixmas [--scheme rtsp]
    python benchmarks/live.py memory RUN DATA/nixmas

RUN is a model that trained with --data.crop motion. The footage is synthetic: NIXMAS's test clips, pasted into a frame.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import psutil
import torch
from cameras import Camera
from recordings import Scene, join

import fedcv
from fedcv.video import ActionClient
from fedcv.video.io.layouts import read_clips

CUT = (24.0, 31.0)


def cut(model: ActionClient, clips: list, path: Path, scheme: str) -> None:
    """The stream plays in real time. Its seconds are matched to the file's by the clock."""
    seconds = join(path, clips[:12], Scene(size=(96, 128), key_frames=25))[-1][1] + 1
    columns = model.timeline(path).columns()
    print("File:", *(f"\n  {row}" for row in zip(*(columns[key] for key in ("label", "start", "end")), strict=True)))
    print(f"Stream, cut from {CUT[0]} to {CUT[1]} s:")
    with (camera := Camera(path, CUT)).serving(scheme) as address:
        for record in model.watch(address, seconds):
            late = time.time() - camera.started - record["end"]
            print(f"  {record.get('label', record['type'])}, {record['start']}, {record['end']}: {late:.2f} s after")


def memory(model: ActionClient, clips: list, path: Path, scheme: str) -> None:
    """The stream plays as fast as it is taken. An action comes about every 15 seconds."""
    join(path, clips[:8], Scene(size=(96, 128), still=(8, 14), rate=15, key_frames=30))
    print("| Minutes of footage | Events | Dropped frames | Resident MB |")
    events = dropped = shown = 0
    with Camera(path, speed=1e6, repeats=60).serving(scheme) as address:
        for record in model.watch(address, 3620):
            events, dropped = events + (record["type"] == "event"), dropped + record.get("frames", 0)
            if record["end"] >= 600 * shown:
                megabytes = psutil.Process().memory_info().rss / 1e6
                print(f"| {10 * shown} | {events} | {dropped} | {megabytes:.1f} |", flush=True)
                shown += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("cut", "memory"))
    parser.add_argument("run")
    parser.add_argument("data", type=Path)
    parser.add_argument("--scheme", choices=("http", "rtsp"), default="http")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [(c.path, c.label) for c in read_clips(options.data)[1] if c.subject in ("rk", "tola") and c.camera == "2"]
    random.Random(0).shuffle(chosen)
    with tempfile.TemporaryDirectory() as scratch:
        measure = {"cut": cut, "memory": memory}[options.what]
        measure(fedcv.load_model(options.run), chosen, Path(scratch, "camera.ts"), options.scheme)
