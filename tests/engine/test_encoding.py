"""Decoding beside the encoder."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from fedcv.video import MotionEncoder
from fedcv.video.data.synthetic import write_video
from fedcv.video.encoders.filling import fill_cache
from fedcv.video.encoders.latents import load_latents
from fedcv.video.io.cache import LatentCache
from fedcv.video.io.decode import read_frames
from fedcv.video.io.manifest import Clip

PATIENCE = 30


class Flat(MotionEncoder):
    def encode(self, clips):
        return clips


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)


def one_clip_in_each(lots):
    return LatentCache(Path("cache"), {}), {lot: Clip(Path(lot), "", "") for lot in lots}


def test_threads_give_what_reading_and_encoding_clip_by_clip_gives(threads):
    clips, encoder = [Clip(Path(f"{number}.mp4"), "1", "x") for number in range(24)], MotionEncoder()
    for number, clip in enumerate(clips):
        write_video(clip.path, np.random.default_rng(number).integers(0, 255, (3 + number, 16, 16, 3), np.uint8))
    clips[5].path.write_text("not a video")
    found = load_latents(clips, encoder, 4, Path("cache"))
    assert list(found.faults) == [clips.pop(5)] and list(found.values) == clips
    for clip in clips:
        frames = torch.from_numpy(read_frames(clip, encoder.frames, encoder.size))
        np.testing.assert_array_equal(found.values[clip], encoder.encode(frames[None])[0])


def test_every_thread_decodes_though_the_lots_are_small(threads):
    together = threading.Barrier(12, timeout=PATIENCE)
    cache, todo = one_clip_in_each("0123456789ab")
    assert not fill_cache(cache, todo, lambda clip: np.full((1, 1), together.wait()), Flat())
    assert sorted(cache[key].item() for key in todo) == list(range(12))


def test_later_clips_are_decoded_while_a_gpu_encodes(monkeypatch):
    """Two threads read nine clips ahead, so the tenth is begun only after the first has shown where the encoder is."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    encoding, decoded = threading.Event(), threading.Event()

    class OnAGPU(torch.Tensor):
        is_cpu = False

    class Waiting(Flat):
        batch_size = 1

        def encode(self, clips):
            if clips.item() == 2:
                encoding.set()
                assert decoded.wait(PATIENCE)
            return clips.as_subclass(OnAGPU)

    def read(clip):
        if clip.path.name == "9":
            assert encoding.wait(PATIENCE)
            decoded.set()
        return np.full((1, 1), int(clip.path.name))

    cache, todo = one_clip_in_each("0123456789")
    assert not fill_cache(cache, todo, read, Waiting())
    assert [cache[key].item() for key in todo] == list(range(10))


def test_a_failure_leaves_no_lot_locked():
    cache, todo = one_clip_in_each("012")
    with pytest.raises(ZeroDivisionError) as kept:  # its traceback keeps the locks from being collected
        fill_cache(cache, todo, lambda clip: 1 / 0, None)
    for lot in todo:
        with cache.lock(lot).acquire(0) as lock:
            assert lock.is_locked and kept
