"""Filling the latent cache. Threads decode the clips ahead, and the caller's thread encodes them and writes shards.

Processes that start together share the clips, in lots. A batch never spans two lots, so a clip's latent depends on
neither the number of threads nor that of processes.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from contextlib import ExitStack, closing
from itertools import groupby, islice

import numpy as np
import torch
from filelock import FileLock, Timeout

from fedcv.errors import FedCVError, require
from fedcv.system.console import progress, say
from fedcv.video.encoders.base import Encoder
from fedcv.video.encoders.pixels import Pixels
from fedcv.video.io.cache import LatentCache, lot_of
from fedcv.video.io.manifest import Clip

# A shard is written once it is this large or this old, which bounds memory and the work that a crash can lose.
_SHARD_BYTES, _SHARD_SECONDS = 256e6, 60.0
_FEATURES_AT_ONCE, _CLIPS_A_THREAD = 64, 4

_Reader = Callable[[Clip], np.ndarray]
_Read = tuple[str, np.ndarray | str]
"""A clip's key, and its array or the reason why it has none."""


def fill_cache(cache: LatentCache, todo: dict[str, Clip], read: _Reader, encoder: Encoder | None) -> dict[Clip, str]:
    """Encode the lots that no other process has taken, and then wait for the rest. Say why any clip has no latent."""
    with progress("Encoding clips", len(todo)) as advance, cache.writing():
        filling = _Filling(cache, todo, read, encoder, advance)
        filling.take(sorted(filling.lots), wait=False)
        if filling.lots:
            say(f"Waiting for another process, which is encoding into {cache.folder}.")
        for lot in sorted(filling.lots):  # one at a time, or two processes could each wait for a lot of the other's
            filling.take([lot], wait=True)
    return filling.faults


class _Filling:
    """``lots`` has the keys of each lot that this process has yet to take."""

    def __init__(
        self,
        cache: LatentCache,
        todo: dict[str, Clip],
        read: _Reader,
        encoder: Encoder | None,
        advance: Callable[[int], None],
    ) -> None:
        self._cache, self._todo, self._read, self._encoder, self._advance = cache, todo, read, encoder, advance
        self._batch_size = encoder.batch_size if encoder else _FEATURES_AT_ONCE
        self._encodes_on_cpu = True  # until a result shows otherwise
        self._locks: dict[str, FileLock] = {}
        self.faults: dict[Clip, str] = {}
        self.lots: dict[str, list[str]] = {}
        for key in todo:
            self.lots.setdefault(lot_of(key), []).append(key)

    def take(self, lots: list[str], wait: bool) -> None:
        """Decoding runs on into the next lots, so that small ones leave no thread idle."""
        with ExitStack() as held, closing(self._read_ahead(self._claim(lots, wait, held))) as results:
            for lot, own in groupby(results, lambda result: lot_of(result[0])):
                self._store(own)
                self._locks[lot].release()

    def _claim(self, lots: list[str], wait: bool, held: ExitStack) -> Iterator[str]:
        """The keys that the cache still lacks. Each lot is locked only when its first key is asked for."""
        for lot in lots:
            self._locks[lot] = lock = self._cache.lock(lot)
            try:
                held.enter_context(lock.acquire(-1 if wait else 0))
            except Timeout:
                continue
            self._cache.open(keys := self.lots.pop(lot))
            missing = [key for key in keys if key not in self._cache]
            self._advance(len(keys) - len(missing))
            if not missing:
                lock.release()
            yield from missing

    def _read_ahead(self, keys: Iterator[str]) -> Generator[_Read, None, None]:
        """In order, and in advance by a batch and a few clips for each thread, which bounds the memory.

        An encoder on the CPU takes turns with the decoders. Its threads would spin while one of them waited for a core.
        """
        if self._encoder is None:  # features need no decoding, and Python 3.11 can fail if threads parse their headers
            yield from map(self._attempt, keys)
            return
        threads, running = torch.get_num_threads(), deque[futures.Future[_Read]]()
        pool, ahead = futures.ThreadPoolExecutor(threads), self._batch_size + _CLIPS_A_THREAD * threads
        try:
            while True:
                in_turns = self._encodes_on_cpu and threads > 1
                if not (in_turns and running):
                    running.extend(pool.submit(self._attempt, key) for key in islice(keys, ahead - len(running)))
                if not running:
                    return
                if in_turns:
                    futures.wait(running)
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _attempt(self, key: str) -> _Read:
        try:
            return key, self._read(self._todo[key])
        except FedCVError as error:
            return key, str(error)

    def _store(self, results: Iterator[_Read]) -> None:
        """Encode one lot's clips into the cache. What is done is kept, even if this is interrupted."""
        pending, written = dict[str, np.ndarray](), time.monotonic()
        try:
            while batch := dict(islice(results, self._batch_size)):
                pending |= self._latents(batch)
                self._advance(len(batch))
                size = len(pending) * next((latent.nbytes for latent in pending.values()), 0)
                if size > _SHARD_BYTES or time.monotonic() - written > _SHARD_SECONDS:
                    self._write(pending)
                    pending, written = {}, time.monotonic()
        finally:
            self._write(pending)

    def _latents(self, batch: dict[str, np.ndarray | str]) -> dict[str, np.ndarray]:
        """Those of its good clips. The others are noted in ``faults``."""
        faults = {key: result for key, result in batch.items() if isinstance(result, str)}
        arrays = {key: result for key, result in batch.items() if not isinstance(result, str)}
        latents = self._encode(self._encoder, arrays) if self._encoder and arrays else arrays
        faults |= {key: "its features hold NaN or infinity" for key in latents if not np.isfinite(latents[key]).all()}
        self.faults |= {self._todo[key]: fault for key, fault in faults.items()}
        return {key: latent for key, latent in latents.items() if key not in faults}

    def _encode(self, encoder: Encoder, frames: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with torch.no_grad():
            latents = encoder.encode(torch.from_numpy(np.stack(list(frames.values()))))
        require(
            latents.ndim == 3 and len(latents) == len(frames),
            f"{type(encoder).__name__}.encode must return (clips, tokens, dimensions), not {tuple(latents.shape)}.",
        )
        self._encodes_on_cpu = latents.is_cpu
        latents = latents if isinstance(encoder, Pixels) else latents.float()
        return dict(zip(frames, latents.cpu().numpy(), strict=True))

    def _write(self, latents: dict[str, np.ndarray]) -> None:
        for shape in {latent.shape for latent in latents.values()}:
            self._cache.add({key: latent for key, latent in latents.items() if latent.shape == shape})
