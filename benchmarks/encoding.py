"""Clips a second from synthetic video into an empty latent cache, on one thread and on all cores.

python benchmarks/encoding.py
"""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from fedcv.video import FlowEncoder
from fedcv.video.data.synthetic import write_video
from fedcv.video.encoders.latents import load_latents
from fedcv.video.io.manifest import Clip

CLIPS, FRAMES, HEIGHT, WIDTH, REPEATS = 64, 30, 480, 640, 3


def write_clips(folder: Path) -> list[Clip]:
    """Copies of a texture that drifts sideways."""
    texture = (
        np.random.default_rng(0).integers(0, 255, (HEIGHT // 8, WIDTH // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    )
    write_video(first := folder / "first.mp4", np.stack([np.roll(texture, 3 * step, 1) for step in range(FRAMES)]))
    return [Clip(shutil.copy(first, folder / f"{number}.mp4"), "", "") for number in range(CLIPS)]


def measure(clips: list[Clip], threads: int) -> tuple[float, np.ndarray]:
    """The clips a second, and their latents."""
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        latents = load_latents(clips, FlowEncoder(), 1, Path(cache))
        return len(clips) / (time.perf_counter() - started), np.stack(list(latents.values.values()))


if __name__ == "__main__":
    cores = os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as name:
        clips = write_clips(Path(name))
        runs = [measure(clips, threads) for _ in range(REPEATS) for threads in (1, cores)]
    for _, latents in runs:
        np.testing.assert_allclose(latents, runs[0][1], atol=1e-5)
    one, every = (statistics.median(rate for rate, _ in runs[start::2]) for start in (0, 1))
    print(f"Clips a second: {one:.0f} on one thread, and {every:.0f} on {cores} ({every / one:.2f} times as many).")
