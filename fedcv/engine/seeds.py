"""Random streams that depend on names alone, never on what ran before.

No generator is carried from one round or client to the next. The seed and the round are therefore a run's whole
random state, and a client's result does not depend on the order of clients.
"""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedcv.system import devices

_WITH_GENERATORS = ("mps", "xpu")
_HEADER_BYTES, _WORDS = 24, 624  # where a CPU generator's state has its Mersenne Twister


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
    torch.default_generator.manual_seed(seed)  # far cheaper than seeding every backend
    if device is not None and device.type == "cuda":
        devices.cuda_generator(device).manual_seed(seed)
    elif device is not None and device.type != "cpu":
        torch.manual_seed(seed)


class Stream:
    """PyTorch's generators as one client has them. Each ``with`` goes on where the last one ended.

    Clients that train side by side thus draw the numbers that they would have drawn alone.
    """

    def __init__(self, *names: object, device: torch.device) -> None:
        self._names, self._device = names, device
        self._state: list[torch.Tensor] = []
        self._owed: list[Callable[[], object]] = []
        self._python: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        self.rewind(self._state)
        while self._owed:
            self._owed.pop(0)()

    def __exit__(self, *_: object) -> None:
        self._state = torch_state(self._device)

    @property
    def state(self) -> list[torch.Tensor]:
        if self._owed:
            with self:
                pass
        return self._state

    def owe(self, draw: Callable[[], object]) -> None:
        """Make a draw whose result nobody reads, but only if another follows it."""
        self._owed.append(draw)

    def rewind(self, state: list[torch.Tensor]) -> None:
        """Set the generators to an earlier ``state``."""
        if state:
            _set_torch_state(state, self._device)
        else:
            _seed_torch(derive_seed(*self._names), self._device)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """The same with Python's and NumPy's generators too, which are far slower to swap."""
        if self._python is None:
            _seed_python(derive_seed(*self._names))
        else:
            random.setstate(self._python[0])
            np.random.set_state(self._python[1])
        with self:
            yield
        self._python = random.getstate(), np.random.get_state()


class RandomState:
    """The global generators of Python, NumPy and PyTorch as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._python, self._numpy = device, random.getstate(), np.random.get_state()
        self._torch = torch_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        _set_torch_state(self._torch, self._device)


def torch_state(device: torch.device) -> list[torch.Tensor]:
    if device.type == "cuda":
        return [torch.get_rng_state(), devices.cuda_generator(device).get_state()]
    own = [torch.get_device_module(device).get_rng_state(device)] if device.type in _WITH_GENERATORS else []
    return [torch.get_rng_state(), *own]


def _set_torch_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        devices.cuda_generator(device).set_state(state[1])
    elif state[1:]:
        torch.get_device_module(device).set_rng_state(state[1], device)


def generator_from(entropy: Callable[[int], bytes]) -> torch.Generator:
    """A CPU generator whose whole state, 624 words of 32 bits, is ``entropy(bytes)``.

    ``manual_seed`` would keep only 32 bits of a seed, and anyone can try all of those.
    """
    generator = torch.Generator().manual_seed(0)
    state, words = generator.get_state(), np.frombuffer(entropy(4 * _WORDS), np.uint32).astype(np.int64)
    state[_HEADER_BYTES : _HEADER_BYTES + words.nbytes] = torch.from_numpy(words.view(np.uint8))
    return generator.set_state(state)
