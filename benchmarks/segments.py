"""Cut an hour of synthetic video into 2,000 segments, in four containers, on one thread.

python benchmarks/segments.py
"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np

from fedcv.video.io.decode import read_frames
from fedcv.video.io.manifest import Clip

SECONDS, SEGMENTS, RATE = 3600, 2000, 25
CODECS = {"mp4": "mpeg4", "avi": "mpeg4", "ts": "mpeg2video", "mpg": "mpeg2video"}


def write(path: Path, codec: str) -> None:
    picture = np.random.default_rng(0).integers(60, 200, (9, 12), np.uint8).repeat(8, 0).repeat(8, 1)
    frames = [
        av.VideoFrame.from_ndarray(np.roll(picture, at, 1), format="gray").reformat(format="yuv420p")
        for at in range(96)
    ]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=RATE, options={"g": "50", "threads": "1"})
        stream.codec_context.height, stream.codec_context.width = picture.shape
        for number in range(SECONDS * RATE):
            (frame := frames[number % len(frames)]).pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for suffix, codec in CODECS.items():
            write(path := Path(scratch, f"hour.{suffix}"), codec)
            started, step = time.process_time(), SECONDS / SEGMENTS
            for number in range(SEGMENTS):
                read_frames(Clip(path, "", "", start=number * step, end=(number + 0.95) * step), 33, (64, 48))
            print(f"{suffix}: {time.process_time() - started:.1f} CPU seconds", flush=True)
