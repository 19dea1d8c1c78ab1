"""Random streams that depend on names alone, never on what ran before.

No generator is carried from one round or client to the next. The seed and the round are therefore a run's whole
random state, and a client's result does not depend on the order of clients.
"""

import hashlib
import random

import numpy as np
import torch


def derive_seed(*names: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest()) >> 1


def reseed(*names: object, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and PyTorch, which user code draws from."""
    seed = derive_seed(*names)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)  # far cheaper than seeding every backend
    else:
        torch.manual_seed(seed)
