"""Random streams that depend on names alone, never on what ran before.

No generator is carried from one round or client to the next. The seed and the round are therefore a run's whole
random state, and a client's result does not depend on the order of clients.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*names: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest()) >> 1


def reseed(*names: object, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and PyTorch, which user code draws from."""
    seed = derive_seed(*names)
    _seed_python(seed)
    _seed_torch(seed, device)


def _seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _seed_torch(seed: int, device: torch.device | None) -> None:
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # far cheaper than seeding every backend
    else:
        torch.manual_seed(seed)


class Stream:
    """PyTorch's generators as one client has them. Each ``with`` goes on where the last one ended.

    Clients that train side by side thus draw the numbers that they would have drawn alone.
    """

    def __init__(self, *names: object, device: torch.device) -> None:
        self._seed, self._device = derive_seed(*names), device
        self._torch: list[torch.Tensor] = []
        self._python: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        if not self._torch:
            _seed_torch(self._seed, self._device)
            return
        torch.set_rng_state(self._torch[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._torch[1], self._device)

    def __exit__(self, *_: object) -> None:
        self._torch = [torch.get_rng_state()]
        if self._device.type != "cpu":
            self._torch.append(torch.get_device_module(self._device).get_rng_state(self._device))

    @contextmanager
    def whole(self) -> Iterator[None]:
        """The same with Python's and NumPy's generators too, which are far slower to swap."""
        if self._python is None:
            _seed_python(self._seed)
        else:
            random.setstate(self._python[0])
            np.random.set_state(self._python[1])
        with self:
            yield
        self._python = random.getstate(), np.random.get_state()
